"""Sums up what the GPU did in a trace."""

from collections import defaultdict

import numpy as np

from lightning_prof.analysis.traces import names
from lightning_prof.analysis.traces.callers import Callers
from lightning_prof.analysis.traces.events import Kind, short
from lightning_prof.analysis.traces.gaps import LONG_GAP, gaps_by_phase, starved_part
from lightning_prof.analysis.traces.spans import NONE, Spans, take, totals
from lightning_prof.analysis.traces.syncs import Waits, find_waits
from lightning_prof.analysis.traces.trace import Trace
from lightning_prof.report.captures import Copies, Gpu, Kernel, Sync

_EARLIER = "launched before the trace"
_KERNELS = 15
_SYNCS = 30


def gpu_summary(trace: Trace) -> Gpu | None:
    """None for a trace with no device events."""
    if not trace.has_kernels:
        return None
    events = trace.events
    busy = trace.union(trace.work)
    idle = Spans(busy.end[:-1], busy.start[1:])
    span = max(busy.total + idle.total, 1)
    is_kernel, is_collective = events.kind == Kind.KERNEL, events.named(Kind.KERNEL, names.COLLECTIVE)
    communication = trace.union(is_collective)
    starved, callers = starved_part(trace, idle), Callers(trace)
    waits, unexplained = find_waits(trace, starved)
    devices = defaultdict(list)
    for lane, work in trace.by_lane(trace.work):
        devices[events.lanes[lane][0]].append(work)
    by_phase = sorted(totals(events.length(trace.work), trace.phase).items(), key=lambda item: -item[1][1])
    return Gpu(
        span_s=span / 1e9,
        idle_share=idle.total / span,
        communication_s=communication.total / 1e9,
        exposed_communication_s=communication.outside(trace.union(is_kernel & ~is_collective)) / 1e9,
        exposed_transfer_s=trace.union(events.named(Kind.COPY, names.UPLOAD)).outside(trace.union(is_kernel)) / 1e9,
        graph_launches=int(events.named(Kind.CALL, names.GRAPH_LAUNCH).sum()),
        idle_by_device={
            device: 1 - trace.union(np.concatenate(devices[device])).total / span for device in sorted(devices)
        },
        device_s_by_phase={
            _EARLIER if phase == NONE else trace.phases.paths[phase]: total / 1e9 for (phase,), (_, total) in by_phase
        },
        gaps=gaps_by_phase(trace, callers, idle, starved, unexplained),
        syncs=_syncs(trace, callers, waits, idle[idle.end - idle.start >= LONG_GAP]),
        copies=_copies(trace),
        kernels=_kernels(trace),
    )


def _syncs(trace: Trace, callers: Callers, waits: Waits, long_gaps: Spans) -> list[Sync]:
    """A sync and the blocking copy beside it are one wait of their operator."""
    events, calls = trace.events, waits.calls
    operators, times = trace.as_called(trace.parent[calls]), events.middle(calls)
    keys = (
        events.name[np.where(operators == NONE, calls, operators)],
        trace.phases.at(times),
        callers.mark_at(times),
        callers.function_at(times),
        waits.is_transfer.astype(int),
    )
    amounts = (
        waits.is_sync.astype(int),
        events.length(calls),
        long_gaps.within(events.start[calls], events.end[calls]),
    )
    counts, waited, idle_during, idle_after = (totals(amount, *keys) for amount in (*amounts, waits.idle_after))
    syncs = []
    for key, (blocking_calls, explicit_calls) in counts.items():
        name, phase, mark, function, is_transfer = key
        syncs.append(
            Sync(
                name=short(events.names[name]),
                phase=trace.phases.paths[phase],
                mark=None if mark == NONE else short(events.names[mark]),
                place=callers.places.get(function),
                calls=explicit_calls or blocking_calls,
                host_s=waited[key][1] / 1e9,
                idle_during_s=idle_during[key][1] / 1e9,
                idle_after_s=idle_after[key][1] / 1e9,
                is_transfer=bool(is_transfer),
            )
        )
    syncs.sort(key=lambda sync: -(sync.host_s + sync.idle_after_s))
    return syncs[:_SYNCS] + _summed(syncs[_SYNCS:])


def _summed(syncs: list[Sync]) -> list[Sync]:
    """The list stays short, and its totals stay right."""
    sums: dict[bool, Sync] = {}
    for sync in syncs:
        total = sums.setdefault(sync.is_transfer, Sync("the other operators", is_transfer=sync.is_transfer))
        total.calls += sync.calls
        total.host_s += sync.host_s
        total.idle_during_s += sync.idle_during_s
        total.idle_after_s += sync.idle_after_s
    return list(sums.values())


def _copies(trace: Trace) -> list[Copies]:
    events = trace.events
    copies = np.flatnonzero(events.kind[trace.work] == Kind.COPY)
    work, launches = trace.work[copies], trace.launch[copies]
    sizes = trace.copied_bytes(copies, unknown=0)
    in_launches = take(events.end, launches) - take(events.start, launches)
    on_device, on_host, copied = (totals(each, events.name[work]) for each in (events.length(work), in_launches, sizes))
    found = [
        Copies(short(events.names[key[0]]), calls, copied[key][1] or None, total / 1e9, on_host[key][1] / 1e9)
        for key, (calls, total) in on_device.items()
    ]
    return sorted(found, key=lambda copies: -max(copies.device_s, copies.host_s))


def _kernels(trace: Trace) -> list[Kernel]:
    events = trace.events
    kernels = np.flatnonzero(events.kind == Kind.KERNEL)
    ranked = sorted(totals(events.length(kernels), events.name[kernels]).items(), key=lambda item: -item[1][1])
    return [Kernel(short(events.names[name]), calls, total / 1e9) for (name,), (calls, total) in ranked[:_KERNELS]]
