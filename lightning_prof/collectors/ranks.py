"""What a rank can tell of the others: its waits for them, how many share its batch, and a collective that is stuck."""

import json
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_prof._errors import Guard
from lightning_prof._inert import attribute_of
from lightning_prof._origins import is_a
from lightning_prof.collectors.base import Collector, Model
from lightning_prof.hooks.distributed import COLLECTIVE_HOOKS
from lightning_prof.hooks.installer import installed

_DUMPS = ("_dump_nccl_trace_json", "_dump_fr_trace_json")  # each exists only in some builds and versions


@dataclass
class RankWaits(Collector):
    """Has the time in torch's collectives filed under `rank_wait`, for the length of a run."""

    job = "timing collectives"

    guard: Guard
    _hooks: ExitStack = field(default_factory=ExitStack)

    def start(self) -> None:
        self._hooks.enter_context(installed(COLLECTIVE_HOOKS, self.guard))

    def stop(self, error: BaseException | None) -> None:
        self._hooks.close()


def ranks_per_batch(model: Model, loaders: Sequence[Any], world_size: int) -> int:
    """From how the weights are split or, failing that, from the number of shares that the loader's sampler makes."""
    is_fsdp = any(is_a(layer, "FSDPModule") for module in model.modules() for layer in module.modules())
    split = (_tensor_parallel_size(weight, is_fsdp) for weight in model.parameters() if is_a(weight, "DTensor"))
    size = max(split, default=1)
    if size > 1:
        return size
    shares = attribute_of(attribute_of(loaders[0], "sampler"), "num_replicas") if loaders else None
    return world_size // shares if isinstance(shares, int) and shares > 0 and world_size % shares == 0 else 1


def _tensor_parallel_size(weight: Any, is_fsdp: bool) -> int:
    """The first sharded dimension of the mesh is FSDP's, whose ranks each have their own data."""
    placed = zip(weight.placements, weight.device_mesh.shape, strict=True)
    sharded = [size for placement, size in placed if not placement.is_replicate()]
    return math.prod(sharded[1:] if is_fsdp else sharded)


def unfinished_collective() -> str | None:
    """The name of a collective that this rank has begun and not finished, from torch's flight recorder.

    A stack cannot show that where DDP waits inside backward, or where NCCL has queued the work and the host has moved
    on. A receive does not count, as it is often posted long before it is needed.
    """
    native = getattr(torch._C, "_distributed_c10d", None)
    for dump in filter(None, (getattr(native, name, None) for name in _DUMPS)):
        for entry in json.loads(dump(True, True)).get("entries", ()):
            if not entry["retired"] and not entry["is_p2p"]:
                return str(entry["profiling_name"]).rpartition(":")[2]
    return None
