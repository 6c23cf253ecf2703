"""Which phase the host was in at each time. Our traces name their phases, and those of others are derived."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lightning_prof._phases import leaf_of
from lightning_prof.analysis.traces import names
from lightning_prof.analysis.traces.events import Events, Kind
from lightning_prof.analysis.traces.spans import Array, Nesting, Spans, take

NO_PHASE = "other"
_FORWARD, _BACKWARD = "gradient/forward", "gradient/backward"
_BEFORE_FORWARD = ("gradient/data", "gradient/transfer", "gradient/optimizer", _BACKWARD)


class _Range(NamedTuple):
    start: int
    end: int
    name: str


class Phases:
    """The phase at each time.

    Phases go by time alone, since on a GPU backward runs on another thread than the one that marks it.
    """

    def __init__(self, ranges: list[_Range]) -> None:
        positions = {NO_PHASE: 0}
        for phase in ranges:
            positions.setdefault(phase.name, len(positions))
        self.paths = list(positions)
        self.path = np.array([positions[phase.name] for phase in ranges], np.int64)
        self.start = np.array([phase.start for phase in ranges], np.int64)
        end = np.array([phase.end for phase in ranges], np.int64)
        self.nesting = Nesting(np.arange(len(ranges)), self.start, end)

    def at(self, times: Array) -> Array:
        """The phase at each time, as a position in `paths`."""
        return np.maximum(take(self.path, self.nesting.at(times)), 0)


@dataclass
class Threads:
    """The lanes that train."""

    main: int
    autograd: list[int]

    @property
    def lanes(self) -> list[int]:
        return [self.main, *self.autograd]


def training_threads(events: Events) -> Threads:
    def count(which: Array) -> Array:
        return np.bincount(events.lane[which], minlength=len(events.lanes) or 1)

    marks = count(events.named(Kind.RANGE, names.STEP) | events.named(Kind.RANGE, names.ONLY_OURS))
    nodes = count(events.named(Kind.OPERATOR, names.BACKWARD))
    operators = count(events.kind == Kind.OPERATOR)
    calls = count(events.kind == Kind.CALL)
    launches_forward_only = (nodes == 0) & (operators > 0) & (calls > 0)
    main = int(np.lexsort((calls, operators, launches_forward_only, marks))[-1])  # the last key counts most
    return Threads(main, [lane for lane in np.flatnonzero(nodes).tolist() if lane != main])


def find_phases(events: Events, threads: Threads, paths: Collection[str] | None) -> Phases:
    """Read the phases from the trace's ranges, or else derive them. `paths` are the run's phases, if known."""
    ranges = []
    for event in np.flatnonzero((events.kind == Kind.RANGE) & np.isin(events.lane, threads.lanes)).tolist():
        ranges.append(_Range(int(events.start[event]), int(events.end[event]), events.name_of(event)))
    range_names = {mark.name for mark in ranges}
    if paths is None and any(names.ONLY_OURS.search(name) for name in range_names):
        paths = {name for name in range_names if names.OUR_PHASE.search(name)}
    if paths is not None:
        return Phases([mark for mark in ranges if mark.name in paths])

    meanings = _foreign_phases(range_names)
    known = [_Range(mark.start, mark.end, meanings[mark.name]) for mark in ranges if mark.name in meanings]
    steps = [mark.start for mark in ranges if names.STEP.search(mark.name)]
    known += _backward_passes(events, threads, steps + [phase.start for phase in known])
    if _FORWARD not in meanings.values():
        known += _forward_passes(known, steps, events)
    return Phases(known)


def _foreign_phases(range_names: set[str]) -> dict[str, str]:
    """The phase of each name that stands for one, in a trace that is not ours."""
    meanings = {}
    for name in range_names:
        path = names.foreign_phase(name)
        if path:
            meanings[name] = path
    if any(name.endswith("_next") and leaf_of(path) == "data" for name, path in meanings.items()):
        # Lightning says whose fetch it is, which the loader's own range inside does not.
        return {name: path for name, path in meanings.items() if not name.startswith("enumerate(")}
    return meanings


def _backward_passes(events: Events, threads: Threads, marks: list[int]) -> list[_Range]:
    """Join autograd's nodes into backward passes. A pass goes on until the main thread does something else."""
    is_operator = events.kind == Kind.OPERATOR
    in_backward = events.named(Kind.OPERATOR, names.BACKWARD) | (is_operator & np.isin(events.lane, threads.autograd))
    nodes = Spans.union(events.start[in_backward], events.end[in_backward])
    others = np.sort(np.r_[events.start[is_operator & (events.lane == threads.main)], np.array(marks, np.int64)])
    goes_on = np.searchsorted(others, nodes.end[:-1]) == np.searchsorted(others, nodes.start[1:])
    passes = Spans.union(np.r_[nodes.start, nodes.end[:-1][goes_on]], np.r_[nodes.end, nodes.start[1:][goes_on]])
    return _ranges(passes.start, passes.end, _BACKWARD)


def _forward_passes(known: list[_Range], steps: list[int], events: Events) -> list[_Range]:
    """Take as forward what leads up to a backward pass, from the step's start, the fetch or the last update."""
    if not known:
        return []
    bounds = [int(events.start.min()), *steps]
    backward_starts, backward_ends = [], []
    for phase in known:
        if phase.name in _BEFORE_FORWARD:
            bounds.append(phase.end)
        if phase.name == "gradient/optimizer":  # a closure runs inside the update
            bounds.append(phase.start)
        if phase.name == _BACKWARD:
            backward_starts.append(phase.start)
            backward_ends.append(phase.end)
    ends = Spans.union(np.array(backward_starts, np.int64), np.array(backward_ends, np.int64)).start
    ordered = np.sort(np.array(bounds, np.int64))
    starts = ordered[np.searchsorted(ordered, ends, "right") - 1]
    return _ranges(starts, ends, _FORWARD)


def _ranges(starts: Array, ends: Array, path: str) -> list[_Range]:
    return [_Range(start, end, path) for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
