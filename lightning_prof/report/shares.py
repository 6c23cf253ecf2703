"""Sums over a report's phases, choices among its lines, and a rank's share of the CPUs."""

from collections.abc import Iterable

from lightning_prof._phases import WAITING_FOR_RANKS, is_steady, is_within, parent_of
from lightning_prof.report.lines import Line
from lightning_prof.report.schema import Report
from lightning_prof.report.system import System
from lightning_prof.report.times import Phase


def timeline_seconds(phases: dict[str, Phase]) -> float:
    """The whole run, on the report's timeline."""
    return sum(phase.seconds for path, phase in phases.items() if "/" not in path)


def steady_total(phases: dict[str, Phase]) -> float:
    """The run without warm-up, captures and the profiler's own passes."""
    return sum(phase.steady_seconds for path, phase in phases.items() if "/" not in path and path != "warmup")


def seconds_in(phases: dict[str, Phase], path: str) -> float:
    return phases[path].steady_seconds if path in phases else 0.0


def own_seconds(phases: dict[str, Phase]) -> dict[str, float]:
    """Each phase's steady time outside its children."""
    own = {path: phase.steady_seconds for path, phase in phases.items()}
    for path, phase in phases.items():
        parent = parent_of(path)
        if parent in own:
            own[parent] -= phase.steady_seconds
    return own


def cpus_of_a_rank(system: System) -> int:
    """An older report does not say how many ranks were on each node, so they are taken to be on one."""
    return system.cpus_per_rank or max((system.cpu_count or 2) // max(system.world_size, 1), 1)


def work_seconds(phases: dict[str, Phase]) -> float:
    """A rank's time outside the two phases in which it can wait for the others."""
    return steady_total(phases) - sum(seconds_in(phases, path) for path in WAITING_FOR_RANKS)


def steady_lines(report: Report) -> list[Line]:
    return [line for line in report.lines if is_steady(line.phase)]


def lines_in(lines: Iterable[Line], path: str) -> list[Line]:
    return [line for line in lines if is_within(line.phase, path)]


def lines_of_rank(report: Report, rank: int | None) -> list[Line]:
    """A merged report has all the lines of its first rank, and the costliest of the ranks that hold it up."""
    if rank in (None, report.rank):
        return report.lines
    for entry in report.ranks:
        if entry.rank == rank:
            return entry.lines
    return []
