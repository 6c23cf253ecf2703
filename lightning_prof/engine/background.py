"""The run's background thread, and two of its jobs: saving the report as the run goes on, and answering commands."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, repeat

import msgspec

from lightning_prof._errors import Guard
from lightning_prof._secrets import masked_text
from lightning_prof._threads import OwnThread, stay_unlisted
from lightning_prof.collectors.base import Collector
from lightning_prof.collectors.captures.requested import RequestedCapture
from lightning_prof.engine.output import Output
from lightning_prof.report.requests import (
    CAPTURE_FILE,
    MAX_REQUEST_BYTES,
    SAVE_EVERY_S,
    WATCH_FILE,
    CaptureRequest,
    polling_pause_s,
)

PAUSE_S = 1.0  # each round holds the training thread up a little
_QUICK_ROUNDS = (25, 0.4)  # a short run needs its readings sooner: how many, and their share of the pause
_LONGEST_JOB_S = 60.0
_FIRST_SAVE_AFTER_S = 5.0
_STALE_AFTER_S = 120.0
_PAUSE_AFTER_A_SAVE = 10  # times the CPU time that it took


@dataclass
class BackgroundThread(Collector):
    """Runs the collectors' small jobs. The sampler has a thread of its own, so that no job makes it late."""

    job = "the background thread"

    run_jobs: Callable[[], None]
    cpu_s: float = 0.0
    _stopping: threading.Event = field(default_factory=threading.Event)
    _thread: OwnThread | None = None

    def set_up(self) -> None:
        self._thread = OwnThread("background", self._repeat)

    def _repeat(self) -> None:
        rounds, share = _QUICK_ROUNDS
        for pause_s in chain(repeat(share * PAUSE_S, rounds), repeat(PAUSE_S)):
            if self._stopping.wait(pause_s):
                return
            self.run_jobs()
            stay_unlisted()
            self.cpu_s = time.thread_time()

    def stop(self, error: BaseException | None) -> None:
        self._stopping.set()
        if self._thread is not None:
            self._thread.join(_LONGEST_JOB_S)


@dataclass
class Autosave(Collector):
    """Saves the report while the run goes on, so that a job that hangs or is killed leaves one."""

    job = "saving the report during the run"

    clock: Callable[[], float]
    paused_since: Callable[[], float | None]
    is_running_out_of_memory: Callable[[], bool]
    save: Callable[[], None]
    _began: float = 0.0
    _saved_at: float = 0.0
    _saved_pause: float | None = None

    def set_up(self) -> None:
        self._began = self._saved_at = self.clock()

    def in_background(self) -> None:
        now, since = self.clock(), self.paused_since()
        # A young run is saved each time that its age has doubled, so that a kill loses half of it at most.
        interval = min(SAVE_EVERY_S, max(self._saved_at - self._began, _FIRST_SAVE_AFTER_S))
        if since is not None:  # a hang is saved when it starts and ends, and in between at ever longer intervals
            interval = min(SAVE_EVERY_S, (now - since) / 2)
        is_running_out = self.is_running_out_of_memory()  # it takes a save for granted, and so is always asked
        if now - self._saved_at >= interval or self._saved_pause != since or is_running_out:
            self._saved_at, self._saved_pause = now, since
            self.save()


@dataclass
class Requests(Collector):
    """Answers `watch` and `capture`. While nobody asks, it only looks whether their two files exist."""

    job = "answering watch and capture"

    output: Output
    world_size: int
    capture: RequestedCapture
    save: Callable[[], None]
    guard: Guard

    def __post_init__(self) -> None:
        self._began_at, self._due = time.time(), 0.0
        self._answered: dict[str, int | None] = {}  # by file, the time of its last change

    def in_background(self) -> None:
        # To poll an object store would cost money for as long as the job runs.
        if not self.output.is_claimed or "://" in self.output.location or time.monotonic() < self._due:
            return
        began_s = time.thread_time()
        # An NFS client remembers for up to a minute that a file is missing, unless its folder is opened.
        with suppress(OSError):
            os.scandir(self.output.location).close()
        changed = self._change_of(CAPTURE_FILE)
        if changed and self._pass_on_capture():
            self._answered[CAPTURE_FILE] = changed
        changed = self._change_of(WATCH_FILE)
        if changed:
            self._answered[WATCH_FILE] = changed
            self.save()
        cost_s = time.thread_time() - began_s
        self._due = time.monotonic() + max(polling_pause_s(self.world_size), _PAUSE_AFTER_A_SAVE * cost_s)

    def _change_of(self, name: str) -> int | None:
        """File times are compared only with each other, because the asking machine has a clock of its own."""
        path = os.path.join(self.output.location, name)
        try:
            changed = os.stat(path).st_mtime_ns
        except OSError:
            return None
        return changed if changed != self._answered.get(name) and os.path.isfile(path) else None

    def _pass_on_capture(self) -> bool:
        """Return whether the request has been dealt with."""
        try:
            content = self.output.folder.read(CAPTURE_FILE, MAX_REQUEST_BYTES)
            request = msgspec.json.decode(content, type=CaptureRequest)
        except (OSError, ValueError, RecursionError) as error:
            return self._ignore("damaged", f"it is damaged ({masked_text(str(error), limit=100)})")
        if request.made_at < self._began_at or abs(time.time() - request.made_at) > _STALE_AFTER_S:
            return self._ignore(
                "stale", "it is older than this run or than two minutes, or the machines' clocks differ"
            )
        if request.ranks is not None and max(request.ranks) >= self.world_size:
            return self._ignore("ranks", f"it names rank {max(request.ranks)}, and the last is {self.world_size - 1}")
        return self.capture.take(request)

    def _ignore(self, topic: str, reason: str) -> bool:
        path = self.output.folder.locate(CAPTURE_FILE)
        self.guard.warn(
            f"request {topic}", f"{path} was ignored, as {reason}. Ask again with `lightning-prof capture`."
        )
        return True
