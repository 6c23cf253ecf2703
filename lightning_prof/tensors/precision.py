"""Reads the precision that a model computes in."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_PRECISIONS = {torch.float16: "16", torch.bfloat16: "bf16", torch.float32: "32", torch.float64: "64"}
_GRAPH_NODES_READ = 500


def precision_of(parameters: Iterable[Tensor], loss: Tensor) -> str | None:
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
