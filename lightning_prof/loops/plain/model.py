"""Finds and reads the model of a loop that has no LightningModule."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_prof._origins import is_a
from lightning_prof.collectors.optimizers import parameters_of

PARALLEL_WRAPPERS = ("DistributedDataParallel", "DataParallel", "FullyShardedDataParallel")
_WRAPPERS = (*PARALLEL_WRAPPERS, "OptimizedModule", "_FabricModule")
_PRECISIONS = {torch.float16: "16", torch.bfloat16: "bf16", torch.float32: "32", torch.float64: "64"}
_GRAPH_NODES_READ = 500


def wrappers_of(module: nn.Module) -> list[nn.Module]:
    """The module and what it wraps, down to the user's own."""
    is_wrapper = any(is_a(module, name) for name in _WRAPPERS)
    return [module, *wrappers_of(next(module.children()))] if is_wrapper else [module]


def trained_modules(objects: Iterable[Any], optimizers: Iterable[Any]) -> list[nn.Module]:
    """The outermost of the modules among `objects` that hold these optimizers' parameters."""
    trained = set(map(id, parameters_of(optimizers)))
    # A module that is still being made has no layers yet.
    modules = [value for value in objects if issubclass(type(value), nn.Module) and "_modules" in vars(value)]
    holders = [module for module in modules if not trained.isdisjoint(map(id, module.parameters()))]
    inner = {id(layer) for module in holders for layer in module.modules() if layer is not module}
    return [module for module in holders if id(module) not in inner]


def precision_of(parameters: Sequence[Tensor], loss: Tensor) -> str | None:
    """As a Trainer names it. Autocast has ended by the backward pass, so it is read off the types in the graph."""
    weights = next((_PRECISIONS.get(weight.dtype) for weight in parameters if weight.is_floating_point()), None)
    if weights != "32":
        return None if weights is None else f"{weights}-true"
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    for node in nodes:
        halves = {tensor.dtype for tensor in node._input_metadata} & {torch.float16, torch.bfloat16}
        if halves:
            return f"{_PRECISIONS[halves.pop()]}-mixed"
        if len(nodes) < _GRAPH_NODES_READ:
            nodes += [earlier for earlier, _ in node.next_functions if earlier is not None and earlier not in nodes]
    # A graph that was compiled with its loss hides the types inside it.
    return None if nodes and "Compiled" in nodes[0].name() else "32-true"


def updates_in_state(optimizer: Any) -> int:
    """How many steps an optimizer such as Adam has taken. A count on a GPU is not read, as that would wait for it."""
    step = next((state.get("step") for state in optimizer.state.values() if isinstance(state, dict)), None)
    return int(step) if isinstance(step, int) or (isinstance(step, Tensor) and step.is_cpu) else 0
