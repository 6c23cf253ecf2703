"""What a run has from before it was made: when start-up began, and the samples taken since."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from lightning_prof._errors import Guard
from lightning_prof.engine.options import Options
from lightning_prof.sampler.thread import JOB, Sampler


class HeadStart:
    """Whoever makes one either hands it to a `Run`, or calls `sampler.stop`."""

    def __init__(self, began: float, requested: Sequence[Options], entry_functions: Collection[str] = ()) -> None:
        self.began = began
        self.guard = Guard()
        self.sampler = Sampler(self.guard, entry_functions)
        if all(one.sample_stacks is not False for one in requested):
            self.guard.call(JOB, self.sampler.start)

    @contextmanager
    def stopped_on_error(self) -> Iterator["HeadStart"]:
        """For the block that makes the run, which bad options can end."""
        try:
            yield self
        except BaseException:
            self.sampler.stop()
            raise
