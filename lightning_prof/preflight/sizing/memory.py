"""Turns a trace's allocations into the memory of one device."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lightning_prof.preflight.settings import Setup
from lightning_prof.preflight.tracing.operator_log import PARTS
from lightning_prof.preflight.tracing.trace import Trace

_SHARDED = ("weights", "lora", "gradients", "optimizer", "optimizer_temporaries")
_RESIDENT = ("weights", "lora", "optimizer")

# Allowances, not measurements. The context holds the driver's own state, loaded kernels and cuBLAS workspaces.
CONTEXT_BYTES = 768 * 2**20
_COLLECTIVES_BYTES = 512 * 2**20  # NCCL's buffers, with several devices
FRAGMENTATION = 0.1  # of the memory that is freed and taken again in each step


@dataclass(frozen=True)
class Footprint:
    peak_bytes: int
    allowance_bytes: int
    largest: dict[str, int]  # each part at its own largest
    at_peak: dict[str, int]  # sums to peak_bytes
    stage_needs: NDArray[np.float64]  # with the allowance; each is close to linear in the batch size

    @property
    def needed_bytes(self) -> int:
        return self.peak_bytes + self.allowance_bytes


def context_bytes(devices: int) -> int:
    return CONTEXT_BYTES + (_COLLECTIVES_BYTES if devices > 1 else 0)


def _gathered_bytes(trace: Trace) -> int:
    """FSDP holds whole: all that is outside the blocks, the running block and the next, and one unit's gradients."""
    (rest, _), *blocks = trace.block_bytes
    return rest + 2 * max((size for size, _ in blocks), default=0) + max(size for _, size in trace.block_bytes)


def footprint(trace: Trace, setup: Setup, cuda: bool) -> Footprint:
    parts = {part: timeline.copy() for part, timeline in trace.timelines.items()}
    if setup.devices > 1 and setup.strategy == "fsdp":
        for part in _SHARDED:
            parts[part] //= setup.devices
        parts["temporaries"] += _gathered_bytes(trace)
    elif setup.devices > 1:  # DDP's buckets are a second copy of the gradients
        parts["gradients"] += trace.trainable_bytes
    parts["temporaries"] += parts.pop("optimizer_temporaries")

    total = np.sum(list(parts.values()), axis=0)
    moment = int(total.argmax())
    resident = sum(int(parts[part].max()) for part in _RESIDENT)
    fixed = context_bytes(setup.devices)
    stage_peaks = np.maximum.reduceat(total, trace.stage_starts)
    needs = stage_peaks + cuda * (fixed + np.floor(FRAGMENTATION * np.maximum(stage_peaks - resident, 0)))
    return Footprint(
        peak_bytes=int(total[moment]),
        allowance_bytes=int(needs.max() - total[moment]),
        largest={part: int(parts[part].max()) for part in PARTS},
        at_peak={part: int(parts[part][moment]) for part in PARTS},
        stage_needs=needs,
    )
