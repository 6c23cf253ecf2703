"""Shares out a trace's time: among operators, among the modules whose calls it marks, and among stacks."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from lightning_prof._phases import EVALUATION, OWN_WORK, is_within, outside_steps
from lightning_prof.analysis.traces import names
from lightning_prof.analysis.traces.events import Kind, short
from lightning_prof.analysis.traces.spans import NONE, Array, take, totals
from lightning_prof.analysis.traces.trace import Trace
from lightning_prof.report.captures import Cost, Layer

Stacks = Counter[tuple[str, ...]]  # nanoseconds of self time for each stack

_OPERATORS_A_PHASE = 8
_PHASES_WITH_OPERATORS = 12
_PARTS = {
    "forward": ["gradient/forward"],
    "backward": ["gradient/backward"],
    "inference": [f"{top}/forward" for top in EVALUATION],
    "rollout": ["rollout"],
}


def costliest_operators(trace: Trace, flops: dict[int, int]) -> dict[str, list[Cost]]:
    """For the phases with the most operator time, those that cost the host or the device most.

    `flops` are by `External id`.
    """
    events, operators = trace.events, trace.operators
    costs: dict[str, dict[int, Cost]] = defaultdict(dict)

    def cost_of(phase: int, name: int) -> Cost:
        fresh = Cost(short(events.names[name]), device_s=0.0 if trace.has_kernels else None)
        return costs[trace.phases.paths[phase]].setdefault(name, fresh)

    phases = trace.phases.at(events.start[operators])
    operator_names = events.name[operators]
    for key, (calls, nanoseconds) in totals(events.length(operators), phases, operator_names).items():
        cost = cost_of(*key)
        cost.calls = calls
        cost.total_s = nanoseconds / 1e9
    for nesting in trace.operator_nestings.values():
        owners, lengths = nesting.stretches()
        owners_phases = trace.phases.at(events.start[owners])
        for key, (_, nanoseconds) in totals(lengths, owners_phases, events.name[owners]).items():
            cost_of(*key).self_s += nanoseconds / 1e9
    for position in np.flatnonzero(np.isin(events.external[operators], list(flops))):
        cost = cost_of(phases[position], operator_names[position])
        cost.flops = (cost.flops or 0) + flops[events.external[operators[position]]]

    # Work that no operator launched, such as a CUDA graph's, stands under its own name.
    is_alone = trace.operator == NONE
    launchers = events.name[np.where(is_alone, trace.work, trace.operator)]
    launched = totals(events.length(trace.work), trace.phase, launchers, is_alone.astype(int))
    for (phase, name, alone), (count, nanoseconds) in launched.items():
        if phase != NONE:
            cost = cost_of(phase, name)
            cost.device_s = (cost.device_s or 0.0) + nanoseconds / 1e9
            if alone:  # an operator's calls were counted above
                cost.calls += count

    costs.pop(OWN_WORK, None)
    ranked = {}
    for path, by_name in costs.items():
        ranked[path] = sorted(by_name.values(), key=lambda cost: -cost.seconds)
    paths = sorted(ranked, key=lambda path: -sum(cost.seconds for cost in ranked[path]))
    return {path: ranked[path][:_OPERATORS_A_PHASE] for path in paths[:_PHASES_WITH_OPERATORS]}


def own_costs(trace: Trace, flops: dict[int, int]) -> dict[str, Layer]:
    """By the name of its range, what each module costs apart from the modules that it calls.

    Times are its kernels' if there were kernels, else the host's. `flops` are by `External id`.
    """
    events = trace.events
    ranges = np.flatnonzero(events.kind == Kind.LAYER)
    nodes = np.flatnonzero(events.named(Kind.OPERATOR, names.NODE))
    layer = np.full(len(events.kind), NONE)  # for each range and node, the name of the range that it counts towards
    layer[ranges] = events.name[ranges]
    is_backward = np.zeros(len(events.kind), int)
    is_backward[nodes] = 1
    for lane, marks in trace.by_lane(ranges):  # a forward pass inside a node is a checkpoint's, done again for backward
        is_backward[marks] = trace.nest(nodes[events.lane[nodes] == lane]).at(events.middle(marks)) != NONE
    _follow_nodes(trace, ranges, nodes, layer)

    both = np.r_[ranges, nodes]
    if trace.has_kernels:
        # A collective is launched by whichever gradient fills its bucket, and is no cost of that layer.
        counted = (trace.origin != NONE) & ~events.named(Kind.KERNEL, names.COLLECTIVE)[trace.work]
        times = [(_around(trace, both, trace.origin[counted]), events.length(trace.work[counted]))]
    else:
        times = [trace.nest(on_lane).stretches() for _, on_lane in trace.by_lane(both)]
    costs: dict[str, Layer] = defaultdict(lambda: Layer(""))
    for owners, lengths in times:
        for (name, backward), (_, total) in totals(lengths, take(layer, owners), take(is_backward, owners)).items():
            if name == NONE:
                continue
            cost = costs[events.names[name]]
            if backward:
                cost.backward_s += total / 1e9
            else:
                cost.forward_s += total / 1e9

    heavy = trace.operators[np.isin(events.external[trace.operators], list(flops))]
    heavy = heavy[trace.nest(heavy).parents == NONE]  # under autocast, an operator is recorded again inside itself
    for operator, owner in zip(heavy, _around(trace, both, heavy), strict=True):
        if owner != NONE and not is_backward[owner]:
            costs[events.name_of(owner)].flops += flops[events.external[operator]]
    return costs


def _around(trace: Trace, outer: Array, inner: Array) -> Array:
    """For each of `inner`, the innermost of `outer` around it on its own thread."""
    found = np.full(len(inner), NONE)
    for lane, candidates in trace.by_lane(outer):
        here = trace.events.lane[inner] == lane
        found[here] = trace.nest(candidates).at(trace.events.middle(inner[here]))
    return found


def _follow_nodes(trace: Trace, ranges: Array, nodes: Array, layer: Array) -> None:
    """Give each autograd node the layer of the operator that made it: the last one with the same sequence number."""
    events = trace.events
    is_node = events.named(Kind.OPERATOR, names.NODE)
    numbered = trace.operators[events.link[trace.operators] != NONE]
    makers = numbered[~is_node[numbered] & (take(is_node, trace.parent[numbered]) != 1)]
    layer[makers] = take(layer, _around(trace, ranges, makers))
    ordered = np.r_[makers, nodes]
    made_in: dict[tuple[int, int], int] = {}  # each thread counts for itself
    previous = NONE
    for event in ordered[np.argsort(events.start[ordered], kind="stable")].tolist():
        lane, number = int(events.lane[event]), int(events.link[event])
        if not is_node[event]:
            made_in[lane, number] = layer[event]
            continue
        # A node with no number stores the gradient that the node before it gave.
        if number != NONE:
            # A node inside another belongs to a checkpoint, whose forward pass ran again on this thread.
            forward_lane = trace.threads.main if trace.parent[event] == NONE else lane
            previous = made_in.get((forward_lane, number), NONE)
        layer[event] = previous


def flame_graphs(trace: Trace, stage: str) -> dict[str, Stacks]:
    """Stacks of phase, Python calls and operators: in kernel time if there were kernels, else in host time."""
    by_phase = _stacks_by_phase(trace)
    outside = outside_steps(stage) | {OWN_WORK}
    parts = {"step": [path for path in by_phase if not _is_within_any(path, outside)]}
    for part, roots in _PARTS.items():
        parts[part] = [path for path in by_phase if _is_within_any(path, roots)]
    graphs = {}
    for part, paths in parts.items():
        if paths:
            graphs[part] = sum((by_phase[path] for path in paths), Stacks())
    return graphs


def _is_within_any(path: str, roots: Iterable[str]) -> bool:
    return any(is_within(path, root) for root in roots)


def _stacks_by_phase(trace: Trace) -> dict[str, Stacks]:
    events, phases = trace.events, trace.phases
    parent = np.full(len(events.kind), NONE)
    nestings = {}
    for lane, frames in trace.by_lane(np.flatnonzero(np.isin(events.kind, (Kind.OPERATOR, Kind.FRAME)))):
        nestings[lane] = trace.nest(frames)
        parent[frames] = nestings[lane].parents

    leaves: Array
    if trace.has_kernels:
        ranges = np.where(trace.is_earlier, NONE, phases.nesting.at(trace.launched_at))
        lengths = events.length(trace.work)
        innermost = trace.operator
        leaves = events.name[trace.work]
    else:
        main = nestings.get(trace.threads.main) or trace.nest(trace.work)
        edges = np.union1d(main.edges[1:], phases.nesting.edges[1:])
        ranges = phases.nesting.at(edges[:-1])
        lengths = np.diff(edges)
        innermost = main.at(edges[:-1])
        leaves = np.full(len(lengths), NONE)

    stacks: dict[str, Stacks] = defaultdict(Counter)
    parents = parent.tolist()
    starts = events.start.tolist()
    name_of = events.name.tolist()
    short_names = [short(name) for name in events.names]
    for (phase, event, leaf), (_, nanoseconds) in totals(lengths, ranges, innermost, leaves).items():
        if phase == NONE:
            continue
        stack = [] if leaf == NONE else [short_names[leaf]]
        # The frames that began before the phase are the same loop every time.
        began = int(phases.start[phase])
        while event != NONE and starts[event] >= began:
            stack.append(short_names[name_of[event]])
            event = parents[event]
        path = phases.paths[phases.path[phase]]
        stacks[path][(*path.split("/"), *reversed(stack))] += nanoseconds
    return stacks
