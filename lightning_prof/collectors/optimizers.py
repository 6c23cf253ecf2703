"""What the optimizers do, as far as advice depends on it."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_prof._inert import weights_of
from lightning_prof.analysis.thresholds import LEAST_EMBEDDING_SHARE
from lightning_prof.collectors.base import Model


def parameters_of(optimizers: Iterable[Any]) -> list[Tensor]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return list({id(parameter): parameter for group in groups for parameter in group["params"]}.values())


def learning_rate(optimizers: Sequence[Any]) -> float | None:
    """That of the first group, as it was before any scheduler changed it."""
    group: dict[str, Any] = next((group for optimizer in optimizers for group in optimizer.param_groups), {})
    rate = group.get("initial_lr", group.get("lr"))
    return float(rate) if isinstance(rate, int | float) and math.isfinite(rate) else None


def unfused_optimizer(optimizers: Sequence[Any]) -> str | None:
    """Other optimizers gain little from their fused form, or lack one on some devices. A subclass may lack it too."""
    for optimizer in optimizers:
        groups = optimizer.param_groups
        if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and all(map(_could_be_fused, groups)):
            return type(optimizer).__name__
    return None


def _could_be_fused(group: dict[str, Any]) -> bool:
    are_floats = all(weight.is_floating_point() for weight in group["params"])
    return are_floats and not group.get("fused") and not group.get("differentiable")


def dense_embedding(model: Model) -> str | None:
    """The name of the largest embedding, if those whose gradient could be sparse hold most of the updated weights."""
    parameters = parameters_of(model.optimizers())
    updated = {id(weight): weight.numel() for weight in parameters if weight.requires_grad and not is_lazy(weight)}
    names: dict[int, str] = {}
    tied: set[int] = set()  # an output layer that shares the table gives each of its rows a gradient
    for name, layer in (named for module in model.modules() for named in module.named_modules()):
        weights = map(id, weights_of(layer, recurse=False))
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and not layer.sparse:
            names |= dict.fromkeys(weights, name or type(layer).__name__)
        else:
            tied.update(weights)
    tables = {key: updated[key] for key in names if key in updated and key not in tied}
    if sum(tables.values()) <= LEAST_EMBEDDING_SHARE * sum(updated.values()):
        return None
    return names[max(tables, key=tables.__getitem__)]
