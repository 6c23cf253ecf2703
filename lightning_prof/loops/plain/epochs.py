"""Counts a plain loop's epochs: the items of `iterations` or, without that, the passes over the training loader."""

from lightning_prof.collectors.progress.time_left import Length
from lightning_prof.loops.plain.sources import Source
from lightning_prof.recording.timeline import Timeline


class Epochs:
    """Counts epochs: the items of `iterations` or, without that, the passes over the training loader."""

    def __init__(self, timeline: Timeline) -> None:
        self.count = 0
        self.source: Source | None = None  # the latest pass over the training loader
        self._timeline = timeline
        self._has_iterations = False
        self._iterations_left = 0  # the open one included; 0 where that is not known
        self._began_at_step = 0
        self._epoch_steps: int | None = None

    def is_training_loader(self, source: Source) -> bool:
        return (
            self.source is not None and source.loader is not None and source.loader.is_same_loader(self.source.loader)
        )

    def pass_begins(self, source: Source | None) -> None:
        """A pass that trained on nothing, or was only `next(iter(loader))`, leaves its epoch to this one."""
        earlier, self.source = self.source, source
        was_no_epoch = earlier is None or not earlier.trains or (earlier.batches <= 1 and not earlier.is_explicit)
        if not self._has_iterations and not (self.count and was_no_epoch):
            self._timeline.turn_epoch(self.count)
            self.count += 1

    def pass_trains(self, source: Source) -> None:
        """A loader that is made anew for each epoch is known for the training loader only now."""
        if self.source is None or (self.source.has_ended and self.source is not source):
            self.pass_begins(source)

    def pass_is_exhausted(self, source: Source) -> None:
        if source is self.source and not self._has_iterations:
            self._timeline.span.completes_epoch = True

    def iteration_begins(self, left: int) -> None:
        steps_done = self._timeline.steps_done
        self._epoch_steps = steps_done - self._began_at_step if self._has_iterations else None
        self._iterations_left, self._began_at_step = left, steps_done
        if not self._has_iterations:
            self.count = 0
        self._has_iterations = True
        self._timeline.begin_epoch(self.count)
        self.count += 1

    def length(self, steps_done: int) -> Length:
        """The iterations to come are taken to be as long as the last one. A loader is never asked for its length."""
        if not self._iterations_left or not self._epoch_steps:
            return Length()
        in_this_one = max(self._began_at_step + self._epoch_steps - steps_done, 0)
        return Length(in_this_one + (self._iterations_left - 1) * self._epoch_steps, self._epoch_steps)
