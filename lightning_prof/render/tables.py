"""The report's tables. To add one, define it here and list it, at the end, for each view that shows it."""

from collections.abc import Callable
from typing import Any

from lightning_prof._phases import leaf_of
from lightning_prof._units import amount, counted, duration, line_name, size, step_name
from lightning_prof.analysis.account.lines import LineCost, costs_over_all_phases, line_costs
from lightning_prof.analysis.account.ranks import waiting_seconds
from lightning_prof.analysis.ranks.digest import SLOWEST_LISTED
from lightning_prof.analysis.rollouts import RolloutFigures
from lightning_prof.render import capture_tables
from lightning_prof.render.phase_rows import PhaseRow, main_phases, phase_rows
from lightning_prof.render.snapshot_tables import held_line_table
from lightning_prof.render.table import Column, Row, Table, Tone
from lightning_prof.render.wording.findings import finding_text
from lightning_prof.render.wording.memory import memory_facts, memory_parts
from lightning_prof.render.wording.names import (
    figure,
    has_iterations,
    iteration_name,
    line_label,
    own_counts,
    phase_names,
    place_name,
)
from lightning_prof.render.wording.run import troubles
from lightning_prof.render.wording.steps import rank_count, step_facts
from lightning_prof.report.compilation import Compile
from lightning_prof.report.findings import Finding
from lightning_prof.report.lines import Place
from lightning_prof.report.memory import Holder, Memory
from lightning_prof.report.ranks import Rank
from lightning_prof.report.rollouts import Count
from lightning_prof.report.schema import Report
from lightning_prof.report.shares import steady_total, timeline_seconds
from lightning_prof.report.snapshots import HeldLine
from lightning_prof.report.times import SlowStep

_PHASE_TONES: dict[str, Tone] = {"rollout": "rollout", "gradient": "gradient"}
_DEEPEST_INDENT = 8
_NOTABLE_BACKWARD = 0.1  # of a line's time
_FASTEST_RANKS_SHOWN = 2
_LEAST_SHARE_OF_A_LINE = 0.005  # of steady time. A line with less has had only a sample or two
_ABOUT_RANKS = ("straggler", "imbalance", "collective_bound")
_PART_NAMES = {
    "policy": "policy",
    "env": "step",
    "reset": "reset",
    "oracle": "oracle",
    "wait": "wait",
    "generate": "generate",
    "reward": "reward",
    "log_probs": "log-probs",
    "weight_sync": "weight sync",
}


def phase_table(report: Report, limit: int | None = None) -> Table[PhaseRow]:
    """The same columns for every run, as a tracker needs them."""
    return _phase_table(report, phase_rows(report.phases, limit))


def readable_phase_table(report: Report) -> Table[PhaseRow]:
    """Every phase, for a person."""
    return _without_repeats(phase_table(report), report)


def main_phase_table(report: Report, limit: int) -> Table[PhaseRow]:
    """At most `limit` phases, none of them brief."""
    return _without_repeats(_phase_table(report, phase_rows(main_phases(report.phases, limit))), report)


def _without_repeats(table: Table[PhaseRow], report: Report) -> Table[PhaseRow]:
    """The time of a run's only iteration is its total."""
    return table if has_iterations(report) else table.without("iteration_s")


def _phase_table(report: Report, shown: list[PhaseRow]) -> Table[PhaseRow]:
    total = timeline_seconds(report.phases) or 1.0
    heading = "phase (device time)" if report.timeline == "device" else "phase"
    columns: list[Column[PhaseRow]] = [
        Column("phase", heading, lambda row: row.path, leaf_of),
        Column("total_s", "total", lambda row: row.phase.seconds, duration),
        Column("iteration_s", f"per {iteration_name(report)}", lambda row: row.phase.iteration_s, _time_if_any),
        Column("calls", "calls", lambda row: row.phase.calls, lambda calls: f"{calls:,}" if calls else ""),
        Column(
            "call_s",
            "per call",
            lambda row: row.phase.seconds / row.phase.calls if row.phase.calls else None,
            lambda seconds: "" if seconds is None else duration(seconds),
        ),
        Column("share", "% of run", lambda row: row.phase.seconds / total, "{:.1%}".format),
    ]
    rows = []
    for row in shown:
        tone = "plain" if row.depth else _PHASE_TONES.get(row.path, "strong")
        rows.append(Row(row, tone, min(row.depth, _DEEPEST_INDENT)))
    return Table(columns, rows)


def _time_if_any(seconds: float | None) -> str:
    return duration(seconds) if seconds else ""


def _finding_place(finding: Finding) -> str | None:
    return place_name(finding.place) if finding.place else None


def finding_table(report: Report) -> Table[Finding]:
    columns: list[Column[Finding]] = [
        Column("kind", "finding", lambda finding: finding.kind),
        Column("phase", "phase", lambda finding: finding.phase, lambda phase: phase or ""),
        Column("rank", "rank", lambda finding: finding.rank, amount),
        Column("seconds_lost", "to gain", lambda finding: finding.seconds_lost, duration),
        Column("evidence", "evidence", finding_text),
        Column("advice", "advice", lambda finding: finding.advice),
        Column("place", "place", _finding_place, lambda name: name or ""),
        Column("device_hours", "device-hours", lambda finding: finding.device_hours),
        Column("cost", "cost", lambda finding: finding.cost),
    ]
    return Table(columns, [Row(finding) for finding in report.findings])


def line_table(report: Report, limit: int | None = None, least_share: float = 0.0) -> Table[LineCost]:
    """The lines of steady time, with a row for each phase that a line ran in."""
    return _line_table(report, line_costs(report), limit, least_share)


def source_table(report: Report, limit: int | None = None) -> Table[LineCost]:
    """The lines of steady time, each once."""
    table = _line_table(report, costs_over_all_phases(report), limit, _LEAST_SHARE_OF_A_LINE)
    return table.without("phase", "where", "call")


def _console_source_table(report: Report, limit: int) -> Table[LineCost]:
    """The source is each row's remark, so that it goes below the place where the figures leave it no room."""
    table = source_table(report, limit)
    table.columns[0].value = lambda cost: line_name(cost.line.place.file, cost.line.place.line)
    for row in table.rows:
        if isinstance(row.item, LineCost):
            row.remark = row.item.line.source or row.item.line.place.function
            if len(row.item.phases) > 1:
                row.remark += f" · in {phase_names(row.item.phases)}"
    return table


def _line_table(report: Report, costs: list[LineCost], limit: int | None, least_share: float) -> Table[LineCost]:
    total = steady_total(report.phases) or 1.0
    columns: list[Column[LineCost]] = [
        Column("line", "costliest lines", lambda row: line_label(row.line.place, row.line.source)),
        Column("phase", "phase", lambda row: row.line.phase),
        Column("where", "where", lambda row: row.line.where),
        Column("call", "calls", lambda row: row.line.call, lambda call: call or ""),
        Column("forward_s", "forward", lambda row: row.forward_s, _time_if_any),
        Column("backward_s", "backward", lambda row: row.backward_s, _time_if_any),
        Column("seconds", "total", lambda row: row.seconds, duration),
        Column("share", "% of steady", lambda row: row.seconds / total, "{:.0%}".format),
    ]
    costs = [cost for cost in costs if cost.seconds >= least_share * total][:limit]
    table = Table(columns, [Row(cost) for cost in costs])
    if any((cost.backward_s or 0.0) > _NOTABLE_BACKWARD * cost.seconds for cost in costs):
        return table
    return table.without("forward_s", "backward_s")


def rank_table(report: Report, slowest: int | None = None) -> Table[Rank]:
    """The rank with the most work comes first. `slowest` keeps only that many, and the fastest few."""
    waiting = waiting_seconds(report)
    slow_in = {finding.rank: finding.phase for finding in report.findings if finding.kind in ("straggler", "stall")}

    def work_s(rank: Rank) -> float:
        return steady_total(rank.phases) - waiting[rank.rank]

    columns: list[Column[Rank]] = [
        Column("rank", "rank", lambda rank: rank.rank),
        Column("work_s", "work", work_s, duration),
        Column("waiting_s", "waiting", lambda rank: waiting[rank.rank], duration),
        Column("steps", "steps", lambda rank: rank.steps.count, "{:,}".format),
        Column("step_s", "per step", lambda rank: rank.steps.mean_s, duration),
        Column("peak_bytes", "peak memory", lambda rank: rank.memory.peak_bytes if rank.memory else None, size),
        Column("status", "status", lambda rank: rank.status),
    ]
    rows = []
    for rank in sorted(report.ranks, key=work_s, reverse=True):
        if rank.rank in slow_in:
            rows.append(Row(rank, "bad", remark=f"slow in {slow_in[rank.rank]}"))
        elif rank.status != "finished":
            rows.append(Row(rank, remark=rank.status))
        else:
            rows.append(Row(rank))
    if slowest is None:
        return Table(columns, rows)
    unlisted = rank_count(report) - len(rows)
    if unlisted:  # the others listed are a sample
        slowest = min(slowest, SLOWEST_LISTED)
    between = len(rows) - slowest - _FASTEST_RANKS_SHOWN
    if between > 2:
        rows[slowest : slowest + between] = [Row(f"… {counted(between + unlisted, 'rank')} between", "quiet")]
    return Table(columns, rows)


def memory_table(report: Report) -> Table[tuple[str, int]]:
    columns: list[Column[tuple[str, int]]] = [
        Column("part", "part", lambda part: part[0]),
        Column("bytes", "size", lambda part: part[1], size),
    ]
    parts = memory_parts(report.memory) if report.memory else {}
    return Table(columns, [Row(part) for part in parts.items()])


def memory_line_table(report: Report, limit: int) -> Table[HeldLine]:
    memory = report.memory or Memory()
    heading = "held at the peak by" if memory.lines_source == "snapshot" else "activations kept by"
    return held_line_table(memory.lines, limit, heading)


def holder_table(report: Report, limit: int) -> Table[Holder]:
    """The objects that held the memory when it ran out, or else those that grew."""
    memory = report.memory or Memory()
    columns: list[Column[Holder]] = [
        Column("name", "held when memory ran out" if memory.holders else "objects that grew", lambda held: held.name),
        Column("bytes", "size", lambda held: held.bytes, size),
    ]
    return Table(columns, [Row(holder) for holder in (memory.holders or memory.growing)[:limit]])


def fact_table(report: Report) -> Table[tuple[str, str]]:
    """What the console and the page say outside their tables, such as where the run is stuck and how the GPU did."""
    facts = troubles(report)
    for name, items in (step_facts(report) | memory_facts(report)).items():
        if items:
            facts[name] = " · ".join(items)
    columns: list[Column[tuple[str, str]]] = [
        Column("name", "name", lambda fact: fact[0]),
        Column("text", "text", lambda fact: fact[1]),
    ]
    return Table(columns, [Row(fact) for fact in facts.items()])


def slow_step_table(report: Report, limit: int) -> Table[SlowStep]:
    columns: list[Column[SlowStep]] = [
        Column("step", "slowest steps", lambda step: step_name(step.step, step.logger_step)),
        Column("time_s", "time", lambda step: step.time_s, duration),
        Column("phase", "slow in", lambda step: step.phase, is_text=True),
    ]
    return Table(columns, [Row(step, remark=f"in {step.phase}") for step in report.steps.slowest[:limit]])


def rollout_table(report: Report) -> Table[tuple[str, str]]:
    """The rollouts' figures, as text since they are of several kinds. What was not measured has no row."""
    columns: list[Column[tuple[str, str]]] = [
        Column("figure", "rollouts", lambda row: row[0]),
        Column("value", "", lambda row: row[1]),
    ]
    if not report.rollouts:
        return Table(columns, [])
    figures = RolloutFigures.of(report)
    numbers = {
        "env steps/s, while collecting": figures.env_steps_per_rollout_s,
        "env steps/s, over the run": figures.env_steps_per_s,
        "episodes": figures.episodes,
        "updates per env step": figures.updates_per_env_step,
        "the policy's mean batch": figures.policy_batch,
        "tokens/s, while generating": figures.generated_tokens_per_s,
    }
    rows = [Row((name, figure(value))) for name, value in numbers.items() if value is not None]
    generation = report.generation
    if generation is not None:
        lengths = f"{amount(round(generation.mean_tokens, 1))} · {amount(generation.longest_tokens)}"
        rows.append(Row(("a completion's tokens: mean · longest", lengths)))
        rows.append(Row(("% of generation spent on ended sequences", f"{generation.ended_share:.0%}")))
    parts = [part for part in _PART_NAMES if part in figures.shares]
    if parts:
        names = " · ".join(_PART_NAMES[part] for part in parts)
        shares = " · ".join(f"{figures.shares[part]:.0%}" for part in parts)
        rows.append(Row((f"% of rollout time in {names}", shares)))
    return Table(columns, rows)


def count_table(report: Report, limit: int | None = None) -> Table[tuple[str, Count]]:
    """The counters. With a `limit`, it leaves out what the table of rollouts shows."""
    columns: list[Column[tuple[str, Count]]] = [
        Column("name", "counts", lambda row: row[0]),
        Column("total", "total", lambda row: row[1].total, figure),
        Column("per_s", "per second", lambda row: row[1].per_s, figure),
    ]
    counts = own_counts(report) if limit else report.counts
    return Table(columns, [Row(entry) for entry in counts.items()][:limit])


def compile_table(report: Report, limit: int | None = None) -> Table[tuple[str, Place | None, str]]:
    """What `torch.compile` could not do in one graph, or could not do once."""
    columns: list[Column[tuple[str, Place | None, str]]] = [
        Column("event", "torch.compile", lambda row: row[0]),
        Column("place", "at", lambda row: row[1] and line_name(row[1].file, row[1].line), lambda name: name or ""),
        Column("reason", "reason", lambda row: row[2], is_text=True),
    ]
    compiled = report.compile or Compile()
    events: list[tuple[str, Place | None, str]] = []
    events += [
        (f"{eager.place.function} runs eagerly", eager.place, eager.reason) for eager in compiled.eager_functions
    ]
    events += [("graph break", found.place, found.reason) for found in compiled.graph_breaks]
    for entry in report.recompiles:
        events.append((f"compiled again {counted(entry.count, 'time')}", entry.place, entry.reason or ""))
    return Table(columns, [Row(event, remark=event[2]) for event in events[:limit]])


def short_console_tables(report: Report) -> list[Table[Any]]:
    """The tables that bear on a finding, or that an option has asked for."""
    kinds = {finding.kind for finding in report.findings}
    tables: list[Table[Any]] = []
    is_one_rank_apart = any(finding.rank is not None for finding in report.findings)
    has_ended_unevenly = len({rank.status for rank in report.ranks}) > 1
    if len(report.ranks) > 1 and (is_one_rank_apart or has_ended_unevenly or kinds.intersection(_ABOUT_RANKS)):
        tables.append(rank_table(report, slowest=4).without("status"))
    if "memory_pressure" in kinds or (report.memory and report.memory.lines_source == "snapshot"):
        tables.append(memory_line_table(report, limit=4))
    return tables + capture_tables.for_console(report)


def full_console_tables(report: Report) -> list[Table[Any]]:
    """The tables that follow the phases in the full report."""
    tables: list[Table[Any]] = [
        rollout_table(report),
        count_table(report, limit=128),
        _console_source_table(report, limit=100),
        compile_table(report, limit=64).without("reason"),
        slow_step_table(report, limit=10).without("phase"),
        holder_table(report, limit=24),
        memory_line_table(report, limit=24),
    ]
    if len(report.ranks) > 1:
        tables.append(rank_table(report, slowest=256).without("status"))
    return tables + [table_of(report) for table_of in capture_tables.IN_FULL.values()]


def page_tables(report: Report) -> dict[str, list[Table[Any]]]:
    """The page's tables, by the title of the section that they end."""
    return {
        "Where the time goes": [count_table(report, limit=128)],
        "Compilation": [compile_table(report, limit=64)],
        "Memory": [holder_table(report, limit=12), memory_line_table(report, limit=12)],
        "Ranks": [rank_table(report, slowest=64)] if len(report.ranks) > 1 else [],
        "Captures": [table_of(report) for table_of in capture_tables.IN_FULL.values()],
    }


# By their public names. The workspace has a panel for each.
WANDB_TABLES: dict[str, Callable[[Report], Table[Any]]] = {
    "findings": finding_table,
    "lines": line_table,
    "phases": phase_table,
    "facts": fact_table,
    "ranks": rank_table,
    "memory": memory_table,
    "rollouts": rollout_table,
    "counts": count_table,
    "compile": compile_table,
    **capture_tables.IN_FULL,
}


def wandb_tables(report: Report) -> dict[str, Table[Any]]:
    """W&B's tables, by name. An empty one is left out, unless a program may count on it."""
    tables = {name: table_of(report) for name, table_of in WANDB_TABLES.items()}
    return {name: table for name, table in tables.items() if table.rows or name in ("findings", "phases", "ranks")}
