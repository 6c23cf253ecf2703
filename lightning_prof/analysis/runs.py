"""Lists the reports under a folder, finds the settings in which they differ, and joins the runs of restarted jobs."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from lightning_prof._errors import InputError
from lightning_prof._phases import STAGE_PHASE
from lightning_prof._storage import Folder
from lightning_prof.analysis.liveness import was_killed
from lightning_prof.analysis.loading import report_of_stage
from lightning_prof.report.findings import Finding
from lightning_prof.report.progress import Progress
from lightning_prof.report.reading import parse_brief
from lightning_prof.report.schema import Report, report_stem

_OF_THE_SYSTEM = (
    "script",
    "module",
    "parameters",
    "precision",
    "strategy",
    "world_size",
    "gpu_name",
    "torch_threads",
    "torch",
)
_OF_THE_SETTINGS = (
    "learning_rate",
    "batch_size",
    "accumulate_grad_batches",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "log_every_n_steps",
)


@dataclass
class ListedRun:
    """Attribute names are the keys of `runs --json`."""

    path: str
    started_at: str | None
    stage: str
    status: str
    steps: int
    wall_s: float
    step_s: float | None
    samples_per_s: float | None
    peak_bytes: int | None
    top_finding: Finding | None
    settings: dict[str, Any]
    goodput: float | None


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


@dataclass
class Listing:
    runs: list[ListedRun]  # the oldest first
    skipped: list[str]  # what was wrong with each damaged report
    jobs: list[RestartedJob]  # those that were restarted from a checkpoint


def list_runs(root: str) -> Listing:
    if not os.path.isdir(root):
        raise InputError(f"{root} is not a folder on this machine. Give one that has reports under it.")
    reports: list[tuple[str, Report]] = []
    skipped = []
    for location, stage in _saved_stages(root):
        try:
            found = report_of_stage(Folder(location), stage, location, partial(parse_brief, with_findings=True))
        except (InputError, OSError) as error:
            skipped.append(str(error))
            continue
        if found is not None:
            path = os.path.normpath(os.path.join(root, os.path.relpath(found.source, root)))
            reports.append((path, found.report))
    # Several runs of a sweep start in one second.
    reports.sort(key=lambda entry: (entry[1].started_at or "", entry[1].saved_at or 0.0))
    jobs = _restarted_jobs(reports)
    continued = set()
    for job in jobs:
        continued.update(job.paths[:-1])
    runs = [_listed(report, path, path in continued) for path, report in reports]
    _keep_what_differs(runs)
    return Listing(runs, skipped, jobs)


def _saved_stages(root: str) -> Iterator[tuple[str, str]]:
    for location, _, files in os.walk(root):
        stems = {re.sub(r"(-rank\d+)?\.json$", "", name) for name in files if name.startswith("report")}
        for stage in STAGE_PHASE:
            if report_stem(stage) in stems:
                yield location, stage


def _listed(report: Report, path: str, was_continued: bool) -> ListedRun:
    settings = {name: getattr(report.settings, name) for name in _OF_THE_SETTINGS}
    settings |= {name: getattr(report.system, name) for name in _OF_THE_SYSTEM}
    known_settings = {name: value for name, value in settings.items() if value is not None}
    is_killed = was_killed(report) or (report.status == "running" and was_continued)
    return ListedRun(
        path=path,
        started_at=report.started_at,
        stage=report.stage,
        status="killed" if is_killed else report.status,
        steps=report.steps.count,
        wall_s=report.wall_s,
        step_s=report.steps.mean_s,
        samples_per_s=report.steps.samples_per_s,
        peak_bytes=report.memory.peak_bytes if report.memory else None,
        top_finding=report.findings[0] if report.findings else None,
        settings=report.settings.hyperparameters | known_settings,
        goodput=report.progress.goodput if report.progress else None,
    )


def _keep_what_differs(runs: list[ListedRun]) -> None:
    """Drops the settings that all runs share.

    A setting that a run lacks is no difference: a `test` has no optimizer, and a failed run may have no loader.
    """
    values: dict[str, set[object]] = {}
    for run in runs:
        for name, value in run.settings.items():
            values.setdefault(name, set()).add(value)
    for run in runs:
        run.settings = {name: value for name, value in run.settings.items() if len(values[name]) > 1}


class _Attempt(NamedTuple):
    path: str
    report: Report
    progress: Progress


def _restarted_jobs(reports: Iterable[tuple[str, Report]]) -> list[RestartedJob]:
    """Joins the runs of each job that was restarted from a checkpoint. `reports` come with paths, the oldest first."""
    jobs: dict[str, list[_Attempt]] = {}  # by the path of the latest attempt, the newest last
    for path, report in reports:
        if report.stage != "fit" or report.progress is None:
            continue
        attempt = _Attempt(path, report, report.progress)
        earlier_attempts = []
        for latest_path in reversed(jobs):
            if _continues(attempt, jobs[latest_path][-1]):
                earlier_attempts = jobs.pop(latest_path)
                break
        jobs[path] = [*earlier_attempts, attempt]
    return [_summed(job) for job in jobs.values() if len(job) > 1]


def _continues(later: _Attempt, earlier: _Attempt) -> bool:
    """Whether `later` is a restart of `earlier`.

    Two runs that finish from one checkpoint, or differ in a hyperparameter, are two experiments and no restart.
    """
    new, old = later.progress, earlier.progress
    if new.resumed_in is None or new.resumed_in not in (*old.folders, old.resumed_in):
        return False
    if _model(later.report) != _model(earlier.report):
        return False
    is_retry = new.first_update == old.first_update and earlier.report.status != "finished"
    return is_retry or new.first_update > old.first_update


def _model(report: Report) -> object:
    return report.system.module, report.settings.hyperparameters


def _summed(attempts: list[_Attempt]) -> RestartedJob:
    """The job that these attempts make, with what its restarts cost."""
    elapsed_s = sum(attempt.progress.elapsed_s for attempt in attempts)
    wall_s = sum(attempt.report.wall_s for attempt in attempts)
    training_s = sum(attempt.progress.training_s or 0.0 for attempt in attempts)
    job = RestartedJob(
        paths=[attempt.path for attempt in attempts],
        elapsed_s=elapsed_s,
        startup_s=max(elapsed_s - wall_s, 0.0),
        repeated_updates=0,
        repeated_s=0.0,
        between_s=0.0,
        goodput=None,
        is_exact=all(attempt.report.status != "running" for attempt in attempts[:-1]),
    )
    for (_, report, old), (_, next_report, new) in pairwise(attempts):
        repeated = old.last_update - new.first_update
        if repeated > 0:
            share = repeated / (old.last_update - old.first_update)
            job.repeated_updates += repeated
            job.repeated_s += share * report.wall_s
            training_s -= share * (old.training_s or 0.0)
        if report.saved_at and next_report.saved_at:
            job.between_s += max(next_report.saved_at - new.elapsed_s - report.saved_at, 0.0)
    if training_s > 0 and elapsed_s > 0:
        job.goodput = training_s / elapsed_s
    return job
