"""What a process keeps between its runs: what the earlier ones did, and who wants to follow the later ones."""

import sys
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from lightning_prof.hardware import host
from lightning_prof.report.schema import Report

PRUNED = "TrialPruned"  # Optuna ends a poor trial with this exception, and that is no failure


class History:
    def __init__(self) -> None:
        self.reports = 0  # how many of its runs have ended with a report
        # Each gets a new `Run`, and returns one more collector for it.
        self.subscribers: list[Callable[[Any], Any]] = []
        self.prints_to_stderr = False
        self._printed: set[Hashable] = set()
        self._open_runs: weakref.WeakSet[object] = weakref.WeakSet()
        self._last_fit_ended: float | None = None

    def run_begins(self, run: object, began: float, now: float) -> float:
        """Return the job's seconds before `began`: since the process started, or since its last fit ended.

        There are none for a run inside another, nor at a prompt, where the time before it was a person's.
        """
        is_part_of_a_job = not self._open_runs and not hasattr(sys, "ps1")
        self._open_runs.add(run)
        since = now - host.process_age_s()
        if self._last_fit_ended is not None:
            since = max(since, self._last_fit_ended)
        return max(began - since, 0.0) if is_part_of_a_job else 0.0

    def run_ends(self, run: object, now: float, was_a_fit: bool) -> None:
        self._open_runs.discard(run)
        if was_a_fit:
            self._last_fit_ended = now

    def is_news(self, report: Report) -> bool:
        """Whether the report is the first, has gone wrong, or has a finding or a kind of capture not yet printed."""
        topics = {
            "a report",
            *((finding.kind, finding.place) for finding in report.findings),
            *(capture.tool for capture in report.captures),
        }
        is_new = not topics <= self._printed
        self._printed |= topics
        return is_new or (report.error is not None and report.error.type != PRUNED)


of_this_process = History()
