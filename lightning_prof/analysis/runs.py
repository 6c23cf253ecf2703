"""Lists the reports under a folder, and finds the settings in which they differ."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning_prof._errors import InputError
from lightning_prof._phases import STAGE_PHASE
from lightning_prof._storage import Folder
from lightning_prof.analysis.liveness import was_killed
from lightning_prof.analysis.loading import report_of_stage
from lightning_prof.analysis.restarts import RestartedJob, restarted_jobs
from lightning_prof.report.findings import Finding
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
            reports.append((os.path.normpath(os.path.join(root, os.path.relpath(found.source, root))), found.report))
    # Several runs of a sweep start in one second.
    reports.sort(key=lambda entry: (entry[1].started_at or "", entry[1].saved_at or 0.0))
    jobs = restarted_jobs(reports)
    continued = {path for job in jobs for path in job.paths[:-1]}
    runs = [_listed(report, path, path in continued) for path, report in reports]
    _keep_what_differs(runs)
    return Listing(runs, skipped, jobs)


def _saved_stages(root: str) -> Iterator[tuple[str, str]]:
    for location, _, files in os.walk(root):
        stems = {re.sub(r"(-rank\d+)?\.json$", "", name) for name in files if name.startswith("report")}
        yield from ((location, stage) for stage in STAGE_PHASE if report_stem(stage) in stems)


def _listed(report: Report, path: str, was_continued: bool) -> ListedRun:
    settings = {name: getattr(report.settings, name) for name in _OF_THE_SETTINGS}
    settings |= {name: getattr(report.system, name) for name in _OF_THE_SYSTEM}
    return ListedRun(
        path,
        report.started_at,
        report.stage,
        "killed" if was_killed(report) or (report.status == "running" and was_continued) else report.status,
        report.steps.count,
        report.wall_s,
        report.steps.mean_s,
        report.steps.samples_per_s,
        report.memory.peak_bytes if report.memory else None,
        next(iter(report.findings), None),
        report.settings.hyperparameters | {name: value for name, value in settings.items() if value is not None},
        report.progress.goodput if report.progress else None,
    )


def _keep_what_differs(runs: list[ListedRun]) -> None:
    """A setting that a run lacks is no difference: a `test` has no optimizer, and a failed run may have no loader."""
    values: dict[str, set[object]] = {}
    for run in runs:
        for name, value in run.settings.items():
            values.setdefault(name, set()).add(value)
    for run in runs:
        run.settings = {name: value for name, value in run.settings.items() if len(values[name]) > 1}
