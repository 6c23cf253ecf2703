"""Counts the FLOPs of matrix products, convolutions, attention and recurrent layers, forward and backward."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

_HEAVY = re.compile(
    r"mm(_|$)|matmul|conv(?!ert)|attention|transformer|rnn|linear(?![123]d)|fft|[cp]dist|euclid"
    r"|linalg_(?!vector_norm|cross|check)|cholesky|(?<!re)solve|ctc_loss"
)
_BOOKKEEPING = ("aten", "prim", "prims", "profiler", "c10d", "_c10d_functional", "fsdp", "inductor")


def _attention(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> int:
    """Attention's FLOPs. Masked positions count, as in torch's formula, which may refuse grouped heads."""
    return 2 * prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _attention_backward(_gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> int:
    # The scores are computed again, and then each of the two products gives two gradients.
    return 2 * prod(query.shape[:-1]) * key.shape[-2] * (3 * query.shape[-1] + 2 * value.shape[-1])


def _convolution_backward(gradient: Tensor, inputs: Tensor, weight: Tensor, *rest: Any) -> int:
    # torch's formula for the weight's gradient ignores groups, so a depthwise layer would read far too high.
    transposed = rest[4]
    gradients_wanted: int = sum(rest[7][:2])  # of the input's and the weight's
    positions = inputs if transposed else gradient
    return 2 * positions.shape[0] * prod(positions.shape[2:]) * weight.numel() * gradients_wanted


def _recurrent(inputs: Tensor, weights: Sequence[Tensor]) -> int:
    return 2 * prod(inputs.shape[:-1]) * sum(weight.numel() for weight in weights if weight.dim() == 2)


def _grouped_product(left: Tensor, right: Tensor, *_: Any) -> int:
    if left.dim() == 3 and right.dim() == 2:
        return 2 * left.shape[-2] * right.numel()
    return 2 * left.numel() * right.shape[-1]


FUSED_ATTENTION = [
    f"_scaled_dot_product_{kind}"
    for kind in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
]
# By name, so that an operator which this version of torch lacks does no harm.
_FORMULAS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(FUSED_ATTENTION, _attention),
    **{f"{name}_backward": _attention_backward for name in FUSED_ATTENTION},
    "mkldnn_rnn_layer": lambda inputs, *rest: _recurrent(inputs, rest[:2]),
    "mkldnn_rnn_layer_backward": lambda inputs, *rest: 2 * _recurrent(inputs, rest[:2]),
    "_cudnn_rnn": lambda inputs, weights, *_: _recurrent(inputs, weights),
    "_cudnn_rnn_backward": lambda inputs, weights, *_: 2 * _recurrent(inputs, weights),
    "convolution_backward": _convolution_backward,
    "_grouped_mm": _grouped_product,
    "_addmm_activation": lambda _, left, right: 2 * left.numel() * right.shape[-1],
    "addmm_": lambda _, left, right: 2 * left.numel() * right.shape[-1],
    "baddbmm_": lambda _, left, right: 2 * left.numel() * right.shape[-1],
    "addbmm": lambda _, left, right: 2 * left.numel() * right.shape[-1],
    "mv": lambda matrix, _: 2 * matrix.numel(),
    "addmv": lambda _, matrix, vector: 2 * matrix.numel(),
    "dot": lambda left, _: 2 * left.numel(),
}


@cache
def _name(operator: Any) -> str:
    return str(operator.name()).removeprefix("aten::").partition(".")[0]


@cache
def may_be_heavy(full_name: str) -> bool:
    """Whether an operator may do many FLOPs. Nothing is known of an extension's operators, so each of them may."""
    namespace, _, name = full_name.rpartition("::")
    return namespace not in _BOOKKEEPING or bool(_HEAVY.search(name))


class FlopTally:
    """`total` FLOPs, and the names of the compute-heavy operators that were left `uncounted` for want of a formula."""

    def __init__(self) -> None:
        self.total = 0
        self.uncounted: set[str] = set()

    def count(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int:
        """Add one call's FLOPs, and return them."""
        name = _name(operator)
        packet = getattr(operator, "overloadpacket", operator)
        flops = 0
        if name in _FORMULAS:
            flops = _FORMULAS[name](*args)
        elif packet in flop_registry:
            flops = int(flop_registry[packet](*args, **kwargs, out_val=result))
        elif may_be_heavy(str(operator.name()).partition(".")[0]):
            self.uncounted.add(name)
        self.total += flops
        return flops


class FlopCount(TorchDispatchMode, FlopTally):
    """Counts the FLOPs of what runs inside it, on real or fake tensors. Elementwise operators are not counted."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        FlopTally.__init__(self)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled() and func.namespace == "aten":
            # Under inference mode, operators such as `linear` arrive whole.
            with self:
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        result = func(*args, **kwargs)
        self.count(func, args, kwargs, result)
        return result
