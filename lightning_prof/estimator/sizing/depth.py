"""Predicts a large run's memory from traces of two small ones: with fewer blocks, or with fewer samples.

A stage is a head, one stretch for each block, and a tail. Near either end of it, the memory at a given operator is
linear in the number of blocks, and the stage's peak is near one end or the other.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from torch import nn

from lightning_prof.estimator.tracing.layers import repeated_blocks
from lightning_prof.estimator.tracing.trace import Trace

DEPTHS = (2, 4)  # even, for models whose layers alternate
_WORTHWHILE_DEPTH = 12


def deepest_stacks(module: nn.Module) -> list[list[nn.Module]]:
    """The blocks of the longest list, and of any other as long, such as a decoder's beside an encoder's."""
    blocks = set(repeated_blocks(module))
    stacks = []
    for parent in module.modules():
        stacks.append([child for child in parent.children() if child in blocks])
    depth = max(_WORTHWHILE_DEPTH, *map(len, stacks))
    return [stack for stack in stacks if len(stack) == depth]


def _common_length(first: list[str], second: list[str]) -> int:
    """The length of the lists' common beginning."""
    for index, (name, other) in enumerate(zip(first, second, strict=False)):
        if name != other:
            return index
    return min(len(first), len(second))


def _matching_moments(shallow: Trace, deeper: Trace) -> list[NDArray[np.int64]]:
    """For each stage, two rows: moments of one trace, and the same moments of the other."""
    spans = pairwise([*shallow.stage_starts, len(shallow.operators)])
    other_spans = pairwise([*deeper.stage_starts, len(deeper.operators)])
    total = np.sum(list(shallow.timelines.values()), axis=0)
    other_total = np.sum(list(deeper.timelines.values()), axis=0)
    stages = []
    for (start, end), (other_start, other_end) in zip(spans, other_spans, strict=True):
        names = shallow.operators[start:end]
        other_names = deeper.operators[other_start:other_end]
        peaks = (start + total[start:end].argmax(), other_start + other_total[other_start:other_end].argmax())
        pairs = []
        if names[0] == "optimizer":  # it makes several passes over the parameters, not one
            pairs.append(peaks)
        else:
            head = _common_length(names, other_names)
            tail = _common_length(names[::-1], other_names[::-1])
            if head + tail < len(names):  # where the runs differ, only their peaks match
                pairs.append(peaks)
            pairs += [(start + step, other_start + step) for step in range(head)]
            pairs += [(end - step, other_end - step) for step in range(tail, 0, -1)]
        stages.append(np.array(pairs).T)
    return stages


def extrapolated(shallow: Trace, deeper: Trace, added: float) -> Trace:
    """The memory at `added` times the way from one trace to the other. The other fields stay those of `deeper`."""
    stages = _matching_moments(shallow, deeper)
    moments, other_moments = np.concatenate(stages, axis=1)
    timelines = {}
    for part, timeline in shallow.timelines.items():
        before = timeline[moments]
        after = deeper.timelines[part][other_moments]
        timelines[part] = (before + added * (after - before)).astype(np.int64)
    return replace(
        deeper,
        timelines=timelines,
        operators=[deeper.operators[moment] for moment in other_moments],
        stage_starts=np.cumsum([0, *(stage.shape[1] for stage in stages[:-1])]).tolist(),
        trainable_bytes=int(shallow.trainable_bytes + added * (deeper.trainable_bytes - shallow.trainable_bytes)),
    )


def with_more_samples(small: Trace, larger: Trace, added: float, growth: float) -> Trace:
    """The trace of a larger batch. Its memory is extrapolated, and its work is that of `larger` times `growth`."""
    # Rounding to blocks would bend the line, so it is left out.
    trace = extrapolated(replace(small, timelines=small.unrounded), replace(larger, timelines=larger.unrounded), added)
    kernels = []
    for kernel in trace.kernels:
        if not kernel.in_optimizer:
            kernel = kernel._replace(flops=int(kernel.flops * growth), moved_bytes=int(kernel.moved_bytes * growth))
        kernels.append(kernel)
    return replace(trace, kernels=kernels, flops=int(trace.flops * growth), looked_up=int(trace.looked_up * growth))
