"""Sorts the ranks of a job that has paused or failed: who is where, who went first, and who has gone quiet."""

import math
from collections.abc import Sequence
from dataclasses import replace

from lightning_prof.analysis.ranks.digest import Digest, spreads
from lightning_prof.report.findings import Failure
from lightning_prof.report.ranks import AllRanks, Hang

_MOST_GROUPS = 16
_CLOCKS_DIFFER_S = 2.0
_LONGEST_SILENCE_S = 150.0  # a rank that is alive saves at least once a minute


def first_error(digests: Sequence[Digest]) -> Failure | None:
    """A rank's own error comes before any lost connection, whatever the machines' clocks say."""
    errors = [replace(one.error, rank=one.rank) for one in digests if one.error]
    return min(errors, key=lambda error: (error.is_consequence, error.raised_at or math.inf), default=None)


def all_ranks(digests: Sequence[Digest], world_size: int) -> AllRanks:
    present = {one.rank for one in digests}
    result = AllRanks(len(digests), [rank for rank in range(world_size) if rank not in present])
    result.hangs, result.spreads = _grouped(digests), spreads(digests)
    alive_after = _alive_after(digests)
    for one in digests:
        if one.hang is not None:
            continue
        if one.status == "running" and (one.saved_at or 0.0) < alive_after:
            result.silent.append(one.rank)
        elif result.hangs:
            (result.working if one.status == "running" else result.ended).append(one.rank)
    return result


def _alive_after(digests: Sequence[Digest]) -> float:
    """The time since which a rank must have saved, to count as alive. Ranks that pause ask all others to save."""
    paused = [one.saved_at - one.hang.seconds + _CLOCKS_DIFFER_S for one in digests if one.hang and one.saved_at]
    failed = [one.error.raised_at for one in digests if one.error and one.error.raised_at]
    latest = max(one.saved_at or 0.0 for one in digests)
    return max(min(paused, default=0.0), min(failed, default=0.0), latest - _LONGEST_SILENCE_S)


def _grouped(digests: Sequence[Digest]) -> list[Hang]:
    """The likeliest cause comes first: ranks that wait for no other, then those with no excuse, then the fewest."""
    groups: dict[object, Hang] = {}
    for one in digests:
        if (hang := one.hang) is not None:
            stack = () if hang.activity == "computing" else tuple(hang.stack)
            key = (hang.phase, hang.activity, hang.collective, hang.place, stack)
            if key not in groups:
                groups[key] = replace(hang, ranks=[])
            groups[key].ranks.append(one.rank)
    ordered = sorted(
        groups.values(), key=lambda hang: (hang.activity == "collective", bool(hang.expected), len(hang.ranks))
    )
    return ordered[: _MOST_GROUPS - 1] + ordered[_MOST_GROUPS - 1 :][-1:]
