"""When the device was idle, why, and what the host was doing meanwhile."""

from collections import Counter, defaultdict

import numpy as np

from lightning_prof._units import line_name
from lightning_prof.analysis.traces import names
from lightning_prof.analysis.traces.callers import Callers
from lightning_prof.analysis.traces.events import short
from lightning_prof.analysis.traces.spans import NONE, Array, Spans, find, take, totals
from lightning_prof.analysis.traces.trace import Trace
from lightning_prof.report.captures import Gap

_LAUNCH_LATENCY = 10_000  # nanoseconds from a launch to the start of its work on an idle device
LONG_GAP = 1_000_000  # launching one operator after another leaves shorter gaps than this
_SLOW_CALL = 200_000  # a launch takes about 10 µs
_ACTIVITIES = 5


def starved_part(trace: Trace, idle: Spans) -> Spans:
    """The part of each gap before the launch of the work that ends it. In the rest, that work was already queued."""
    events = trace.events
    following = find(idle.end, events.start[trace.work], np.arange(len(trace.work)))
    launch = trace.launch[following]
    ready = np.where(launch == NONE, idle.end, take(events.end, launch) + _LAUNCH_LATENCY)
    return Spans(idle.start, np.where(trace.is_earlier[following], idle.start, np.clip(ready, idle.start, idle.end)))


def gaps_by_phase(trace: Trace, callers: Callers, idle: Spans, starved: Spans, unexplained: Spans) -> list[Gap]:
    """The three sets of spans have an entry for each gap, and each lies within the one before."""
    if not len(idle.start):
        return []
    nestings = [trace.operator_nestings[lane] for lane in trace.threads.lanes if lane in trace.operator_nestings]
    calls = trace.calls[np.isin(trace.events.lane[trace.calls], trace.threads.lanes)]
    slow_calls = trace.nest(calls[trace.events.length(calls) >= _SLOW_CALL])
    cuts = (one.edges[1:] for one in (*nestings, slow_calls, trace.phases.nesting))
    edges = np.unique(np.concatenate([idle.start[:1], idle.end[-1:], callers.edges, *cuts]))
    pieces = Spans(edges[:-1], edges[1:])
    pieces = pieces[idle.within(pieces.start, pieces.end) > 0]
    phases, functions = trace.phases.at(pieces.start), callers.function_at(pieces.start)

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
    short_waits, long_waits = (seconds(unexplained[which], phases, is_in_call) for which in (~is_long, is_long))
    in_functions: dict[int, dict[int, float]] = defaultdict(dict)
    for (phase, name), time in seconds(unexplained, phases, functions).items():
        if name != NONE and time:
            in_functions[phase][name] = time
    gaps = []
    for phase, times in activities.items():
        own = in_functions[phase]
        gaps.append(
            Gap(
                phase=trace.phases.paths[phase],
                idle_s=sum(times.values()),
                queued_s=queued[phase,],
                launching_s=short_waits.get((phase, 0), 0.0),
                host_work_s=long_waits.get((phase, 0), 0.0),
                runtime_s=short_waits.get((phase, 1), 0.0) + long_waits.get((phase, 1), 0.0),
                activities=dict(Counter(times).most_common(_ACTIVITIES)),
                place=callers.places[max(own, key=own.__getitem__)] if own else None,
            )
        )
    return sorted(gaps, key=lambda gap: -gap.idle_s)


def _activity(trace: Trace, callers: Callers, name: int, call: int = NONE) -> str:
    if call != NONE:
        return short(trace.events.names[call]) + ("" if name == NONE else f" in {_activity(trace, callers, name)}")
    if place := callers.places.get(name):
        return f"{place.function} ({line_name(place.file, place.line)})"
    return names.NO_OPERATOR if name == NONE else short(trace.events.names[name].removeprefix(names.ENGINE))
