"""The report's tables as plain values, for the HTML page and W&B."""

from typing import Any, NamedTuple

from lightning_prof.analysis.findings.ranks import waiting_seconds
from lightning_prof.render.memory_facts import memory_parts
from lightning_prof.render.phase_rows import phase_rows
from lightning_prof.report.schema import Report
from lightning_prof.report.sections import Capture
from lightning_prof.report.shares import steady_total, timeline_seconds


class Table(NamedTuple):
    columns: tuple[str, ...]
    rows: list[tuple[Any, ...]]


def phase_table(report: Report) -> Table:
    total = timeline_seconds(report.phases) or 1.0
    rows = [
        (
            path,
            phase.seconds,
            phase.iteration_s,
            phase.calls,
            phase.seconds / phase.calls if phase.calls else None,
            phase.seconds / total,
        )
        for path, _, phase in phase_rows(report.phases)
    ]
    return Table(("phase", "total_s", "iteration_s", "calls", "call_s", "share"), rows)


def finding_table(report: Report) -> Table:
    columns = ("kind", "phase", "rank", "seconds_lost", "evidence", "advice")
    return Table(columns, [tuple(getattr(finding, name) for name in columns) for finding in report.findings])


def rank_table(report: Report) -> Table:
    """The rank with the most work first."""
    waiting = waiting_seconds(report)
    rows = [
        (
            rank.rank,
            steady_total(rank.phases) - waiting[rank.rank],
            waiting[rank.rank],
            rank.steps.count,
            rank.steps.mean_s,
            rank.memory.peak_bytes if rank.memory else None,
            rank.status,
        )
        for rank in report.ranks
    ]
    columns = ("rank", "work_s", "waiting_s", "steps", "step_s", "peak_bytes", "status")
    return Table(columns, sorted(rows, key=lambda row: -row[1]))


def memory_table(report: Report) -> Table:
    return Table(("part", "bytes"), list(memory_parts(report.memory).items()) if report.memory else [])


def latest_trace(report: Report) -> Capture | None:
    return next((capture for capture in reversed(report.captures) if capture.operators), None)


def latest_call_graph(report: Report) -> Capture | None:
    return next((capture for capture in reversed(report.captures) if capture.functions), None)


def own_time_column(trace: Capture) -> str:
    """What `Cost.seconds` is in this trace."""
    on_device = any(cost.device_s is not None for costs in trace.operators.values() for cost in costs)
    return "device" if on_device else "self"
