"""Where a plain loop's batches come from."""

import weakref
from collections import deque
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from torch.utils.data import DataLoader

from lightning_prof.recording.ledger import Span

_MOST_BATCHES_AHEAD = 4096


class LoaderFacts:
    """Stands for a DataLoader, which is not kept, since it owns its workers and its dataset."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.batch_size, self.num_workers = loader.batch_size, loader.num_workers
        self.persistent_workers, self.pin_memory = loader.persistent_workers, loader.pin_memory
        self.batch_sampler = SimpleNamespace(batch_size=getattr(loader.batch_sampler, "batch_size", None))
        self.sampler = SimpleNamespace(num_replicas=getattr(loader.sampler, "num_replicas", None))
        self.loader = weakref.ref(loader)

    @property
    def dataset(self) -> object:
        return getattr(self.loader(), "dataset", None)

    def is_same_loader(self, other: "LoaderFacts | None") -> bool:
        return other is not None and self.loader() is not None and self.loader() is other.loader()


@dataclass(eq=False)
class Source:
    """One pass over a loader, or over an iterable that was given to `steps`."""

    loader: LoaderFacts | None = None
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
