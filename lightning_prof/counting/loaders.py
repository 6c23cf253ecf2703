"""What a loader says of its batches."""

from collections.abc import Sequence
from typing import Any

from lightning.fabric.utilities.data import sized_len


def full_batch_size(loaders: Sequence[Any]) -> int | None:
    """How many samples the first batch must hold, where a single loader with several batches says so."""
    if len(loaders) != 1 or sized_len(loaders[0]) == 1:
        return None
    sizes = (getattr(owner, "batch_size", None) for owner in (loaders[0], getattr(loaders[0], "batch_sampler", None)))
    return next((size for size in sizes if isinstance(size, int)), None)
