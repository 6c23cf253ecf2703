"""Tells the model's own arithmetic from Python that only looks like it, such as a loop over a tensor's elements.

One sample cannot show the difference. It shows in what else the loop holds, and in how short the operations are: the
thread is nearly always about to need the GIL again.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from lightning_prof._phases import is_steady, leaf_of
from lightning_prof.analysis import thresholds
from lightning_prof.collectors.lines.tally import Key, Tally, total
from lightning_prof.report.lines import Place

_UPDATE = ("gradient/backward", "gradient/optimizer", "gradient/clip")
# One piece of code can be in several of these, as a network is that both acts and learns. So they show no boundary.
_AROUND_THE_MODEL = ("forward", "policy", "other")


class Judgement(NamedTuple):
    kind: str
    loop: Place | None = None  # set where the loop as a whole is the cost


def judge(tallies: Mapping[Key, Tally]) -> dict[Key, Judgement]:
    training = _loops_of_the_run(tallies)
    groups: dict[tuple[Place | None, bool], list[Key]] = defaultdict(list)
    in_loop: dict[Place | None, list[Key]] = defaultdict(list)
    for key in tallies:
        for around in key.site.loops:
            in_loop[around].append(key)
        loop = next((loop for loop in key.site.loops if loop not in training), None)
        groups[loop or key.site.place, loop is not None].append(key)
    judgements = {}
    for (place, is_loop), keys in groups.items():
        group = {key: tallies[key] for key in keys}
        whole = total(group.values())
        # A loop's layers may all be in a loop within it.
        inside = {key: tallies[key] for key in in_loop[place]} if is_loop else group
        layers_s = total(tally for key, tally in inside.items() if key.site.kind == "layer").seconds
        is_model = layers_s >= thresholds.LAYERS_SHARE_OF_THE_MODEL * total(inside.values()).seconds
        needs_gil = (
            whole.probed >= thresholds.LEAST_PROBES and whole.python >= thresholds.SHARE_NEEDING_THE_GIL * whole.probed
        )
        is_overhead = needs_gil and not is_model and (is_loop or _is_one_call(group))
        loop = place if is_loop and not is_model else None
        for key in keys:
            if key.site.kind == "tensor" and is_overhead and not key.phase.startswith(_UPDATE):
                judgements[key] = Judgement("python", loop)
            elif key.site.kind in ("layer", "tensor"):
                judgements[key] = Judgement("arithmetic")
            else:
                judgements[key] = Judgement(key.site.kind, loop)
    return judgements


def _loops_of_the_run(tallies: Mapping[Key, Tally]) -> set[Place]:
    """Those over steps, epochs, batches or an environment's steps. They say nothing of any one line."""
    phases: dict[Place, set[str]] = defaultdict(set)
    for key in tallies:
        for loop in key.site.loops:
            if is_steady(key.phase):
                name = leaf_of(key.phase)
                phases[loop].add("forward" if name in _AROUND_THE_MODEL else name)
    in_updates = {loop for key in tallies if key.phase.startswith(_UPDATE) for loop in key.site.loops}
    return in_updates | {loop for loop, names in phases.items() if len(names) > 1}


def _is_one_call(line: Mapping[Key, Tally]) -> bool:
    """Such as `torch.stack` of a long list, outside a layer. Many short operations in one line are a formula."""
    calls = {key.site.call for key in line if key.site.call and not key.site.in_forward}
    seconds = (total(tally for key, tally in line.items() if key.site.call == call).seconds for call in calls)
    return max(seconds, default=0.0) > thresholds.SHARE_OF_ONE_CALL * total(line.values()).seconds
