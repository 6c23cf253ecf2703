"""A dispatch mode under which a training step runs with no weights and next to no memory."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import DynamicOutputShapeException, FakeTensor, UnsupportedOperatorException
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from lightning_prof._units import size
from lightning_prof.estimator.tracing.errors import OperatorError
from lightning_prof.estimator.tracing.shapes import CPU, Shapes
from lightning_prof.estimator.tracing.values import Sizes, Values
from lightning_prof.hardware.host import host_capacity
from lightning_prof.tensors.operators import traits
from lightning_prof.tensors.storages import StorageTally, storages_of, tensors_in

aten = torch.ops.aten

_MAX_REAL_FLOATS = 2**18
_MAX_REAL_INTEGERS = 2**22
_MAX_REAL_BYTES = 2**27  # of all real tensors together
_MAX_STAND_IN_BYTES = 2**29
_MAX_BOUNDED_LOOP = 256  # longer than this, it is no loop over classes or experts

_DEVICE = torch.ops.prim.device.default
_NEEDS_VALUES = (DynamicOutputShapeException, UnsupportedOperatorException)
_KEEPS_STORAGE = (aten._unsafe_view.default, aten.lift_fresh.default)

Observer = Callable[[Any, Any, dict[str, Any], list[Tensor], Any], None]


class Weightless(TorchDispatchMode):
    """Large tensors, and all that depends on a weight, have a shape and no values.

    Small tensors made from the batch or from nothing stay real, so that masks, positions and step counters steer the
    code as they would in training. Tensors made outside the mode are read, and never written. With "real" `sizes`,
    every tensor keeps its values, for a step that cannot do without them.
    """

    supports_higher_order_operators = True

    def __init__(self, shapes: Shapes, sizes: Sizes = "most") -> None:
        TorchDispatchMode.__init__(self)
        self.shapes, self.values, self.is_real = shapes, Values(sizes), sizes == "real"
        self.observer: Observer | None = None
        self.calls = 0
        self.max_calls = math.inf  # of operators, where a loop over samples or tokens could run for hours
        self._room = host_capacity() // 2  # the rest is for the user's own copy, and for scratch space
        self._real = StorageTally()
        self._owned: WeakSet[torch.UntypedStorage] = WeakSet()
        self._outside_gradients: dict[int, tuple[Tensor, Tensor | None]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing compiles during a trace, and the guard against it is paid for on every operator

    def __exit__(self, *exception: Any) -> None:
        TorchDispatchMode.__exit__(self, *exception)
        for parameter, gradient in self._outside_gradients.values():
            parameter.grad = gradient

    def check_room(self, byte_count: int) -> None:
        if byte_count > self._room:
            raise OperatorError(f"it needs over {size(self._room)}, which is half of this machine's memory")

    def readable(self, tensor: Tensor) -> Tensor:
        """For `numpy` and `tolist`, which read a tensor's memory without calling an operator."""
        if self.values.is_known(tensor):
            return tensor
        self.values.note("guess")
        self.check_room(tensor.nbytes)
        with torch._C._DisableTorchDispatch():
            return self.values.stand_in(tensor).clone()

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
        except OperatorError:
            raise
        except Exception as error:
            raise OperatorError(f"{func} failed: {error or type(error).__name__}") from error
        if self.observer:
            self.observer(func, args, kwargs, inputs, result)
        return result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        real = [tensor for tensor in inputs if not isinstance(tensor, FakeTensor)]
        written: list[Tensor] = []
        is_condition = traits(func).returns_a_value and inputs[0].dtype == torch.bool
        if is_condition and (self.is_real or not self.values.is_known(inputs[0])):
            self.values.count_condition()
        length = args[0].shape[args[1] if args[1:] else 0] if func is aten.unbind.int else 1
        self.calls += length
        if self.calls > self.max_calls:
            self.max_calls = math.inf  # Lightning's own cleanup follows
            raise OperatorError("it runs too many operators")
        if length > _MAX_BOUNDED_LOOP and not args[0].is_floating_point() and "bound" in self.values.lines:
            raise OperatorError("a loop runs over a result whose size depends on tensor values")
        if func is aten.view.default and not _can_view(*args):  # CUDA's kernels may lay the tensor out otherwise
            self.values.note("view", passed_over="torchmetrics")
            return self._run(func, (copy := args[0].contiguous(), args[1]), kwargs, [copy])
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
                self.values.stale.add(tensor.untyped_storage())
        return result

    def _can_run_for_real(self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor], written: list[Tensor]) -> bool:
        kind = traits(func)
        if kind.is_view or kind.reshapes_in_place or func in _KEEPS_STORAGE:
            return True
        if kwargs.get("device") == torch.device("meta") or any(tensor.is_meta for tensor in inputs):
            return True
        if not all(map(self.values.is_known, inputs)):
            return False
        if written:
            return all(tensor.untyped_storage() in self._owned for tensor in written)
        if kind.returns_a_value or (kind.has_dynamic_shape and not _is_plain_indexing(func, args)):
            return True
        if any(tensor.layout != torch.strided for tensor in inputs):
            return True  # by its shape alone, a sparse tensor would count as dense
        try:
            outputs = tensors_in([self.shapes.run(func, args, kwargs, inputs)])
        except (*_NEEDS_VALUES, NotImplementedError):  # as for Beta's sampler, or a sparse result
            return True
        if self.is_real:
            self.check_room(self._real.current + sum(output.nbytes for output in outputs))
            return True
        return all(
            output.numel() <= (_MAX_REAL_FLOATS if output.is_floating_point() else _MAX_REAL_INTEGERS)
            and (self._real.current + output.nbytes <= _MAX_REAL_BYTES or output.numel() == 1)
            for output in outputs
        )

    def _run_for_real(self, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        try:
            result = func(*args, **kwargs)
        except NotImplementedError:  # the CPU has no such kernel, as for CUDA's attention
            result = self.shapes.run(func, args, kwargs, inputs)
            result = tree_map_only(Tensor, _zeros_like, result) if self.is_real else result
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
        if traits(func).returns_a_value:
            self.values.note("guess" if inputs[0].is_floating_point() or inputs[0].dtype == torch.bool else "count")
            return self.values.stand_in(inputs[0]).item() if func is aten._local_scalar_dense.default else True
        # What a mask selects may be too large to make, so only its size is worked out.
        if func is aten.nonzero.default:
            count = self.values.selected(args[0])
            return self.shapes.blank([count, args[0].dim()], [1, count], torch.int64)
        if func is aten.masked_select.default:
            mask = args[1].expand(torch.broadcast_shapes(args[0].shape, args[1].shape))
            return self.shapes.blank([self.values.selected(mask)], [1], args[0].dtype)
        if func is aten.index.Tensor:
            args = (args[0], [part for index in args[1] for part in self._positions(index)])
            inputs = tensors_in(args)
        try:
            result = self.shapes.run(func, args, kwargs, inputs)
        except _NEEDS_VALUES:
            return self._run_on_stand_ins(func, args, kwargs, inputs)
        self.values.follow(func, args, kwargs, inputs, result)
        return result

    def _positions(self, index: Tensor | None) -> list[Tensor | None]:
        if index is None or not _is_mask(index):
            return [index]
        return [self.shapes.blank([self.values.selected(index)], [1], torch.int64)] * index.dim()

    def _run_on_stand_ins(self, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        """The real kernel tells the sizes. Its integers are kept, because counts must add up in what follows."""
        unknown = [tensor for tensor in inputs if not self.values.is_known(tensor)]
        if sum(tensor.nbytes for tensor in unknown) > _MAX_STAND_IN_BYTES:
            raise OperatorError(f"{func} needs values, and its inputs are too large to make up")
        is_unique = "unique" in func.name()
        # Beside integers that are known, such as lengths, floats are only the data that is moved.
        if is_unique or len(unknown) == len(inputs) or not all(tensor.is_floating_point() for tensor in unknown):
            self.values.note("bound")
        args, kwargs = tree_map_only(Tensor, partial(self.values.stand_in, distinct=is_unique), (args, kwargs))
        result = self._run_for_real(func, args, kwargs, tensors_in([*args, *kwargs.values()]))
        return tree_map_only(Tensor, lambda t: self.shapes.like(t) if t.is_floating_point() else t, result)


def _zeros_like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).zero_()


def _can_view(tensor: Tensor, shape: list[int]) -> bool:
    if tensor.is_contiguous():
        return True
    layout = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
    return layout.reshape(shape).untyped_storage() is layout.untyped_storage()


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _is_plain_indexing(func: Any, args: Any) -> bool:
    return func is aten.index.Tensor and not any(map(_is_mask, args[1]))
