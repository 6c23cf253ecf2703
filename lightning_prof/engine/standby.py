"""A run that has not started yet: what it gathers meanwhile, and what stands in for it on the thread."""

from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from lightning_prof._atomic import has_gil
from lightning_prof._errors import Guard, InputError
from lightning_prof.collectors.compilation import LatestRecords
from lightning_prof.engine import interlude
from lightning_prof.engine.config import Options
from lightning_prof.recording.marks import this_thread
from lightning_prof.recording.recorder import Recorder
from lightning_prof.recording.tree import Opener
from lightning_prof.sampler.thread import JOB, Sampler

START_JOB = "starting the profiler"
_Driver = TypeVar("_Driver")


class Standby(Recorder):
    """It holds the run's guard and its sampler, which samples start-up. Hand it to a `Run`, or call `cancel`.

    After `listen_until` it is also the thread's recorder, so that a mark, a count or an environment can start the run.
    """

    def __init__(self, began: float, requested: Sequence[Options], entry_functions: Collection[str] = ()) -> None:
        super().__init__(lambda: began, Guard(is_silent=True))  # its own times are never read
        interlude.pause()
        self.began = began
        self.compiled_before = LatestRecords.now()
        self.guard = Guard()
        self.sampler = Sampler(self.guard, entry_functions)
        self._start: Callable[[str | None], Recorder | None] = lambda mark: None
        self._outer: Recorder | None = None
        self._has_started_sampler = False
        if all(options.sample_stacks is not False for options in requested) and has_gil():
            self.start_sampler()

    def start_sampler(self) -> None:
        if not self._has_started_sampler:
            self._has_started_sampler = True
            self.guard.call(JOB, self.sampler.start)

    def make_run(self, make: Callable[[], _Driver]) -> _Driver | None:
        """What `make` returns. Bad options are the user's to mend, but after any other fault training goes on."""
        refusals: list[InputError] = []

        def make_unless_refused() -> _Driver | None:
            try:
                return make()
            except InputError as error:
                refusals.append(error)
                return None

        driver = None
        try:
            driver = self.guard.ask(START_JOB, make_unless_refused, None)
        finally:
            if driver is None:
                self.sampler.stop()
        if refusals:
            raise refusals.pop()
        return driver

    def cancel(self) -> None:
        self.step_aside()
        self.sampler.stop()

    def listen_until(self, start: Callable[[str | None], Recorder | None]) -> None:
        """`start` gets each mark's name, or None for a count or an environment. It may return the run's recorder."""
        self._start = start
        self._outer, this_thread.recorder = this_thread.recorder, self
        self.listeners = self._outer.listeners if self._outer else ()

    def step_aside(self) -> None:
        if this_thread.recorder is self:
            this_thread.recorder = self._outer

    def in_run(self) -> Recorder:
        return self._start(None) or self

    def enter(self, opener: Opener) -> None:
        Recorder.enter(self._start(opener.name) or self, opener)
