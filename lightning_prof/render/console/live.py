"""One frame of `lightning-prof watch`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import rich
from rich.live import Live

from lightning_prof._units import amount, duration, rank_names
from lightning_prof.render.console.report import add_facts, add_findings, add_troubles, label
from lightning_prof.render.console.screen import Screen
from lightning_prof.render.tables import main_phase_table, rank_table
from lightning_prof.render.wording.memory import memory_facts
from lightning_prof.render.wording.run import outcome
from lightning_prof.render.wording.steps import step_facts
from lightning_prof.report.schema import Report

_PHASES_SHOWN = 12


def live_frame(report: Report, earlier: Report, silent: Sequence[int], silence: str | None) -> Screen:
    """The screen for one look at a job.

    `earlier` gives the latest speed. `silent` are ranks that did not answer, and `silence` is set if none did.
    """
    screen = Screen()
    screen.gap()
    screen.heading(f"lightning_prof: {outcome(report)}")
    if silence or silent:
        screen.wrapped(silence or f"No answer came from {rank_names(silent)}.", label("Silent"), "red")
    add_troubles(screen, report)
    screen.listed(_lately(report, earlier), label("Now"))
    memory = {name: facts for name, facts in memory_facts(report).items() if name == "Memory"}
    add_facts(screen, step_facts(report) | memory)
    screen.gap()
    add_findings(screen, report)
    screen.table(main_phase_table(report, _PHASES_SHOWN).without("iteration_s"))
    if len(report.ranks) > 1:
        screen.table(rank_table(report, slowest=2).without("status"))
    return screen


def _lately(report: Report, earlier: Report) -> list[str]:
    steps = report.steps.count - earlier.steps.count
    seconds = report.wall_s - earlier.wall_s
    if report.status != "running" or report.started_at != earlier.started_at or seconds <= 0 or steps <= 0:
        return []
    return [f"{amount(steps / seconds)} steps/s over the last {duration(seconds)}"]


@contextmanager
def frames_in_place() -> Iterator[Callable[[Screen], None]]:
    """On a terminal each frame replaces the last. Anywhere else, as in a log, they follow each other."""
    if not rich.get_console().is_terminal:
        yield Screen.show
        return
    with Live(auto_refresh=False) as live:
        yield lambda screen: live.update(screen.text(), refresh=True)
