"""When the device was idle, why, and what the host was doing meanwhile."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from lightning_prof._units import line_name
from lightning_prof.analysis.operators.names import ENGINE
from lightning_prof.analysis.traces import names
from lightning_prof.analysis.traces.events import Kind, short
from lightning_prof.analysis.traces.spans import NONE, Array, Spans, find, take, totals
from lightning_prof.analysis.traces.trace import Trace
from lightning_prof.report.captures import Gap
from lightning_prof.report.lines import Place

_LAUNCH_LATENCY = 10_000  # nanoseconds from a launch to the start of its work on an idle device
LONG_GAP = 1_000_000  # launching one operator after another leaves shorter gaps than this
_SLOW_CALL = 200_000  # a launch takes about 10 µs
_ACTIVITIES = 5
_SMALLEST_TRANSFER = 2**16  # bytes; a smaller copy costs only the wait that comes with it


class Callers:
    """Where the user's own code was at each time: in which function, and in which `record_function`.

    Both answers are positions in the trace's names. Functions are known only with `with_stack=True`.
    """

    def __init__(self, trace: Trace) -> None:
        events = self._events = trace.events
        trains = np.isin(events.lane, trace.threads.lanes)
        self.places: dict[int, Place] = {}
        for index, name in enumerate(events.names):
            place = names.users_place(name)
            if place is not None:
                self.places[index] = place
        frames = np.flatnonzero(trains & (events.kind == Kind.FRAME) & np.isin(events.name, list(self.places)))
        ranges = np.flatnonzero(trains & (events.kind == Kind.RANGE))
        paths = set(trace.phases.paths)
        marks = []
        for index in np.unique(events.name[ranges]).tolist():
            name = events.names[index]
            if not (name in paths or names.STEP.search(name) or names.foreign_phase(name)):
                marks.append(index)
        self._frames = trace.nest(frames)
        self._marks = trace.nest(ranges[np.isin(events.name[ranges], marks)])
        self.edges = np.r_[self._frames.edges[1:], self._marks.edges[1:]]

    def function_at(self, times: Array) -> Array:
        return take(self._events.name, self._frames.at(times))

    def mark_at(self, times: Array) -> Array:
        return take(self._events.name, self._marks.at(times))


def starved_part(trace: Trace, idle: Spans) -> Spans:
    """The part of each gap before the launch of the work that ends it. In the rest, that work was already queued."""
    events = trace.events
    following = find(idle.end, events.start[trace.work], np.arange(len(trace.work)))
    launch = trace.launch[following]
    ready = np.where(launch == NONE, idle.end, take(events.end, launch) + _LAUNCH_LATENCY)
    ready = np.clip(ready, idle.start, idle.end)
    return Spans(idle.start, np.where(trace.is_earlier[following], idle.start, ready))


@dataclass
class Waits:
    """The runtime calls that block, in order of time."""

    calls: Array
    is_sync: Array  # if not, it is a copy that blocks because its memory is pageable
    is_transfer: Array  # it belongs to a large copy to the device
    idle_after: Array


def find_waits(trace: Trace, starved: Spans) -> tuple[Waits, Spans]:
    """Find where the host waited for the device, and how much idle time each wait caused.

    `starved` is when the device waited for a launch. The part of it that no wait explains is returned too.
    """
    events = trace.events
    is_sync = events.named(Kind.CALL, names.SYNC)
    is_pageable = events.named(Kind.COPY, names.PAGEABLE)[trace.work]
    calls = np.union1d(np.flatnonzero(is_sync), trace.launch[is_pageable & (trace.launch != NONE)])
    # A thread that launches nothing, such as NCCL's watchdog, holds nothing up.
    launches = trace.launch[trace.launch != NONE]
    calls = calls[np.isin(events.lane[calls], np.r_[trace.threads.lanes, events.lane[launches]])]
    calls = calls[np.argsort(events.start[calls], kind="stable")]
    if len(calls) and _ends_the_trace(trace, calls[-1]):
        calls = calls[:-1]

    uploads = np.flatnonzero(events.named(Kind.COPY, names.UPLOAD)[trace.work])
    large = uploads[trace.copied_bytes(uploads, unknown=_SMALLEST_TRANSFER) >= _SMALLEST_TRANSFER]
    operators = trace.operator[large]
    is_transfer = np.isin(calls, trace.launch[large]) | np.isin(trace.parent[calls], operators[operators != NONE])
    idle_after, unexplained = _charge(events.start[calls], events.length(calls), starved)
    return Waits(calls, is_sync[calls], is_transfer, idle_after), unexplained


def _ends_the_trace(trace: Trace, call: int) -> bool:
    """Whether this is the profiler's own wait for the device, as it stops."""
    is_last = take(trace.events.start, trace.launch).max() < trace.events.start[call]
    return bool(is_last and trace.parent[call] == NONE and "DeviceSynchronize" in trace.events.name_of(call))


def _charge(starts: Array, lengths: Array, starved: Spans) -> tuple[Array, Spans]:
    """Charge idle time to the waits before it, and return each wait's cost and what is left of `starved`.

    Without a wait, the host would be ahead by the wait's length, so up to that much later idle time is its cost.
    A wait for a device that has nothing to do is short, and one that leaves the device busy has no idle time after it.
    Neither is charged much.
    """
    charged = [0] * len(starts)
    left = starved.start.copy()
    waits_before = np.searchsorted(starts, starved.end)
    seen = owner = lead = 0
    for gap, (waits, length) in enumerate(zip(waits_before.data, (starved.end - starved.start).data, strict=True)):
        for wait in range(seen, waits):
            if lengths[wait] >= lead:
                owner, lead = wait, int(lengths[wait])
        seen = waits
        cost = min(lead, length)
        if cost:
            charged[owner] += cost
            left[gap] += cost
            lead -= cost
    return np.array(charged, np.int64), Spans(left, starved.end)


def gaps_by_phase(trace: Trace, callers: Callers, idle: Spans, starved: Spans, unexplained: Spans) -> list[Gap]:
    """Sum the device's idle time by the phase that the host was in, and by what it was doing.

    The three sets of spans have an entry for each gap, and each lies within the one before.
    """
    if not len(idle.start):
        return []
    nestings = [trace.operator_nestings[lane] for lane in trace.threads.lanes if lane in trace.operator_nestings]
    calls = trace.calls[np.isin(trace.events.lane[trace.calls], trace.threads.lanes)]
    slow_calls = trace.nest(calls[trace.events.length(calls) >= _SLOW_CALL])
    # Cut the gaps into pieces, in each of which the host did one thing.
    cuts = [nesting.edges[1:] for nesting in (*nestings, slow_calls, trace.phases.nesting)]
    edges = np.unique(np.concatenate([idle.start[:1], idle.end[-1:], callers.edges, *cuts]))
    pieces = Spans(edges[:-1], edges[1:])
    pieces = pieces[idle.within(pieces.start, pieces.end) > 0]
    phases = trace.phases.at(pieces.start)
    functions = callers.function_at(pieces.start)

    def seconds(spans: Spans, *keys: Array) -> dict[tuple[int, ...], float]:
        return {key: total / 1e9 for key, (_, total) in totals(spans.within(pieces.start, pieces.end), *keys).items()}

    operators = np.full(len(phases), NONE)
    for nesting in nestings:  # the autograd threads come last, since the main one only waits for them
        active = slice(*np.searchsorted(pieces.start, [nesting.edges[1], nesting.edges.max()]))
        running = nesting.at(pieces.start[active])
        operators[active] = np.where(running != NONE, running, operators[active])
    doing = take(trace.events.name, trace.as_called(operators))
    for fallback in (functions, callers.mark_at(pieces.start)):
        doing = np.where(doing == NONE, fallback, doing)
    activities: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    in_call = take(trace.events.name, slow_calls.at(pieces.start))
    for (phase, name, call), time in seconds(idle, phases, doing, in_call).items():
        activities[phase][_activity(trace, callers, name, call)] += time

    is_long = starved.end - starved.start >= LONG_GAP
    queued = seconds(Spans(starved.end, idle.end), phases)
    is_in_call = (in_call != NONE).astype(int)
    short_waits = seconds(unexplained[~is_long], phases, is_in_call)
    long_waits = seconds(unexplained[is_long], phases, is_in_call)
    in_functions: dict[int, dict[int, float]] = defaultdict(dict)
    for (phase, name), time in seconds(unexplained, phases, functions).items():
        if name != NONE and time:
            in_functions[phase][name] = time
    gaps = []
    for phase, times in activities.items():
        by_function = in_functions[phase]
        place = None
        if by_function:
            place = callers.places[max(by_function, key=lambda name: by_function[name])]
        gaps.append(
            Gap(
                phase=trace.phases.paths[phase],
                idle_s=sum(times.values()),
                queued_s=queued[phase,],
                launching_s=short_waits.get((phase, 0), 0.0),
                host_work_s=long_waits.get((phase, 0), 0.0),
                runtime_s=short_waits.get((phase, 1), 0.0) + long_waits.get((phase, 1), 0.0),
                activities=dict(Counter(times).most_common(_ACTIVITIES)),
                place=place,
            )
        )
    return sorted(gaps, key=lambda gap: -gap.idle_s)


def _activity(trace: Trace, callers: Callers, name: int, call: int = NONE) -> str:
    """Say what the host was doing. `name` is that of an operator, a function or a mark, and `call` a slow call's."""
    if call != NONE:
        call_name = short(trace.events.names[call])
        if name == NONE:
            return call_name
        return f"{call_name} in {_activity(trace, callers, name)}"
    if name == NONE:
        return names.NO_OPERATOR
    place = callers.places.get(name)
    if place is not None:
        return f"{place.function} ({line_name(place.file, place.line)})"
    return short(trace.events.names[name].removeprefix(ENGINE))
