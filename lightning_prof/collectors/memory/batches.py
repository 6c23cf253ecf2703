"""Remembers the shapes of recent batches, and sees whether the program lets go of old ones."""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from lightning_prof._secrets import masked_text
from lightning_prof.collectors.base import Collector
from lightning_prof.collectors.memory.leaks import KERNELS_KEPT
from lightning_prof.recording.timeline import Timeline
from lightning_prof.report.memory import BatchShapes, Holder
from lightning_prof.sampler.places import calling_place
from lightning_prof.tensors.batches import arrays_in, bytes_of_array, shape_of_array, shapes_in

_REMEMBERED = 256
_SHAPES_SHOWN = 3
_LONGEST_KEY = 40
_PROBES = 2


class _Batch(NamedTuple):
    elements: int
    shapes: list[tuple[int, ...]]
    names: list[str]


class _Probe(NamedTuple):
    array: weakref.ref[Any]
    bytes: int


@dataclass
class BatchWatch(Collector):
    job = "MemoryAudit"

    timeline: Timeline
    user_paths: Callable[[], tuple[str, ...]]
    sizes: set[int] = field(default_factory=set)  # the first different ones, in elements
    _recent: deque[_Batch] = field(default_factory=lambda: deque(maxlen=_REMEMBERED))
    _largest_forgotten: int = 0
    _fetches: int = 0
    _latest_step: int = 0
    _since_that_step: int = 0
    _fetched_together: int | None = None  # with several loaders, or where a loop fetches all that an update needs
    _probes: deque[_Probe] = field(default_factory=lambda: deque(maxlen=_PROBES))
    _kept: Holder | None = None

    def batch_fetched(self, batch: Any) -> None:
        (shapes, keys), recent = shapes_in(batch), self._recent
        if not shapes:
            return
        if len(recent) == _REMEMBERED and recent[0].elements > self._largest_forgotten:
            self._largest_forgotten = recent[0].elements
        if recent and recent[-1].shapes == shapes:
            recent.append(recent[-1])
        else:
            recent.append(_Batch(sum(map(prod, shapes)), shapes, _names_of(shapes, keys)))
            if len(self.sizes) < KERNELS_KEPT:
                self.sizes.add(recent[-1].elements)
        if self.timeline.steps_done != self._latest_step:
            if 0 < self._since_that_step < (self._fetched_together or _REMEMBERED):
                self._fetched_together = self._since_that_step
            self._latest_step, self._since_that_step = self.timeline.steps_done, 0
        self._since_that_step += 1
        self._fetches += 1
        if self._fetches.bit_count() == 1:
            self._probe([array for _, array in arrays_in(batch)])

    def _probe(self, arrays: list[Any]) -> None:
        """See whether the batches of the latest probes are still alive, and watch this one."""
        self._kept = None
        if len(self._probes) == _PROBES and all(probe.array() is not None for probe in self._probes):
            held = self._fetches * min(probe.bytes for probe in self._probes)
            self._kept = Holder("the loader's earlier batches", held, self._fetches, kind="batches")
            self._kept.step, self._kept.place = self.timeline.steps_done, calling_place(self.user_paths())
        largest = max(arrays, key=lambda array: prod(shape_of_array(array)))
        self._probes.append(_Probe(weakref.ref(largest), bytes_of_array(largest)))

    def kept_batches(self, growth_bytes_per_step: float) -> Holder | None:
        """The batches themselves, if they stay alive and explain that growth.

        An iterator in a `for` statement has no name, so no search from the program's variables can find it.
        """
        kept = self._kept
        if kept is None or not kept.step:
            return None
        return kept if growth_bytes_per_step / 2 <= kept.bytes / kept.step <= 2 * growth_bytes_per_step else None

    def shapes(self) -> BatchShapes | None:
        """The batch in use is the largest of the latest few, as a loop can be one fetch ahead of its work."""
        recent = list(self._recent)
        if not recent:
            return None
        in_use = min((self._fetched_together or 1) + 1, max(len(recent) - 1, 1))
        latest = max(reversed(recent[-in_use:]), key=lambda batch: batch.elements)
        result = BatchShapes(_named(latest))
        earlier = sorted(recent[:-in_use], key=lambda batch: batch.elements)
        if earlier and earlier[len(earlier) // 2].elements:
            usual = earlier[len(earlier) // 2]
            result.usual, result.over_usual = _named(usual), latest.elements / usual.elements
            result.over_largest = latest.elements / max(earlier[-1].elements, self._largest_forgotten)
        return result


def _names_of(shapes: list[tuple[int, ...]], keys: Sequence[object]) -> list[str]:
    """Each array's key if that is text, or else its position."""
    names = [str(position) for position in range(len(shapes))]
    for position, key in enumerate(keys):
        if type(key) is str and key not in names:
            names[position] = key
    return names


def _named(batch: _Batch) -> dict[str, list[int]]:
    """The largest shapes."""
    largest = sorted(zip(batch.names, batch.shapes, strict=True), key=lambda entry: -prod(entry[1]))[:_SHAPES_SHOWN]
    return {masked_text(key, limit=_LONGEST_KEY): list(shape) for key, shape in largest}
