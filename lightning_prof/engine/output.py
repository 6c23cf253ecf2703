"""Where a run's files go, and how its report is saved and shown.

A run claims its folder, which moves the earlier run's files away. From then on the folder has its report, with the
status `running` until the run saves its ending. Nothing here needs torch, which a script may fail to import.
"""

import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout, suppress
from pathlib import Path

from lightning_prof._errors import Guard, InputError
from lightning_prof._imports import own_imports
from lightning_prof._storage import Folder, absolute
from lightning_prof.analysis.liveness import as_killed, is_gone
from lightning_prof.analysis.loading import saved_ranks, saved_report
from lightning_prof.analysis.ranks.merge import Source, at_hand, merge_ranks
from lightning_prof.engine import history
from lightning_prof.engine.folder import FolderLock, archive, restore
from lightning_prof.engine.job import Ranks, job_name
from lightning_prof.engine.ranks import ReportExchange
from lightning_prof.hardware import host
from lightning_prof.report.captures import Artifact
from lightning_prof.report.reading import parse_brief
from lightning_prof.report.requests import WATCH_FILE
from lightning_prof.report.schema import MAX_ARTIFACTS, Report, report_stem, to_json
from lightning_prof.sampler.garbage import without_collection

_MERGING = "merging the ranks' reports"
_MERGING_RANKS = 8  # enough that one of them sees the job end, and few enough to spare a shared disk
_MOST_MERGES = 3
_open: "weakref.WeakSet[Output]" = weakref.WeakSet()


class Output:
    def __init__(self, location: str, stage: str, ranks: Ranks, guard: Guard) -> None:
        self._stage: str = stage
        self._stem = report_stem(stage)
        self._ranks, self._guard = ranks, guard
        self.location = absolute(location)
        self._inner_runs = 0
        for outer in list(_open):
            if outer._asked_for == self.location and outer._stage == stage:  # such as a linear probe inside a fit
                outer._inner_runs += 1
                self.location = f"{outer.location.rstrip('/')}/{self._stem}-inner/{outer._inner_runs}"
                break
        self._asked_for: str = self.location
        self.artifacts: list[Artifact] = []
        self.is_claimed = False
        self.saved_as: str | None = None
        self._whole_name = f"{self._stem}.json"  # the report of the whole job
        self._own_name = f"{report_stem(stage, ranks.rank if ranks.world_size > 1 else None)}.json"
        self._exchange = ReportExchange()
        self._lock: FolderLock | None = None
        self._earlier_run: str | None = None  # the subfolder that its files have moved to
        self._exists = self._is_new = False  # the folder is known to exist; this run has made it
        self._claiming = threading.Lock()
        self._job = f"writing to {self.location}"
        _open.add(self)

    @property
    def folder(self) -> Folder:
        return Folder(self.location)

    # Owning the folder

    def claim(self, barrier: Callable[[], bool] | None) -> None:
        """Move an earlier run's files away. Without `barrier`, this rank may be the only one to make the call."""
        with self._claiming:  # the background thread claims it for a run that is slow to take its first step
            if not self.is_claimed:
                self._guard.call(self._job, self._lock_folder)
                self._make_room(barrier)
                self.is_claimed = True

    def _lock_folder(self) -> None:
        """If another job is using the folder, this one gets a subfolder."""
        job, asked = job_name(self._ranks.world_size), self.folder
        self._is_new = not asked.is_folder()
        asked.create()
        self._exists = asked.is_local
        aside = Folder(asked.locate(f"concurrent/{job}"))
        lock, lock_aside = FolderLock(asked, self._stem), FolderLock(aside, self._stem)
        # A late rank follows the others, even if the folder has become free since.
        if not lock_aside.acquire(job, only_to_join=True):
            if lock.acquire(job):
                self._lock = lock
                return
            aside.create()
            lock_aside.acquire(job)
        self._lock, self.location, self._is_new = lock_aside, aside.location, True
        if self._ranks.rank == 0:
            self._guard.warn("folder", f"another job is using {asked.location}, so this one saves in {aside.location}.")

    def _make_room(self, barrier: Callable[[], bool] | None) -> None:
        rank, local_rank, world_size, _ = self._ranks
        if rank == 0:
            self._guard.call(self._job, self._move_earlier_run)
        if barrier is not None and world_size > 1:
            self._guard.call(_MERGING, self._exchange.join, rank)
            if barrier() and local_rank == 0 and rank != 0:  # it finds files only on a disk of its own
                self._guard.call(self._job, self._move_earlier_run)
        if world_size > 1:
            self._guard.call(self._job, self._move_own_earlier_report)

    def _move_earlier_run(self) -> None:
        self._earlier_run = archive(self.folder, self._stem, lambda names: names - self._saved_by_quicker_ranks())

    def _saved_by_quicker_ranks(self) -> set[str]:
        """The reports that already belong to this run."""
        folder, names = self.folder, set[str]()
        if not folder.is_local:
            return names
        for rank, source in self._saved_ranks().items():
            name = f"{report_stem(self._stage, rank)}.json"
            with suppress(OSError, InputError):  # a damaged file is an earlier run's
                is_new = time.time() - Path(folder.locate(name)).stat().st_mtime < host.process_age_s()
                if rank != self._ranks.rank and is_new and source(parse_brief).status == "running":
                    names.add(name)
                    if rank == 0:
                        names.add(self._whole_name)
        return names

    def _move_own_earlier_report(self) -> None:
        """Rank 0 may be late, or on another disk, or not profiled at all."""
        if self.folder.is_file(self._own_name):
            archive(self.folder, self._stem, {self._own_name}.intersection)

    def withdraw(self) -> None:
        """Leave the folder as the run found it, because what was recorded was no training."""
        if self.is_claimed:
            self.is_claimed, self.saved_as = False, None
            self._guard.call(self._job, self._take_report_back)

    def _take_report_back(self) -> None:
        folder = self.folder
        folder.remove(self._own_name)
        if self._ranks.rank == 0:
            folder.remove(self._whole_name)
        if self._earlier_run is not None:
            restore(folder, self._stem, self._earlier_run)
        self.close()
        if self._is_new:
            folder.remove_if_empty()

    def release(self) -> None:
        """From now on, a run that starts in this process is not inside this one."""
        _open.discard(self)

    def close(self) -> None:
        """From now on another job may have the folder."""
        if self._lock is not None:
            self._lock.release()

    # Saving

    def write(self, name: str, content: bytes) -> bool:
        return self._guard.call(self._job, self._write, name, content)

    def _write(self, name: str, content: bytes) -> None:
        folder = self.folder
        removed = self._exists and not folder.is_folder()
        folder.write(name, content)
        if removed:
            self._guard.warn(self._job, f"{self.location} was removed during the run, and has been made again.")

    def add_artifact(self, kind: str, name: str, content: bytes) -> str | None:
        """Return its path from the folder, if it could be written."""
        path = f"{self._stem}-files/rank{self._ranks.rank}.{name}"
        if not self.write(path, content):
            return None
        if len(self.artifacts) < MAX_ARTIFACTS:
            self.artifacts.append(Artifact(kind, path))
        return path

    def remove_artifact(self, path: str) -> None:
        self.artifacts = [artifact for artifact in self.artifacts if artifact.path != path]
        self._guard.call(self._job, self.folder.remove, path)

    def save(self, report: Report) -> None:
        content = to_json(report)
        if not self.is_claimed or not self.write(self._own_name, content):
            return
        self.saved_as = self._own_name
        # Until the ranks' reports are merged, rank 0's stands for the job, so that a killed job has one too.
        if self._ranks.rank == 0 and self._ranks.world_size > 1 and not self._is_merged():
            self.write(self._whole_name, content)

    def _is_merged(self) -> bool:
        with suppress(OSError, InputError):
            return saved_report(self.folder, self._whole_name, self._whole_name, parse_brief).all_ranks is not None
        return False

    def save_final(self, report: Report, together: bool, with_page: bool = True) -> Report:
        """Save this rank's ending, and return the report to show. With `together`, every rank is making this call."""
        self.save(report)
        merged = report
        if self._ranks.world_size > 1:
            merged = self._guard.ask(_MERGING, lambda: self._merged(report, together), report)
        # Rank 0 may be the one that hangs, and then the next in line makes the page.
        ended = [entry.rank for entry in merged.ranks if entry.status != "running"] if merged.all_ranks else [0]
        if with_page and self.saved_as and self._ranks.rank == min(ended, default=0):
            self._guard.call("making report.html", self._save_page, merged)
        if report.error is not None and not (self._ranks.rank == 0 and report.error.is_consequence):
            return report  # a rank speaks of its own error, unless that only follows from another's
        return merged

    def _merged(self, own: Report, together: bool) -> Report:
        if together:
            arrived = self._exchange.gather(own)
            if arrived:
                # A rank that has hung or died sends nothing, but it may have saved.
                saved = self._saved_ranks() if len(arrived) < self._ranks.world_size else {}
                return self._save_merged(merge_ranks(list((saved | arrived).values())))
        if own.error is None or self._ranks.rank >= _MERGING_RANKS:
            return own
        # Other ranks are ending too. Whichever writes last must have seen the endings of all that wrote before it.
        merged = self.with_saved_ranks(own)
        for _ in range(_MOST_MERGES):
            written, merged = self._save_merged(merged), self.with_saved_ranks(own)
            if merged == written:
                break
        return written

    def _save_merged(self, merged: Report) -> Report:
        if self.write(self._whole_name, to_json(merged)):
            self.saved_as = self._whole_name
        return merged

    def _save_page(self, report: Report) -> None:
        if report.status == "running":  # some rank has saved no ending, and this page will never be made again
            others = [source(parse_brief) for source in self._saved_ranks().values()]
            if any(other.status == "running" and is_gone(other) for other in others):
                report = as_killed(report)
        with own_imports(), without_collection():
            from lightning_prof.render.html.page import html_page  # matplotlib and Jinja2 load only now

            page = html_page(report)
        self.write(f"{self._stem}.html", page)

    def show(self, report: Report, in_full: bool) -> None:
        from lightning_prof.tensors.randomness import random_state_kept

        # Importing rich draws from `random`, so it must not load before or during training.
        with random_state_kept(), own_imports(), without_collection():
            from lightning_prof.render.console.report import print_line, print_report

        stream = redirect_stdout(sys.stderr) if history.of_this_process.prints_to_stderr else nullcontext()
        with stream, suppress(SystemExit):  # this is how rich meets a closed pipe, once it has made the pipe harmless
            path = None if self.saved_as is None else self.folder.locate(self.saved_as)
            if in_full:
                print_report(report, path)
            else:
                print_line(report, path)

    # The other ranks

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
            self.folder.remove(WATCH_FILE)
