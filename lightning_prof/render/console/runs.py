"""Many runs, in a few lines each."""

import os
from contextlib import suppress
from datetime import datetime

from lightning_prof._units import counted, duration
from lightning_prof.analysis.runs import ListedRun, Listing, RestartedJob
from lightning_prof.render.console.screen import Screen
from lightning_prof.render.wording.findings import brief_finding
from lightning_prof.render.wording.steps import brief_figures, has_telling_goodput


def print_runs(listing: Listing, root: str) -> None:
    screen = Screen()
    screen.heading(f"lightning_prof: {counted(len(listing.runs), 'run')} under {root}")
    for run in listing.runs:
        _add_run(screen, run)
    for job in listing.jobs:
        _add_job(screen, job)
    screen.show()


def _add_run(screen: Screen, run: ListedRun) -> None:
    style = {"finished": "bold", "failed": "bold red", "killed": "bold red"}.get(run.status, "bold yellow")
    screen.listed((_local_time(run.started_at), f"{run.stage} {run.status}", _short(run.path)), style=style)
    figures = brief_figures(run.steps, run.samples_per_s, run.step_s, run.peak_bytes)
    top_finding = brief_finding(run.top_finding) if run.top_finding else None
    goodput = _goodput(run.goodput) if has_telling_goodput(run.wall_s) else None
    screen.listed([*figures, goodput, top_finding], "  ")
    screen.listed((f"{name}={_value(value)}" for name, value in run.settings.items()), "  ", "cyan", " ")


def _add_job(screen: Screen, job: RestartedJob) -> None:
    screen.gap()
    screen.listed(
        (f"One job, with {counted(len(job.paths) - 1, 'restart')}", duration(job.elapsed_s), _goodput(job.goodput)),
        style="bold",
    )
    screen.listed((_short(path) for path in job.paths), "  Runs     ")
    losses = [f"{duration(job.startup_s)} to start-up"]
    if job.repeated_s:
        losses.append(f"{duration(job.repeated_s)} to {counted(job.repeated_updates, 'update')} done twice")
    screen.listed(losses, "  Lost     ")
    if job.between_s:
        screen.wrapped(f"{duration(job.between_s)} between the runs", "  Waited   ")
    if not job.is_exact:
        unknown = "A run was killed, and what it did after its last save is unknown. Up to a minute of each wait"
        screen.wrapped(f"{unknown} was really training, which may have been done twice.", "  Note     ", "yellow")


def _short(path: str) -> str:
    """A report's path in the short form that `report` and `compare` take."""
    return path.removesuffix(f"{os.sep}report.json")


def _goodput(goodput: float | None) -> str | None:
    return None if goodput is None else f"goodput {goodput:.0%}"


def _local_time(started_at: str | None) -> str | None:
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(started_at or "").astimezone().strftime("%Y-%m-%d %H:%M")
    return None


def _value(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
