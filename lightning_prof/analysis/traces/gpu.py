"""Sums up what the GPU did in a trace."""

from collections import defaultdict

import numpy as np

from lightning_prof.analysis.traces import names
from lightning_prof.analysis.traces.events import Kind, short
from lightning_prof.analysis.traces.idle import LONG_GAP, Callers, Waits, find_waits, gaps_by_phase, starved_part
from lightning_prof.analysis.traces.spans import NONE, Spans, take, totals
from lightning_prof.analysis.traces.trace import Trace
from lightning_prof.report.captures import Copies, Gpu, Kernel, Sync

_EARLIER = "launched before the trace"
_KERNELS = 15
_SYNCS = 30


def gpu_summary(trace: Trace) -> Gpu | None:
    """Sum up what the GPU did. None for a trace with no device events."""
    if not trace.has_kernels:
        return None
    events = trace.events
    busy = trace.union(trace.work)
    idle = Spans(busy.end[:-1], busy.start[1:])
    span = max(busy.total + idle.total, 1)
    is_kernel = events.kind == Kind.KERNEL
    is_collective = events.named(Kind.KERNEL, names.COLLECTIVE)
    communication = trace.union(is_collective)
    uploads = trace.union(events.named(Kind.COPY, names.UPLOAD))
    callers = Callers(trace)
    starved = starved_part(trace, idle)
    waits, unexplained = find_waits(trace, starved)
    return Gpu(
        span_s=span / 1e9,
        idle_share=idle.total / span,
        communication_s=communication.total / 1e9,
        exposed_communication_s=communication.outside(trace.union(is_kernel & ~is_collective)) / 1e9,
        exposed_transfer_s=uploads.outside(trace.union(is_kernel)) / 1e9,
        graph_launches=int(events.named(Kind.CALL, names.GRAPH_LAUNCH).sum()),
        idle_by_device=_idle_by_device(trace, span),
        device_s_by_phase=_device_s_by_phase(trace),
        gaps=gaps_by_phase(trace, callers, idle, starved, unexplained),
        syncs=_syncs(trace, callers, waits, idle[idle.end - idle.start >= LONG_GAP]),
        copies=_copies(trace),
        kernels=_kernels(trace),
    )


def _idle_by_device(trace: Trace, span: int) -> dict[str, float]:
    streams = defaultdict(list)
    for lane, work in trace.by_lane(trace.work):
        device, _ = trace.events.lanes[lane]
        streams[device].append(work)
    shares = {}
    for device in sorted(streams):
        busy = trace.union(np.concatenate(streams[device]))
        shares[device] = 1 - busy.total / span
    return shares


def _device_s_by_phase(trace: Trace) -> dict[str, float]:
    seconds = {}
    for (phase,), (_, total) in _largest_first(totals(trace.events.length(trace.work), trace.phase)):
        path = _EARLIER if phase == NONE else trace.phases.paths[phase]
        seconds[path] = total / 1e9
    return seconds


def _largest_first(sums: dict[tuple[int, ...], tuple[int, int]]) -> list[tuple[tuple[int, ...], tuple[int, int]]]:
    """The items of a result of `totals`, by their sum."""
    return sorted(sums.items(), key=lambda item: -item[1][1])


def _syncs(trace: Trace, callers: Callers, waits: Waits, long_gaps: Spans) -> list[Sync]:
    """Sum the waits by operator and place. A sync and the blocking copy beside it are one wait of their operator."""
    events = trace.events
    calls = waits.calls
    operators = trace.as_called(trace.parent[calls])
    times = events.middle(calls)
    keys = (
        events.name[np.where(operators == NONE, calls, operators)],
        trace.phases.at(times),
        callers.mark_at(times),
        callers.function_at(times),
        waits.is_transfer.astype(int),
    )
    counts = totals(waits.is_sync.astype(int), *keys)
    waited = totals(events.length(calls), *keys)
    idle_during = totals(long_gaps.within(events.start[calls], events.end[calls]), *keys)
    idle_after = totals(waits.idle_after, *keys)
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
    """Add these up to one entry for transfers and one for the rest, so that a short list keeps the right totals."""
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
    work = trace.work[copies]
    launches = trace.launch[copies]
    in_launches = take(events.end, launches) - take(events.start, launches)
    on_device = totals(events.length(work), events.name[work])
    on_host = totals(in_launches, events.name[work])
    copied = totals(trace.copied_bytes(copies, unknown=0), events.name[work])
    found = []
    for key, (calls, device_ns) in on_device.items():
        _, host_ns = on_host[key]
        _, size = copied[key]
        found.append(Copies(short(events.names[key[0]]), calls, size or None, device_ns / 1e9, host_ns / 1e9))
    return sorted(found, key=lambda copies: -max(copies.device_s, copies.host_s))


def _kernels(trace: Trace) -> list[Kernel]:
    events = trace.events
    kernels = np.flatnonzero(events.kind == Kind.KERNEL)
    ranked = _largest_first(totals(events.length(kernels), events.name[kernels]))
    return [Kernel(short(events.names[name]), calls, total / 1e9) for (name,), (calls, total) in ranked[:_KERNELS]]
