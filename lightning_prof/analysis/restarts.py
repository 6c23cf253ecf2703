"""Joins the runs of a job that was restarted from its checkpoints, and finds what the restarts cost."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from lightning_prof.report.progress import Progress
from lightning_prof.report.schema import Report


@dataclass
class RestartedJob:
    """Attribute names are the keys of a job in `runs --json`."""

    paths: list[str]
    elapsed_s: float
    startup_s: float
    repeated_updates: int
    repeated_s: float
    between_s: float
    goodput: float | None
    is_exact: bool  # False if a run was killed, so that what it did after its last save is unknown


class _Attempt(NamedTuple):
    path: str
    report: Report
    progress: Progress


def restarted_jobs(reports: Iterable[tuple[str, Report]]) -> list[RestartedJob]:
    """`reports` come with their paths, the oldest first."""
    jobs: dict[str, list[_Attempt]] = {}  # by the path of the latest attempt, the newest last
    for path, report in reports:
        if report.stage != "fit" or report.progress is None:
            continue
        attempt = _Attempt(path, report, report.progress)
        earlier = reversed(jobs) if attempt.progress.resumed_in is not None else ()
        continued = next((one for one in earlier if _continues(attempt, jobs[one][-1])), "")
        jobs[path] = [*jobs.pop(continued, []), attempt]
    return [_summed(job) for job in jobs.values() if len(job) > 1]


def _continues(later: _Attempt, earlier: _Attempt) -> bool:
    """Two runs that finish from one checkpoint, or differ in a hyperparameter, are two experiments and no restart."""
    new, old = later.progress, earlier.progress
    if new.resumed_in not in (*old.folders, old.resumed_in):
        return False
    is_retry = new.first_update == old.first_update and earlier.report.status != "finished"
    return (is_retry or new.first_update > old.first_update) and _model(later.report) == _model(earlier.report)


def _model(report: Report) -> object:
    return report.system.module, report.settings.hyperparameters


def _summed(attempts: list[_Attempt]) -> RestartedJob:
    elapsed_s = sum(one.progress.elapsed_s for one in attempts)
    startup_s = max(elapsed_s - sum(one.report.wall_s for one in attempts), 0.0)
    is_exact = all(one.report.status != "running" for one in attempts[:-1])
    job = RestartedJob([one.path for one in attempts], elapsed_s, startup_s, 0, 0.0, 0.0, None, is_exact)
    training_s = sum(one.progress.training_s or 0.0 for one in attempts)
    for (_, report, old), (_, next_report, new) in pairwise(attempts):
        if (repeated := old.last_update - new.first_update) > 0:
            share = repeated / (old.last_update - old.first_update)
            job.repeated_updates += repeated
            job.repeated_s += share * report.wall_s
            training_s -= share * (old.training_s or 0.0)
        if report.saved_at and next_report.saved_at:
            job.between_s += max(next_report.saved_at - new.elapsed_s - report.saved_at, 0.0)
    job.goodput = training_s / elapsed_s if training_s > 0 and elapsed_s > 0 else None
    return job
