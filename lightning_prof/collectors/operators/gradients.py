"""Follows the gradients of the recorded step to the updates, and finds the part of backward that none of them needs."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from lightning_prof._errors import Guard
from lightning_prof.analysis.operators import names
from lightning_prof.analysis.operators.calls import NO_SEQUENCE, Operation
from lightning_prof.collectors.base import NEVER, Collector, Model
from lightning_prof.collectors.optimizers import parameters_of
from lightning_prof.hooks.dynamo import outside_dynamo, uses_compile
from lightning_prof.hooks.installer import bound, installed, registering
from lightning_prof.hooks.torch import UPDATE_BEGINS
from lightning_prof.recording.ledger import Span
from lightning_prof.report.operators import SlowOperator

_STEPS_WATCHED = 32  # a second optimizer may step only now and then
_NO_WEIGHT = 1  # the bit for all else that a node leads to, such as an input that needs its gradient


class _BackwardPass:
    """Each of its weights has a bit, so that a set of weights is one integer."""

    def __init__(self, nodes: Iterable[Any]) -> None:
        self.reach: dict[int, int] = {}  # by a node's number, the weights that it leads to
        self.dropped = 0  # the weights whose gradient was zeroed before their update
        self.is_taken = False  # whether an update has taken any of its gradients
        self.pending: dict[int, nn.Parameter] = {}  # by their bits, the weights that no update has had yet
        self._gradients: dict[int, StorageWeakRef] = {}
        bits = {}
        for node in nodes:
            if node.name() == "torch::autograd::AccumulateGrad" and type(node.variable) is nn.Parameter:
                bits[node] = _NO_WEIGHT << (len(self.pending) + 1)
                self.pending[bits[node]] = node.variable
        for node in sorted(set(nodes) - set(bits), key=lambda node: node._sequence_nr()):
            bits[node] = 0 if node.next_functions else _NO_WEIGHT
            for earlier, _ in node.next_functions:
                if earlier is not None:
                    bits[node] |= bits.get(earlier, _NO_WEIGHT)
            self.reach[node._sequence_nr()] = bits[node]

    def update_begins(self, updated: set[int]) -> None:
        """`updated` has the ids of the optimizer's weights."""
        bits = [bit for bit, weight in self.pending.items() if id(weight) in updated]
        for bit in bits:
            del self.pending[bit]
            if self.is_taken and self._gradients.pop(bit).expired():
                self.dropped |= bit
        if bits and not self.is_taken:
            self.is_taken = True
            self._watch_the_rest()

    def _watch_the_rest(self) -> None:
        """A weight that has no gradient by now is not this pass's, or a library has moved that elsewhere."""
        for bit, weight in list(self.pending.items()):
            gradient = weight.grad
            if type(gradient) is torch.Tensor and gradient.layout == torch.strided:
                self._gradients[bit] = StorageWeakRef(gradient.untyped_storage())
            else:
                del self.pending[bit]

    def unused(self, in_an_optimizer: set[int]) -> int:
        if not self.is_taken:
            return 0
        return self.dropped | sum(bit for bit, weight in self.pending.items() if id(weight) not in in_an_optimizer)


@dataclass
class GradientUse(Collector):
    """It sleeps, but from the recorded step's backward pass until each of its weights has been updated."""

    job = "following the gradients to their updates"

    model: Model
    guard: Guard
    slow: list[SlowOperator] = field(default_factory=list)
    _passes: list[_BackwardPass] = field(default_factory=list)
    _operators: dict[frozenset[int], SlowOperator] = field(default_factory=dict)  # by the numbers of their nodes
    _hooks: ExitStack = field(default_factory=ExitStack)
    _steps: int = 0

    def __post_init__(self) -> None:
        self.wake_at = NEVER

    def backward_begins(self, nodes: set[Any]) -> None:
        if uses_compile():  # a new hook would make a compiled optimizer compile again
            return
        if not self._passes:
            self._watch_updates()
        self._passes.append(_BackwardPass(nodes))

    def _watch_updates(self) -> None:
        @outside_dynamo
        def update_begins(optimizer: Any, args: Any, kwargs: Any) -> None:
            if self.job not in self.guard.warnings:
                self.guard.call(self.job, self._note_update, optimizer)

        self._hooks.enter_context(installed(bound(UPDATE_BEGINS, registering(update_begins)), self.guard))
        self.wake_at = 0

    def _note_update(self, optimizer: Any) -> None:
        updated = set(map(id, parameters_of([optimizer])))
        with torch._C.DisableTorchFunction():
            for backward in self._passes:
                backward.update_begins(updated)

    def note_costs(self, operations: Iterable[Operation]) -> None:
        for operation in operations:
            call, numbers = operation.call, frozenset(node.sequence for node in operation.nodes) - {NO_SEQUENCE}
            if numbers:
                self._operators[numbers] = SlowOperator(
                    "unused_gradients", call.name, call.place, backward_s=operation.backward_s
                )

    def step_ended(self, span: Span) -> None:
        self._steps += 1
        if self._steps >= _STEPS_WATCHED or not any(backward.pending for backward in self._passes):
            self.stop(None)

    def give_up(self) -> None:
        self.wake_at = NEVER
        self._hooks.close()
        self._passes, self._operators = [], {}

    def stop(self, error: BaseException | None) -> None:
        try:
            if self._passes and self.job not in self.guard.warnings:
                self._add_up()
        finally:
            self.give_up()

    def _add_up(self) -> None:
        in_an_optimizer = set(map(id, parameters_of(self.model.optimizers())))
        needed, needless = set(), set()
        for backward in self._passes:
            unused = backward.unused(in_an_optimizer)
            for number, weights in backward.reach.items():
                if weights & ~unused:
                    needed.add(number)
                else:
                    needless.add(number)
        needless -= needed
        wasted = [operator for numbers, operator in self._operators.items() if numbers <= needless]
        if wasted:
            # Its result is the one to detach. A view of that may be taken by a model that does need its gradients.
            computing = [operator for operator in wasted if operator.operator not in names.VIEWS]
            last = (computing or wasted)[-1]
            last.backward_s = sum(operator.backward_s for operator in wasted)
            self.slow = [last]
