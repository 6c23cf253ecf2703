"""Makes the account of a trace, whose rows are the GPU's idle time and, if it has shapes, its operators' kernels."""

from lightning_prof._phases import leaf_of
from lightning_prof.analysis.account.costs import Account, Cost, Costs
from lightning_prof.analysis.traces import names
from lightning_prof.report.captures import Gap, Gpu, Sync
from lightning_prof.report.clues import Clues
from lightning_prof.report.lines import Line, Place
from lightning_prof.report.operators import Operators
from lightning_prof.report.schema import Report


def account_of_trace(gpu: Gpu, operators: Operators | None = None, gpu_name: str | None = None) -> Account:
    costs = Costs()
    for gap in gpu.gaps:
        costs += _rows_of_gap(gap, gpu.graph_launches)
    for sync in gpu.syncs:
        costs.append(_row_of_sync(sync))
    costs.append(_row_of_copies(gpu))
    costs.append(Cost("other", gpu.exposed_communication_s, cause="collective"))
    report = Report(operators=operators)
    report.system.device, report.system.gpu_name = "cuda", gpu_name
    if operators is not None:
        backward_s = sum(line.backward_s for line in operators.lines)
        costs.append(Cost("gradient/forward", operators.total_s - backward_s, cause="device"))
        costs.append(Cost("gradient/backward", backward_s, cause="device"))
        report.internal = Clues(fp32_mode="fp32").as_section()["internal"]  # products in TF32 have a type of their own
    report.settings.pin_memory = not _is_mostly_pageable(gpu)
    return Account(report, costs, gpu.span_s, "the trace", is_trace=True, has_idle_time=True)


def _line_at(place: Place | None, phase: str) -> Line | None:
    return None if place is None else Line(place, phase)


def _rows_of_gap(gap: Gap, graph_launches: int) -> list[Cost]:
    line = _line_at(gap.place, gap.phase)
    slow_call = next(filter(names.RUNTIME_CALL.match, gap.activities), None)
    activity = next((name for name in gap.activities if name != slow_call), names.NO_OPERATOR)
    costs = [
        Cost(gap.phase, gap.runtime_s, line, "runtime", call=slow_call),
        Cost(gap.phase, gap.queued_s, None, "queued", call=names.GRAPH_REPLAY if graph_launches else None),
    ]
    if leaf_of(gap.phase) == "data":  # the operators that make a batch launch nothing
        return [*costs, Cost(gap.phase, gap.launching_s + gap.host_work_s, line, call=activity)]
    return [
        *costs,
        Cost(gap.phase, gap.launching_s, cause="launch"),
        Cost(gap.phase, gap.host_work_s, line, call=activity),
    ]


def _row_of_sync(sync: Sync) -> Cost:
    call = sync.name if sync.mark is None else f"{sync.name}, inside {sync.mark}"
    line = _line_at(sync.place, sync.phase)
    return Cost(sync.phase, sync.idle_after_s, line, "blocking_copy" if sync.is_transfer else "sync", call=call)


def _row_of_copies(gpu: Gpu) -> Cost:
    """The copies' own time goes to the call that waits longest for them."""
    blocking = [sync for sync in gpu.syncs if sync.is_transfer]
    if not blocking:
        return Cost("other", gpu.exposed_transfer_s, cause="copy")
    cost = _row_of_sync(max(blocking, key=lambda sync: sync.host_s))
    cost.seconds = gpu.exposed_transfer_s
    return cost


def _is_mostly_pageable(gpu: Gpu) -> bool:
    uploads = [copies for copies in gpu.copies if names.UPLOAD.search(copies.name)]
    pageable_s = sum(copies.device_s for copies in uploads if names.PAGEABLE.search(copies.name))
    return pageable_s > sum(copies.device_s for copies in uploads) / 2
