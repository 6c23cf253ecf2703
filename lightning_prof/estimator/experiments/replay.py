"""Makes a LightningModule that repeats the recorded step of a plain loop."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_prof._errors import InputError
from lightning_prof.estimator.experiments.recorder import Event, Slot, StepRecorder, parts_of
from lightning_prof.estimator.tracing.batches import Batch

_PRECISIONS = {torch.float16: "16", torch.bfloat16: "bf16", torch.float64: "64"}


def _needed(events: list[Event]) -> tuple[list[Event], list[Slot]]:
    """The events that lead to a loss, and the slots that they read. A first test of the model is thereby dropped."""
    end = max(index for index, event in enumerate(events) if event.action in ("backward", "step"))
    kept: list[Event] = []
    read: dict[Slot, None] = {}
    for event in events[end::-1]:
        if isinstance(event.action, str) or any(slot in read for slot in event.results):
            kept.append(event)
            leaves = [] if event.action == "free" else tree_leaves(event.arguments)
            for slot in (leaf for leaf in reversed(leaves) if isinstance(leaf, Slot)):
                read[slot] = read.pop(slot, None)  # so that they end up in the order of their first use
    return kept[::-1], list(read)[::-1]


def replayed(recorder: StepRecorder, name: str) -> tuple[LightningModule, Any, dict[str, Any], list[str]]:
    """The module, its batch, the options for `estimate`, and what was left out."""
    if not any(event.action == "backward" for event in recorder.events):
        raise InputError(f"{name} ended without a call to Trainer.fit, or a backward pass with an optimizer.")
    events, read = _needed(recorder.events)
    given = {slot: recorder.given[slot] for slot in read if slot in recorder.given}
    held = {
        slot: f"part_{at}" for at, (slot, one) in enumerate(given.items()) if isinstance(one, nn.Module | nn.Parameter)
    }
    inputs, optimizers = [slot for slot in given if slot not in held], recorder.optimizers
    size = Batch.of([given[slot] for slot in inputs]).size
    flat = {slot for slot in inputs if _is_flattened(given[slot], size)}
    stepped = [event.arguments for event in events if event.action == "step"]
    zeroed = [event.arguments for event in events if event.action == "zero_grad"]
    events += [Event("step", one) for one in optimizers if not stepped]  # the loop accumulates gradients
    events += [Event("zero_grad", one) for one in optimizers if one not in zeroed]
    autocast = next((event.autocast for event in events if event.autocast), None)

    class Replay(LightningModule):
        def training_step(self, batch: Any, index: int) -> None:
            values = vars(self).setdefault("variables", {})  # as in the loop, each lives until it is assigned again
            values |= {slot: getattr(self, part) for slot, part in held.items()} | dict(zip(inputs, batch, strict=True))
            values |= {slot: values[slot].flatten() for slot in flat}
            copies = dict(zip(optimizers, tree_leaves(self.optimizers()), strict=True))
            for action, arguments, results, has_gradients, cast in events:
                if action == "free":
                    values.pop(arguments, None)
                elif action in ("step", "zero_grad"):
                    is_first = action == "zero_grad" and arguments in zeroed
                    if stepped or index % 2 != is_first:
                        getattr(copies[arguments], action)()
                elif action == "backward":
                    torch.clear_autocast_cache()  # the loop has left its autocast block
                    _call(self.manual_backward, arguments, values)
                else:
                    uncast = torch.autocast("cpu", enabled=False) if autocast and not cast else nullcontext()
                    with torch.set_grad_enabled(has_gradients), uncast:
                        values.update(zip(results, parts_of(_call(action, arguments, values)), strict=False))

        def configure_optimizers(self) -> Any:
            weights = dict(self.named_parameters())
            return [_rebuilt(optimizer, lambda weight: weights.get(names.get(weight, ""))) for optimizer in optimizers]

    layers = [one for one in given.values() if isinstance(one, nn.Module)]
    largest = max(layers, key=lambda layer: sum(map(Tensor.numel, layer.parameters())), default=None)
    module = type(type(largest).__name__ if layers else name, (Replay,), {})()
    module.automatic_optimization = False
    for slot, part in held.items():
        setattr(module, part, given[slot])
    trained = [weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]]
    known = set(module.parameters())
    module.others = nn.ParameterList([weight for weight in trained if weight not in known])
    names = {weight: key for key, weight in module.named_parameters()}

    types = {_PRECISIONS.get(weight.dtype, "32") for weight in names if weight.is_floating_point()}
    precision = f"{types.pop() if len(types) == 1 else '32'}-true"
    precision = f"{_PRECISIONS[autocast]}-mixed" if autocast and precision == "32-true" else precision
    notes = [
        f"Whatever {name} does outside its first step, such as validation, and models that the step does not call."
    ]
    if stepped and len(set(stepped)) < len(optimizers):
        notes.append("An optimizer that did not step in the first rounds of the loop, and its backward pass.")
    options = {"precision": precision, "accumulate_grad_batches": 1 if stepped else 2}
    return module, [given[slot].view(size, -1) if slot in flat else given[slot] for slot in inputs], options, notes


def _is_flattened(value: Any, size: int) -> bool:
    """Labels that the loop has flattened, as for cross entropy over tokens, must grow with the batch too."""
    is_labels = isinstance(value, Tensor) and value.dim() == 1 and not value.is_floating_point()
    return is_labels and len(value) % size == 0


def _call(function: Callable[..., Any], arguments: Any, values: dict[Slot, Any]) -> Any:
    args, kwargs = tree_map_only(Slot, values.__getitem__, arguments)
    return function(*args, **kwargs)


def _rebuilt(optimizer: Optimizer, copy_of: Callable[[Tensor], Tensor | None]) -> Optimizer:
    """A shallow copy of the model lacks some of the weights."""
    groups = [
        {**group, "params": [one for one in map(copy_of, group["params"]) if one is not None]}
        for group in optimizer.param_groups
    ]
    accepted = inspect.signature(type(optimizer)).parameters
    return type(optimizer)(groups, **{key: value for key, value in optimizer.defaults.items() if key in accepted})
