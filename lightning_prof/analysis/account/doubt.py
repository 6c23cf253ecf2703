"""How far another run of the same program might fall short of a cost, as a part of it.

A cost is a finding only if it would pass its threshold even so. One that lies near the threshold is then left out of
every run, and does not come and go.
"""

import math
from collections.abc import Sequence

from lightning_prof.analysis import noise, thresholds
from lightning_prof.report.clues import effective_samples
from lightning_prof.report.schema import Report
from lightning_prof.report.shares import seconds_in, steady_total
from lightning_prof.report.times import Block

_NORMAL_95 = 1.645
_LEAST_BLOCKS = 4


def doubt_of_a_phase(report: Report, path: str) -> float:
    """From how much its share differs between the stretches of this run."""
    for blocks in (report.blocks, report.iterations.blocks):
        timed = [block for block in blocks if block.steps > 0]
        # A phase that comes now and then is compared by iteration, or its own rhythm would pass for noise.
        if len(timed) >= _LEAST_BLOCKS and all(block.phases.get(path, 0.0) > 0 for block in timed):
            return _doubt_of_a_share(timed, path)
    return 0.0


def _doubt_of_a_share(blocks: Sequence[Block], path: str) -> float:
    pairs = []
    for block in blocks:
        pairs.append((block.phases[path], sum(seconds for name, seconds in block.phases.items() if "/" not in name)))
    share = noise.rate(pairs)
    return min(share.margin() / share.value, thresholds.MOST_DOUBT) if share.value > 0 else 0.0


def doubt_of_a_line(report: Report, path: str, seconds: float) -> float:
    """Its phase is measured, and its part of that is estimated from a number of samples."""
    doubt, phase_s = doubt_of_a_phase(report, path), seconds_in(report.phases, path)
    in_the_run = effective_samples(report)
    if in_the_run <= 0 or not 0 < seconds < phase_s:
        return doubt
    samples = in_the_run * seconds / max(steady_total(report.phases), seconds)
    of_sampling = _NORMAL_95 * math.sqrt((1 - seconds / phase_s) / max(samples, 1.0))
    return min(math.hypot(doubt, of_sampling), thresholds.MOST_DOUBT)
