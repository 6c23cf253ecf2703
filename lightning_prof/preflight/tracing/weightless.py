"""A dispatch mode under which a training step runs with no weights and next to no memory."""

import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import DynamicOutputShapeException, FakeTensor, UnsupportedOperatorException
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from lightning_prof._origins import LIGHTNING, PROFILER, PYTHON, library_of
from lightning_prof.preflight.tracing.errors import OperatorError
from lightning_prof.preflight.tracing.shapes import CPU, Shapes
from lightning_prof.tensors.operators import traits
from lightning_prof.tensors.storages import StorageTally, storages_of, tensors_in

aten = torch.ops.aten

_MAX_REAL_FLOATS = 2**18
_MAX_REAL_INTEGERS = 2**22
_MAX_REAL_BYTES = 2**27  # of all real tensors together
_MAX_GUESSES = 2_000  # of a condition at one line: more is a loop that waits for a value

_DEVICE = torch.ops.prim.device.default
_KEEPS_STORAGE = (aten._unsafe_view.default, aten.lift_fresh.default)
_ALL = (aten.all, aten._is_all_true)

Observer = Callable[[Any, Any, dict[str, Any], list[Tensor], Any], None]


class Weightless(TorchDispatchMode):
    """Large tensors, and all that depends on a weight, have a shape and no values.

    Small tensors made from the batch or from nothing stay real, so that masks, positions and step counters steer the
    code as they would in training. Tensors made outside the mode are read, and never written.
    """

    supports_higher_order_operators = True

    def __init__(self, shapes: Shapes) -> None:
        TorchDispatchMode.__init__(self)
        self.shapes = shapes
        self.observer: Observer | None = None
        self.guesses: Counter[str] = Counter()  # by the line that asked for a value
        self._conditions: Counter[str] = Counter()
        self._real = StorageTally()
        self._owned: WeakSet[torch.UntypedStorage] = WeakSet()
        self._stale: WeakSet[torch.UntypedStorage] = WeakSet()  # real, but a write to it was skipped
        self._true: WeakSet[torch.UntypedStorage] = WeakSet()  # conditions that are guessed to hold
        self._outside_gradients: dict[int, tuple[Tensor, Tensor | None]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing compiles during a trace, and the guard against it is paid for on every operator

    def __exit__(self, *exception: Any) -> None:
        TorchDispatchMode.__exit__(self, *exception)
        for parameter, gradient in self._outside_gradients.values():
            parameter.grad = gradient

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE:
            return CPU
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload):
            raise OperatorError(f"the operator {func.name()} runs only when compiled")
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        inputs = tensors_in([*args, *kwargs.values()] if kwargs else args)
        try:
            result = self._run(func, args, kwargs, inputs)
        except DynamicOutputShapeException as error:
            raise OperatorError(f"the size of the result of {func} depends on tensor values") from error
        except UnsupportedOperatorException as error:
            raise OperatorError(f"torch cannot run {func} without values") from error
        except Exception as error:
            raise OperatorError(f"{func} failed: {error or type(error).__name__}") from error
        if self.observer:
            self.observer(func, args, kwargs, inputs, result)
        return result

    def _is_known(self, tensor: Tensor) -> bool:
        return not isinstance(tensor, FakeTensor) and not any(each in self._stale for each in storages_of(tensor))

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        real = [tensor for tensor in inputs if not isinstance(tensor, FakeTensor)]
        written: list[Tensor] = []
        if real or not inputs:
            for tensor in real:
                if tensor.requires_grad and tensor.is_leaf:  # such as a global model's: backward would set its grad
                    self._outside_gradients.setdefault(id(tensor), (tensor, tensor.grad))
            written = traits(func).written(args, kwargs)
            if len(real) == len(inputs) and self._can_run_for_real(func, args, kwargs, inputs, written):
                return self._run_for_real(func, args, kwargs, inputs)
        result = self._run_on_shapes(func, args, kwargs, inputs)
        for tensor in written:
            if not isinstance(tensor, FakeTensor):
                self._stale.add(tensor.untyped_storage())
        return result

    def _can_run_for_real(self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor], written: list[Tensor]) -> bool:
        kind = traits(func)
        if kind.is_view or kind.reshapes_in_place or func in _KEEPS_STORAGE:
            return True
        if kwargs.get("device") == torch.device("meta") or any(tensor.is_meta for tensor in inputs):
            return True
        if not all(map(self._is_known, inputs)):
            return False
        if written:
            return all(tensor.untyped_storage() in self._owned for tensor in written)
        if kind.returns_a_value or (kind.has_dynamic_shape and not _is_plain_indexing(func, args)):
            return True
        try:
            outputs = tensors_in([self.shapes.run(func, args, kwargs, inputs)])
        except UnsupportedOperatorException:  # torch knows no shapes for it, as for Beta's sampler
            return True
        return all(
            output.numel() <= (_MAX_REAL_FLOATS if output.is_floating_point() else _MAX_REAL_INTEGERS)
            and (self._real.current + output.nbytes <= _MAX_REAL_BYTES or output.numel() == 1)
            for output in outputs
        )

    def _run_for_real(self, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        result = func(*args, **kwargs)
        if not traits(func).is_view:
            given = [storage for tensor in inputs for storage in storages_of(tensor)]
            for storage in (each for tensor in tensors_in([result]) for each in storages_of(tensor)):
                # torch.from_numpy announces itself as torch.tensor does, but its memory is the array's.
                if storage.resizable() and (func.is_view or not any(storage is each for each in given)):
                    self._owned.add(storage)
                    if storage.device == CPU:
                        self._real.follow(storage)
        return result

    def _run_on_shapes(self, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        kind = traits(func)
        if kind.returns_a_value:
            return self._guess(func, inputs[0])
        if kind.has_dynamic_shape and not _is_plain_indexing(func, args):
            if func is aten.index.Tensor and all(map(self._is_known, inputs[1:])):
                args = (args[0], [part for index in args[1] for part in _positions(index)])
                inputs = tensors_in(args)
            elif func is aten.masked_select.default and self._is_known(args[1]):
                return self.shapes.blank([int(args[1].expand(args[0].shape).sum())], [1], args[0].dtype)
            elif _caller()[0] == "torchmetrics":  # it counts classes, which takes no memory to speak of
                return func(*tree_map_only(FakeTensor, lambda t: torch.zeros(t.shape, dtype=t.dtype), args), **kwargs)
        result = self.shapes.run(func, args, kwargs, inputs)
        is_condition = isinstance(result, Tensor) and result.dtype == torch.bool and result.numel() == 1
        if is_condition and self._would_hold(func, args, kwargs, inputs):
            self._true.add(result.untyped_storage())
        return result

    def _assumed(self, tensor: Tensor) -> Tensor:
        if self._is_known(tensor):
            return tensor
        value = tensor.dtype != torch.bool or tensor.untyped_storage() in self._true
        return torch.full(tensor.shape, value, dtype=tensor.dtype)

    def _would_hold(self, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> bool:
        """As in a healthy run: a number is 1, so it is finite; checks of `all` pass, and `any` finds nothing."""
        if all(tensor.numel() == 1 for tensor in inputs) and not traits(func).writes_to:
            return bool(func(*tree_map_only(Tensor, self._assumed, args), **kwargs))
        return func.overloadpacket in _ALL

    def _guess(self, func: Any, tensor: Tensor) -> Any:
        library, line = _caller()
        if library not in (*LIGHTNING, "torchmetrics"):
            self.guesses[line] += 1
        if tensor.dtype == torch.bool:
            self._conditions[line] += 1
            if self._conditions[line] > _MAX_GUESSES:
                raise RuntimeError("a loop waits for a tensor's value to change")
        return self._assumed(tensor).item() if func is aten._local_scalar_dense.default else True


def _caller() -> tuple[str | None, str]:
    """The library, and the `file:line`, of the code that called the running operator."""
    frame = sys._getframe(1)
    while frame.f_back and library_of(frame.f_code.co_filename) in ("torch", PROFILER, PYTHON):
        frame = frame.f_back
    return library_of(frame.f_code.co_filename), f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _is_plain_indexing(func: Any, args: Any) -> bool:
    return func is aten.index.Tensor and not any(map(_is_mask, args[1]))


def _positions(index: Tensor | None) -> tuple[Tensor | None, ...]:
    return index.nonzero(as_tuple=True) if index is not None and _is_mask(index) else (index,)
