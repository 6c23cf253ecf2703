"""Times garbage collections. A sampler may miss them, since on a busy machine it may not run until one is over."""

import gc
from collections.abc import Callable


class CollectionTimer:
    def __init__(self, clock: Callable[[], float], ended: Callable[[float], None]) -> None:
        """`ended` gets the seconds of each collection, on the thread that made it."""
        self._clock, self._ended = clock, ended
        self._began: float | None = None

    def start(self) -> None:
        # The sampler knows a collection by seeing the thread in this callback, and only the first is sure to be seen.
        gc.callbacks.insert(0, self._on_collection)

    def stop(self) -> None:
        if self._on_collection in gc.callbacks:
            gc.callbacks.remove(self._on_collection)

    def _on_collection(self, moment: str, info: dict[str, int]) -> None:
        if moment == "start":
            self._began = self._clock()
        elif self._began is not None:
            self._ended(self._clock() - self._began)
