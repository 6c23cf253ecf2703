"""Where a plain loop's batches come from, and what the passes over them mean for validation and for epochs."""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_prof._inert import attribute_of
from lightning_prof.collectors.progress import Length
from lightning_prof.recording.bookmark import Bookmark
from lightning_prof.recording.ledger import Span
from lightning_prof.recording.timeline import Timeline

_MOST_BATCHES_AHEAD = 4096


def _weakly(value: object) -> Callable[[], object]:
    try:
        return weakref.ref(value)
    except TypeError:  # such as a list
        return lambda: None


class LoaderFacts:
    """Stands for a DataLoader, which is not kept, since it owns its workers and its dataset."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.batch_size, self.num_workers = loader.batch_size, loader.num_workers
        self.persistent_workers, self.pin_memory = loader.persistent_workers, loader.pin_memory
        self.batch_sampler = SimpleNamespace(batch_size=attribute_of(loader.batch_sampler, "batch_size"))
        self.sampler = SimpleNamespace(num_replicas=attribute_of(loader.sampler, "num_replicas"))
        self.prefetch_factor = loader.prefetch_factor
        # `tune` notes on a loader where it was made, and one in a `for` statement is gone before its first batch.
        vars(self).update({name: value for name, value in vars(loader).items() if name.startswith("_lightning_prof")})
        self.loader = weakref.ref(loader)
        # Its iterator keeps these two, but not the loader.
        self._collate_fn, self._dataset = _weakly(loader.collate_fn), _weakly(loader.dataset)

    @property
    def dataset(self) -> object:
        loader = self.loader()
        return self._dataset() if loader is None else loader.dataset

    @property
    def collate_fn(self) -> object:
        return self._collate_fn()

    def is_same_loader(self, other: "LoaderFacts | None") -> bool:
        return other is not None and self.loader() is not None and self.loader() is other.loader()


@dataclass(eq=False)
class Source:
    """One pass over a loader, or over an iterable that was given to `steps`."""

    loader: LoaderFacts | None = None
    iterator: int | None = None  # the id of a loader's
    is_explicit: bool = False
    trains: bool = False
    has_ended: bool = False
    batches: int = 0
    # A loop may fetch its training batches under `no_grad`, as a linear probe does. That shows once it has done so
    # in two steps running.
    fetched_without_gradients_at: int | None = None
    trains_without_gradients: bool = False
    # The sizes of batches that no backward pass has used yet. Accelerate and transformers fetch ahead.
    ahead: deque[Span] = field(default_factory=lambda: deque(maxlen=_MOST_BATCHES_AHEAD))

    def use_batch(self, span: Span) -> None:
        """Add the oldest of those to a step."""
        if self.ahead:
            size = self.ahead.popleft()
            span.samples += size.samples
            span.tokens += size.tokens


class LastBatch:
    """Finds where validation ends, which can be after its loader has run out.

    A loader that fetches ahead, as Accelerate's does, runs out before its last batch is used. Validation then lasts
    until the end of the next `no_grad` block.
    """

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._has_block_ended = False  # since the latest batch
        self._is_ahead = False
        self._ran_out: tuple[Bookmark, Span] | None = None

    def batch_fetched(self, source: Source) -> None:
        if source.batches == 2:
            self._is_ahead = not self._has_block_ended
        self._has_block_ended, self._ran_out = False, None

    def loader_ran_out(self, source: Source) -> None:
        if source.batches > 1:
            is_unused = self._is_ahead and self._has_block_ended
        else:
            is_unused = not self._has_block_ended
        if is_unused or not torch.is_grad_enabled():
            self._ran_out = Bookmark(self._timeline.recorder), self._timeline.span

    def block_ended(self) -> None:
        if self._ran_out is not None and self._ran_out[1] is self._timeline.span:
            for path in ("other", "gradient/forward"):
                self._ran_out[0].refile(path, "validation/forward")
        self._has_block_ended, self._ran_out = True, None

    def training_goes_on(self) -> None:
        self._ran_out = None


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
        self._timeline.iteration_unit = "epoch"
        self._timeline.begin_epoch(self.count)
        self.count += 1

    def length(self, steps_done: int) -> Length:
        """The iterations to come are taken to be as long as the last one. A loader is never asked for its length."""
        if not self._iterations_left or not self._epoch_steps:
            return Length()
        in_this_one = max(self._began_at_step + self._epoch_steps - steps_done, 0)
        return Length(in_this_one + (self._iterations_left - 1) * self._epoch_steps, self._epoch_steps)
