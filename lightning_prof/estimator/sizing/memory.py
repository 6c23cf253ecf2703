"""Turns a trace's allocations into the memory of one device."""

from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from lightning_prof.estimator.figures import Verdict
from lightning_prof.estimator.settings import Setup
from lightning_prof.estimator.tracing.operator_log import PARTS
from lightning_prof.estimator.tracing.trace import Trace

_SHARDED = ("weights", "lora", "gradients", "optimizer", "optimizer_temporaries")
_RESIDENT = ("weights", "lora", "optimizer")

# Allowances, not measurements. The context holds the driver's own state, loaded kernels and cuBLAS workspaces.
CONTEXT_BYTES = 768 * 2**20
_COLLECTIVES_BYTES = 512 * 2**20  # NCCL's buffers, with several devices
FRAGMENTATION = 0.1  # of the memory that is freed and taken again in each step

# How far real peaks have been from the estimate, as shares of it. docs/estimate.md has the measurements.
_BELOW, _ABOVE = 0.04, 0.06
# What widens that range, below and above, as shares of the memory that each step frees and takes again.
_WIDER = {
    "4-bit layers": (0.0, 0.6),
    "a formula": (0.1, 0.1),
    "scratch space in convolutions": (0.0, 0.1),
    "sizes from real steps": (0.1, 0.1),
}


@dataclass(frozen=True)
class Footprint:
    peak_bytes: int
    allowance_bytes: int
    largest: dict[str, int]  # each part at its own largest
    at_peak: dict[str, int]  # sums to peak_bytes
    low_bytes: int
    high_bytes: int
    widened_by: list[str]
    stage_needs: NDArray[np.float64]  # at the high end, with the allowance; each is close to linear in the batch size

    def fits(self, capacity: int) -> bool:
        return self.peak_bytes + self.allowance_bytes <= capacity

    def verdict(self, capacity: int) -> Verdict:
        room = capacity - self.allowance_bytes
        return "fits" if self.high_bytes <= room else "marginal" if self.low_bytes <= room else "does_not_fit"


def context_bytes(devices: int) -> int:
    return CONTEXT_BYTES + (_COLLECTIVES_BYTES if devices > 1 else 0)


def _gathered_bytes(trace: Trace) -> int:
    """FSDP holds whole: all that is outside the blocks, the running block and the next, and one unit's gradients."""
    (rest, _), *blocks = trace.block_bytes
    return rest + 2 * max((size for size, _ in blocks), default=0) + max(size for _, size in trace.block_bytes)


def _doubts(trace: Trace, setup: Setup, cuda: bool, is_real: bool) -> list[str]:
    has_formula = (
        setup.devices > 1 or "8bit" in f"{setup.quantization} {setup.optimizer}" or (cuda and trace.is_recurrent)
    )
    applies = (setup.quantization == "4bit", has_formula, any(one.is_convolution for one in trace.kernels), is_real)
    return list(compress(_WIDER, applies))


def footprint(trace: Trace, setup: Setup, cuda: bool, is_real: bool) -> Footprint:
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
    reused = np.maximum(stage_peaks - resident, 0)
    allowances = cuda * (fixed + np.floor(FRAGMENTATION * reused))
    doubts = _doubts(trace, setup, cuda, is_real)
    below, above = (sum(_WIDER[doubt][end] for doubt in doubts) for end in (0, 1))
    highs = np.floor(stage_peaks * (1 + _ABOVE) + above * reused)
    return Footprint(
        peak_bytes=int(total[moment]),
        allowance_bytes=int(allowances.max()),
        largest={part: int(parts[part].max()) for part in PARTS},
        at_peak={part: int(parts[part][moment]) for part in PARTS},
        low_bytes=int((stage_peaks * (1 - _BELOW) - below * reused).max()),
        high_bytes=int(highs.max()),
        widened_by=doubts,
        stage_needs=highs + allowances,
    )
