"""Turns tallies into the report's `lines` and `samples`."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from itertools import pairwise
from typing import TypeVar

from lightning_prof._origins import library_of
from lightning_prof._phases import STARTUP, is_steady, is_within, top_of
from lightning_prof.collectors.lines.arithmetic import Judgement, judge
from lightning_prof.collectors.lines.syntax import is_over_elements, repeated_call
from lightning_prof.collectors.lines.tally import Key, Tally, total
from lightning_prof.report.clues import Clues
from lightning_prof.report.lines import Line, Place, SampledStack, Samples
from lightning_prof.sampler.places import source_of
from lightning_prof.sampler.sites import Site

_Group = TypeVar("_Group", bound=Hashable)
Tallies = Mapping[Key, Tally]
Judgements = Mapping[Key, Judgement]

_MOST_SCALING = 2.0
_LINES = 60
_LINES_OF_A_PHASE = 2  # beside those
_MAX_LINES = 100
_STACKS = 400
_FRAMES = 800
_LONGEST_NAME = 200
_NOT_THE_USERS_START = ("import", "compile", "collective")


def _grouped(tallies: Tallies, by: Callable[[Key], _Group]) -> dict[_Group, dict[Key, Tally]]:
    groups: dict[_Group, dict[Key, Tally]] = defaultdict(dict)
    for key, tally in tallies.items():
        groups[by(key)][key] = tally
    return groups


def _seconds(tallies: Tallies, by: Callable[[Key], _Group]) -> dict[_Group, float]:
    return {name: sum(tally.seconds for tally in group.values()) for name, group in _grouped(tallies, by).items()}


def fitted(tallies: Tallies, phase_seconds: Mapping[str, float]) -> dict[Key, Tally]:
    """Scale each phase's samples to its measured time, and let the workers' share out the time spent waiting for them.

    A phase that the sampler nearly missed is not scaled up in full, as one sample would then stand for all of it.
    """
    result: dict[Key, Tally] = {}
    for phase, group in _grouped(tallies, lambda key: key.phase).items():
        parts = _seconds(group, _part)
        waiting_s, working_s = parts.get("wait", 0.0), parts.get("worker", 0.0)
        seen_s, shared_s = parts.get("own", 0.0) + waiting_s, min(waiting_s, working_s)
        factor = min(phase_seconds.get(phase, 0.0) / seen_s, _MOST_SCALING) if is_steady(phase) and seen_s else 1.0
        factors = {
            "own": factor,
            "gil_holder": 1.0,
            "wait": factor * (1 - shared_s / waiting_s) if waiting_s else 0.0,
            "worker": factor * shared_s / working_s if working_s else 0.0,
        }
        result |= {key: tally.scaled(factors[_part(key)]) for key, tally in group.items() if factors[_part(key)] > 0}
    return result


def _part(key: Key) -> str:
    if key.where in ("worker", "gil_holder"):
        return key.where
    return "wait" if key.site.kind == "worker" else "own"


def _without_gil_holders(tallies: Tallies) -> dict[Key, Tally]:
    return {key: tally for key, tally in tallies.items() if key.where != "gil_holder"}


def judgements_of(tallies: Tallies) -> dict[Key, Judgement]:
    return judge(_without_gil_holders(tallies))


def costliest_lines(tallies: Tallies, judgements: Judgements, first_step: int, last_step: int) -> list[Line]:
    """Steady time comes first. Garbage collection is kept apart from the line that happened to set it off."""
    placed = {key: tally for key, tally in _without_gil_holders(tallies).items() if key.site.place is not None}
    groups = _grouped(placed, lambda key: (key.phase, key.where, key.site.place, key.site.kind == "garbage")).values()
    ranked = sorted(groups, key=lambda group: (not is_steady(next(iter(group)).phase), -total(group.values()).seconds))
    lines: list[Line] = []
    for group in ranked:
        phase = next(iter(group)).phase
        if len(lines) < _LINES or sum(line.phase == phase for line in lines) < _LINES_OF_A_PHASE:
            line = _line(group, judgements)
            if is_steady(phase):
                line.growth_s = total(group.values()).growth_s(first_step, last_step)
            lines.append(line)
    return lines[:_MAX_LINES]


def _line(group: Tallies, judgements: Judgements) -> Line:
    (phase, where, site), tally = next(iter(group)), total(group.values())
    assert site.place is not None
    kind = _largest(_seconds(group, lambda key: judgements[key].kind))
    typical = {key: part for key, part in group.items() if judgements[key].kind == kind}
    call = _largest(_seconds(typical, lambda key: key.site.call))
    loop = _largest(_seconds(typical, lambda key: judgements[key].loop))
    return Line(
        site.place,
        phase,
        where,
        tally.seconds,
        call and call[:_LONGEST_NAME],
        source_of(site.place),
        kind,
        loop,
        tally.waiting_s,
        tally.python_s,
        may_wait_for_device=_largest(_seconds(typical, lambda key: _may_wait_for_device(key.site, judgements[key]))),
    )


def _may_wait_for_device(site: Site, judgement: Judgement) -> bool:
    """A statement with no call, such as `if loss > 0`, takes no time otherwise, unless a loop repeats it."""
    if site.contact == "unknown":
        return judgement.loop is None or site.call is not None
    return site.contact is not None or (judgement.kind == "python" and (site.call or "").startswith("torch"))


def _largest(seconds: Mapping[_Group, float]) -> _Group:
    return max(seconds, key=seconds.__getitem__)


def summarize_samples(tallies: Tallies, judgements: Judgements) -> Samples:
    own = _without_gil_holders(tallies)
    steady = {key: tally for key, tally in own.items() if is_steady(key.phase)}
    on_main = {key: tally for key, tally in steady.items() if key.where == "main"}
    starting = {
        key: tally
        for key, tally in own.items()
        if top_of(key.phase) == STARTUP and key.site.kind not in _NOT_THE_USERS_START
    }
    frames, stacks = _stacks(own)
    python_s = total(on_main.values()).python_s
    elsewhere_s = total(tally for key, tally in steady.items() if key not in on_main).seconds
    outside_arithmetic = total(tally for key, tally in on_main.items() if judgements[key].kind != "arithmetic")
    return Samples(
        count=total(own.values()).samples,
        kinds=_seconds(steady, lambda key: judgements[key].kind),
        python_s=python_s,
        waiting_s=None if python_s is None else elsewhere_s + (outside_arithmetic.waiting_s or 0.0),
        imports=_seconds(
            {key: tally for key, tally in steady.items() if key.site.kind == "import"}, lambda key: key.phase
        ),
        startup=_seconds(starting, lambda key: key.phase),
        rival=_gil_holder(tallies),
        frames=frames,
        stacks=stacks,
    )


def _gil_holder(tallies: Tallies) -> Line | None:
    """The busiest line of the threads that compete for the GIL, with the seconds of all their lines."""
    gil_holders = {key: tally for key, tally in tallies.items() if key.where == "gil_holder" and is_steady(key.phase)}
    by_place = _seconds(gil_holders, lambda key: key.site.place)
    by_place.pop(None, None)
    if not by_place:
        return None
    place = _largest(by_place)
    group = {key: tally for key, tally in gil_holders.items() if key.site.place == place}
    line = _line(group, judge(group))
    line.where, line.seconds = "thread", sum(by_place.values())
    return line


def _stacks(tallies: Tallies) -> tuple[list[Place], list[SampledStack]]:
    """The rarest stacks keep only their phase, so that the report stays small and the total stays right."""
    seconds = _seconds(tallies, lambda key: (key.phase, _frames_of(key)))
    positions: dict[Place, int] = {}
    kept: dict[tuple[str, tuple[int, ...]], float] = defaultdict(float)
    for rank, (phase, frames) in enumerate(sorted(seconds, key=lambda stack: -seconds[stack])):
        shown: Iterable[Place] = frames if rank < _STACKS and len(positions) < _FRAMES else ()
        kept[phase, tuple(positions.setdefault(frame, len(positions)) for frame in shown)] += seconds[phase, frames]
    return list(positions), [SampledStack(phase, list(frames), round(s, 6)) for (phase, frames), s in kept.items()]


def _frames_of(key: Key) -> tuple[Place, ...]:
    roots = {"thread": "another thread", "worker": "loader workers"}
    return (Place("", 0, roots[key.where]), *key.site.frames) if key.where in roots else key.site.frames


def clues_in(tallies: Tallies, lines: Iterable[Line], loading: str) -> Clues:
    """What the source of the user's own files adds to the samples. `loading` is the phase of the stage's batches."""
    loops = {line.loop for line in lines if line.loop is not None and library_of(line.loop.file) is None}
    over_elements = sorted(f"{loop.file}:{loop.line}" for loop in loops if is_over_elements(loop))
    clues = Clues(element_loops="\n".join(over_elements))
    _add_regions(clues, tallies)
    fetching = {key: tally for key, tally in _without_gil_holders(tallies).items() if key.phase == loading}
    repeated = _seconds(fetching, lambda key: _repeated_call_in(key.site))
    repeated.pop(None, None)
    found = _largest(repeated) if repeated else None
    if found is not None:
        place, clues.repeated_call = found
        clues.repeated_file, clues.repeated_line, clues.repeated_function = place.file, place.line, place.function
        clues.repeated_share = repeated[found] / total(fetching.values()).seconds
    return clues


def _add_regions(clues: Clues, tallies: Tallies) -> None:
    for key, tally in tallies.items():
        if key.where != "main" or top_of(key.phase) != "gradient":
            continue
        if key.site.region == "graph":
            clues.in_graphs_s += tally.seconds
        elif key.site.region == "uncompiled" and key.site.kind in ("layer", "tensor"):  # slow Python is a hot line
            clues.uncompiled_s += tally.seconds
        elif key.site.region == "checkpointed" and is_within(key.phase, "gradient/backward"):
            clues.recomputed_s += tally.seconds
        elif key.site.region == "checkpointed":
            clues.checkpointed_s += tally.seconds


def _repeated_call_in(site: Site) -> tuple[Place, str] | None:
    """The outermost line inside a fetch that builds the same thing each time, and the name of that."""
    frames = site.frames[site.frames.index(site.fetching) :] if site.fetching in site.frames else ()
    for frame, below in pairwise((*frames, Place("", 0, ""))):
        if frame.file and library_of(frame.file) is None:
            name = repeated_call(frame, below.function)
            if name is not None:
                return frame, name
    return None
