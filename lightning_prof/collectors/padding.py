"""Reads how much of a batch is padding from its mask, on a few steps, while the batch is on the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, pstdev
from typing import Any

from lightning_prof._inert import attribute_of, function_of
from lightning_prof._origins import library_of
from lightning_prof.collectors.base import NEVER, Collector, Section
from lightning_prof.recording.ledger import Span
from lightning_prof.recording.timeline import Timeline
from lightning_prof.report.clues import Clues
from lightning_prof.report.schema import Report
from lightning_prof.sampler.places import place_at
from lightning_prof.tensors.batches import Lengths, count_tokens, lengths_in

_LOOKS = 32  # the next look comes after 1/32 of the steps so far
_BATCHES_SEARCHED = 8
_POOLED_LENGTHS = 4096
_BATCHES_IN_A_GROUP = 50  # as many as transformers sorts together
_ONLY_STACKS = ("default_collate", "default_convert", "default_data_collator", "DefaultDataCollator")


@dataclass
class _Look:
    steps: int  # that it stands for
    real: int
    positions: int
    to_the_longest: int  # the positions, if the batch were only as wide as its longest sample


@dataclass
class Padding(Collector):
    job = "reading the batches' masks"

    timeline: Timeline
    loaders: Callable[[], Sequence[Any]]
    counts_own_tokens: bool  # whether `tokens_fn` is given, which may or may not count padding
    _looks: list[_Look] = field(default_factory=list)
    _tokens: list[int] = field(default_factory=list)  # of each batch that was looked at, with a mask or not
    _pool: list[Lengths] = field(default_factory=list)  # one mask of each of the first batches
    _widths: set[int] = field(default_factory=set)
    _clues: Clues = field(default_factory=Clues)
    _misses: int = 0
    _are_counted: bool = True  # whether the masks' positions are those of `tokens_per_s`

    def count_batch(self, batch: Any, span: Span) -> None:
        self.batch_on_host(batch)

    def batch_on_host(self, batch: Any) -> None:
        step = self.timeline.steps_done
        steps = 1 + step // _LOOKS
        self.wake_at = step + steps
        masks = lengths_in(batch)
        positions = sum(mask.width * len(mask.lengths) for mask in masks)
        counted = count_tokens(batch)
        tokens = positions or counted
        if tokens:
            self._tokens.append(tokens)
        else:
            self._misses += 1
            if self._misses >= _BATCHES_SEARCHED and not self._tokens:
                self.wake_at = NEVER
        if not positions:
            return
        if not self._looks:
            self._name_the_collator()
        real = sum(sum(mask.lengths) for mask in masks)
        self._looks.append(_Look(steps, real, positions, sum(max(mask.lengths) * len(mask.lengths) for mask in masks)))
        self._are_counted &= positions == counted
        most_padded = max(masks, key=lambda mask: mask.width * len(mask.lengths) - sum(mask.lengths))
        self._widths.add(most_padded.width)
        if len(self._pool) * len(most_padded.lengths) < _POOLED_LENGTHS:
            self._pool.append(most_padded)

    def _name_the_collator(self) -> None:
        loader = next(iter(self.loaders()), None)
        collator = attribute_of(loader, "collate_fn")
        collator = attribute_of(collator, "data_collator") or collator  # transformers wraps it, to drop columns
        function = function_of(collator)
        if function is None:
            return
        clues = self._clues
        clues.collator = type(collator).__name__ if function.__name__ == "__call__" else function.__name__
        if clues.collator in _ONLY_STACKS:
            clues.collator, clues.dataset_pads = "", True
            function = function_of(attribute_of(type(attribute_of(loader, "dataset")), "__getitem__"))
        elif attribute_of(collator, "padding") == "max_length":
            clues.padding_setting = 'padding="max_length"'
        if function is not None and library_of(function.__code__.co_filename) is None:
            place = place_at(function.__code__.co_filename, function.__code__.co_firstlineno, function.__name__)
            clues.padding_file, clues.padding_line, clues.padding_function = place.file, place.line, place.function

    def section(self, times: Report) -> Section:
        looks, tokens, clues = list(self._looks), list(self._tokens), Clues(**vars(self._clues))
        if len(tokens) > 1:
            clues.spread_of_tokens = pstdev(tokens) / fmean(tokens)
        if not looks or self.failed:
            return clues.as_section()
        real = sum(look.steps * look.real for look in looks)
        positions = sum(look.steps * look.positions for look in looks)
        clues.padding_past_the_longest = 1 - sum(look.steps * look.to_the_longest for look in looks) / positions
        clues.padding_when_grouped = _padding_when_grouped(list(self._pool))
        clues.mean_length = fmean(length for mask in list(self._pool) for length in mask.lengths)
        if len(self._widths) == 1 and len(looks) > 1:
            clues.fixed_width = next(iter(self._widths))
        per_s = None
        if times.steps.tokens_per_s and self._are_counted and not self.counts_own_tokens:
            per_s = times.steps.tokens_per_s * real / positions
        elif times.steps.mean_s:
            per_s = real / sum(look.steps for look in looks) / times.steps.mean_s
        return {"steps.padding_share": 1 - real / positions, "steps.real_tokens_per_s": per_s, **clues.as_section()}


def _padding_when_grouped(masks: Sequence[Lengths]) -> float:
    """The share of padding that would be left, if batches of the same size were made of samples of like length."""
    size = max(len(mask.lengths) for mask in masks)
    real = positions = 0
    for first in range(0, len(masks), _BATCHES_IN_A_GROUP):
        lengths = sorted(length for mask in masks[first : first + _BATCHES_IN_A_GROUP] for length in mask.lengths)
        real += sum(lengths)
        for start in range(0, len(lengths), size):
            batch = lengths[start : start + size]
            positions += batch[-1] * len(batch)
    return 1 - real / positions if positions else 0.0
