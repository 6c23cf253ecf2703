"""Where a run's files go, and how its report is saved and shown."""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from lightning_prof._errors import Guard
from lightning_prof._storage import Folder, absolute
from lightning_prof.analysis.loading import saved_ranks
from lightning_prof.analysis.ranks.merge import Source, at_hand, merge_ranks
from lightning_prof.engine.archive import archive, saved_by_other_ranks
from lightning_prof.engine.loop import Ranks
from lightning_prof.engine.ranks import ReportExchange
from lightning_prof.report.captures import Artifact
from lightning_prof.report.reading import parse_brief
from lightning_prof.report.requests import WATCH_FILE
from lightning_prof.report.schema import MAX_ARTIFACTS, Report, report_stem, to_json
from lightning_prof.tensors.randomness import random_state_kept

_MERGING = "merging the ranks' reports"
_open: "weakref.WeakSet[Output]" = weakref.WeakSet()


class Output:
    def __init__(self, location: str, stage: str, ranks: Ranks, guard: Guard) -> None:
        self._stage: str = stage
        self._ranks, self._guard = ranks, guard
        self.location = absolute(location)
        self._inner_runs = 0
        outer = next((one for one in list(_open) if (one.location, one._stage) == (self.location, stage)), None)
        if outer is not None:  # such as a linear probe that is fitted inside a fit
            outer._inner_runs += 1
            self.location = f"{self.location.rstrip('/')}/{report_stem(stage)}-inner/{outer._inner_runs}"
        self.artifacts: list[Artifact] = []
        self.is_claimed = False
        self.saved_as: str | None = None
        self._own_name = f"{report_stem(stage, ranks.rank if ranks.world_size > 1 else None)}.json"
        self._exchange = ReportExchange()
        self._created = False
        self._claiming = threading.Lock()
        self._job = f"writing to {self.location}"
        _open.add(self)

    def release(self) -> None:
        """From now on another run may have this folder."""
        _open.discard(self)

    @property
    def folder(self) -> Folder:
        return Folder(self.location)

    def claim(self, barrier: Callable[[], bool] | None) -> None:
        """Move an earlier run's files away. Without `barrier`, this rank may be the only one to make the call."""
        with self._claiming:  # the background thread claims it for a run that is stuck before its first step
            if not self.is_claimed:
                self._make_room(barrier)
                self.is_claimed = True

    def _make_room(self, barrier: Callable[[], bool] | None) -> None:
        rank, local_rank, world_size, _ = self._ranks
        if rank == 0 and (barrier is not None or world_size == 1):
            self._guard.call(self._job, self._move_earlier_run)
        if barrier is not None and world_size > 1:
            self._guard.call(_MERGING, self._exchange.join, rank)
            if barrier() and local_rank == 0 and rank != 0:  # it finds files only on a disk of its own
                self._guard.call(self._job, self._move_earlier_run)
        if world_size > 1:
            self._guard.call(self._job, self._move_own_earlier_report)

    def _move_earlier_run(self) -> None:
        folder, (rank, _, world_size, _) = self.folder, self._ranks
        folder.create()
        self._created = folder.is_local
        current = partial(saved_by_other_ranks, folder, self._stage, rank) if world_size > 1 else set
        archive(folder, self._stage, lambda names: names - current())

    def _move_own_earlier_report(self) -> None:
        """Rank 0 may be late, or on another disk, or not profiled at all."""
        if self.folder.is_file(self._own_name):
            archive(self.folder, self._stage, {self._own_name}.intersection)

    def write(self, name: str, content: bytes) -> bool:
        return self._guard.call(self._job, self._write, name, content)

    def _write(self, name: str, content: bytes) -> None:
        folder = self.folder
        removed = self._created and not folder.is_folder()
        folder.write(name, content)
        if removed:
            self._guard.warn(self._job, f"{self.location} was removed during the run, and has been made again.")

    def add_artifact(self, kind: str, name: str, content: bytes) -> str | None:
        """Return its path from the folder, if it could be written."""
        path = f"{report_stem(self._stage)}-files/rank{self._ranks.rank}.{name}"
        if not self.write(path, content):
            return None
        if len(self.artifacts) < MAX_ARTIFACTS:
            self.artifacts.append(Artifact(kind, path))
        return path

    def save(self, report: Report) -> None:
        if self.is_claimed and self.write(self._own_name, to_json(report)):
            self.saved_as = self._own_name

    def save_final(self, report: Report, together: bool) -> Report:
        """Save this rank's report. If every rank is making this call, rank 0 merges theirs and returns the result."""
        self.save(report)
        reports = [report]
        if self._ranks.world_size > 1 and together:
            self._guard.call(_MERGING, lambda: reports.append(self._gathered(report)))
        elif self._ranks.rank == 0 and report.error is not None and report.error.is_consequence:
            # The rank that failed first has saved by now, and its error is the one to show.
            self._guard.call(_MERGING, lambda: reports.append(self.with_saved_ranks(report)))
        if self._ranks.rank == 0 and self.saved_as:
            self._guard.call("making report.html", self._save_page, reports[-1])
        return reports[-1]

    def _gathered(self, own: Report) -> Report:
        if not (arrived := self._exchange.gather(own)):
            return own
        # A rank that has hung or died sends nothing, but it may have saved.
        saved = self._saved_ranks() if len(arrived) < self._ranks.world_size else {}
        merged = merge_ranks(list((saved | arrived).values()))
        if self.write(name := f"{report_stem(self._stage)}.json", to_json(merged)):
            self.saved_as = name
        return merged

    def _saved_ranks(self) -> dict[int, Source]:
        return saved_ranks(self.folder, self._stage, self.location) if self._ranks.world_size > 1 else {}

    def with_saved_ranks(self, own: Report) -> Report:
        """Merged with what the other ranks have left in this folder."""
        if self._ranks.world_size == 1:
            return own
        return merge_ranks(list((self._saved_ranks() | {own.rank: at_hand(own)}).values()))

    def has_earlier_rank_paused(self) -> bool:
        earlier = (source(parse_brief) for rank, source in self._saved_ranks().items() if rank < self._ranks.rank)
        return any(report.hang is not None and report.status == "running" for report in earlier)

    def ask_ranks_to_save(self) -> None:
        """Those that answer show that they are alive."""
        if self._ranks.world_size > 1 and self.folder.is_local:
            self.write(WATCH_FILE, b"")

    def stop_asking_ranks(self) -> None:
        if self._ranks.world_size > 1 and self.folder.is_local:
            Path(self.folder.locate(WATCH_FILE)).unlink(missing_ok=True)

    def _save_page(self, report: Report) -> None:
        from lightning_prof.render.html.page import html_page  # matplotlib and Jinja2 load only now

        self.write(f"{report_stem(self._stage)}.html", html_page(report))

    def show(self, report: Report, in_full: bool) -> None:
        # Importing rich draws from `random`, so it must not load before or during training.
        with random_state_kept():
            from lightning_prof.render.console.report import print_line, print_report

        with suppress(SystemExit):  # this is how rich meets a closed pipe, once it has made the pipe harmless
            is_in_the_ranks_files = report.all_ranks is not None and self.saved_as == self._own_name
            path = self.location if is_in_the_ranks_files else self.saved_as and self.folder.locate(self.saved_as)
            (print_report if in_full else print_line)(report, path)
