"""Finds how many ranks work on one batch, as those of a tensor-parallel group do."""

import math
from collections.abc import Sequence
from typing import Any

from lightning_prof._origins import is_a
from lightning_prof.collectors.base import Model


def ranks_per_batch(model: Model, loaders: Sequence[Any], world_size: int) -> int:
    """From how the weights are split or, failing that, from the number of shares that the loader's sampler makes."""
    is_fsdp = any(is_a(layer, "FSDPModule") for module in model.modules() for layer in module.modules())
    split = (_tensor_parallel_size(weight, is_fsdp) for weight in model.parameters() if is_a(weight, "DTensor"))
    size = max(split, default=1)
    if size > 1:
        return size
    shares = getattr(getattr(loaders[0], "sampler", None), "num_replicas", None) if loaders else None
    return world_size // shares if isinstance(shares, int) and shares > 0 and world_size % shares == 0 else 1


def _tensor_parallel_size(weight: Any, is_fsdp: bool) -> int:
    """The first sharded dimension of the mesh is FSDP's, whose ranks each have their own data."""
    placed = zip(weight.placements, weight.device_mesh.shape, strict=True)
    sharded = [size for placement, size in placed if not placement.is_replicate()]
    return math.prod(sharded[1:] if is_fsdp else sharded)
