"""Optimizers by name, for a Hugging Face config."""

import inspect
import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from lightning_prof._errors import InputError, did_you_mean

_8BIT_STATES = {"adam": 2, "adamw": 2, "lion": 1, "rmsprop": 1, "adagrad": 1, "sgd": 1}


class _EightBit(torch.optim.Optimizer):
    """Allocates as bitsandbytes does: a byte for each value of state, and an fp32 scale for each 256."""

    def __init__(self, parameters: Any, states: int) -> None:
        super().__init__(parameters, {})
        self.states = states

    def step(self, closure: Any = None) -> Any:
        loss = closure()
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self._update(parameter, parameter.grad)
        return loss

    def _update(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        state = self.state[parameter]
        if not state:
            count = parameter.numel()
            # Tensors of under 4,096 values keep their state in fp32.
            size = 4 * count if count < 4096 else count + 4 * math.ceil(count / 256)
            for index in range(self.states):
                state[index] = parameter.new_empty(size, dtype=torch.uint8)
        # One kernel reads the gradient, and reads and writes the weight and its state.
        torch._foreach_add_([parameter], [gradient])
        torch._foreach_add_(list(state.values()), 1)


def _known() -> dict[str, Callable[[Any], torch.optim.Optimizer]]:
    known: dict[str, Callable[[Any], torch.optim.Optimizer]] = {}
    for name, kind in vars(torch.optim).items():
        if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and name != "Optimizer":
            make: Any = kind
            known[name.lower()] = make
            if "fused" in inspect.signature(kind).parameters:
                known[f"{name.lower()}_fused"] = partial(make, fused=True)
    for name, states in _8BIT_STATES.items():
        known[f"{name}_8bit"] = partial(_EightBit, states=states)
    return known


def checked_optimizer(value: Any) -> str:
    """The name as `_known` has it. `AdamW8bit`, `fused_adamw` and transformers' `adamw_torch_fused` are understood."""
    text = str(value).lower().replace("8-bit", "8bit")
    name = re.sub(r"torch|optim|bnb|paged|fused|8bit|[\W_]", "", text)
    for form in ("fused", "8bit"):
        if form in text:
            name += f"_{form}"
    if name not in _known():
        raise InputError(
            f"optimizer is {value!r}, which is not known.{did_you_mean(name, _known())} Give one of torch's by name,"
            " such as adamw or sgd, or a form such as adamw_fused or adamw_8bit."
        )
    return name


def make_optimizer(name: str, parameters: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
    try:
        return _known()[name](parameters)
    except ValueError as error:
        raise InputError(f"optimizer {name} cannot train this model: {error}. Choose another.") from None
