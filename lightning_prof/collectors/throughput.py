"""Counts the samples and tokens of each batch."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from lightning_prof._errors import Guard
from lightning_prof.collectors.base import NEVER, Collector, Section
from lightning_prof.recording.ledger import Span
from lightning_prof.report.schema import Report
from lightning_prof.tensors.batches import (
    count_samples,
    count_tokens,
    find_sample_axis,
    full_batch_size,
    stated_batch_size,
)

_BATCHES_SEARCHED_FOR_TOKENS = 8
_ROWS_OF_A_PAIR = 2  # preference tuning puts the chosen and the rejected texts in one tensor


def _whole(count: Any) -> int:
    whole = round(count) if isinstance(count, float) else operator.index(count)
    if whole < 0:
        raise ValueError(f"it returned {whole}, and a count cannot be negative")
    return whole


class SampleCount(Collector):
    def __init__(self, count: Callable[[Any], int] | None, loaders: Callable[[], Sequence[Any]], guard: Guard) -> None:
        self.job = "batch_size_fn" if count else "counting samples"
        self._count: Callable[[Any], int] = (lambda batch: _whole(count(batch))) if count else count_samples
        self._loaders, self._guard = loaders, guard
        self._rows_each = 1
        self._most = math.inf if count else 0  # a count above this is checked against the loader's batch size

    def count_batch(self, batch: Any, span: Span) -> None:
        count, odd_rows = divmod(self._count(batch), self._rows_each)
        span.samples = count if count <= self._most and not odd_rows else self._checked_count(batch)

    def _checked_count(self, batch: Any) -> int:
        loaders = self._loaders()
        expected = stated_batch_size(loaders)
        is_short = expected is not None and 0 < count_samples(batch) < expected
        if is_short and find_sample_axis(batch, expected).count_samples(batch) == expected:
            # Either time comes first, or this is a small dataset's only batch. Only its length can tell.
            expected = full_batch_size(loaders)
        self._count = find_sample_axis(batch, expected).count_samples
        is_first = not self._most
        count, self._most, self._rows_each = self._count(batch), math.inf, 1
        if expected is None:
            return count
        if is_first and count == _ROWS_OF_A_PAIR * expected and count_tokens(batch):
            count, self._rows_each = expected, _ROWS_OF_A_PAIR
        if count <= expected:
            self._most = expected  # the batch may be the dataset's only one, or a batch sampler's short one
        else:
            self._guard.warn(
                "batch size",
                f"samples/s counts {count} samples in a batch, but the loader has batch_size={expected}. "
                "Pass batch_size_fn to say which is meant.",
            )
        return count

    def section(self, times: Report) -> Section:
        if self.failed:  # a count of some steps, over the time of all, would be wrong
            return {
                "steps.samples_per_s": None,
                "steps.samples_per_step": None,
                "blocks": [replace(block, samples=0) for block in times.blocks],
                "iterations.blocks": [replace(block, samples=0) for block in times.iterations.blocks],
                "unmeasured": {"steps.samples_per_s": f"{self.job} failed"},
            }
        if not times.steps.mean_s or times.steps.samples_per_s is not None:
            return {}
        reason = "the batches hold no tensor to count; pass batch_size_fn"
        if not self._most:
            reason = "the training thread takes no batches from a DataLoader; give them to profile()'s steps"
        return {"unmeasured": {"steps.samples_per_s": reason}}


class TokenCount(Collector):
    def __init__(self, count: Callable[[Any], int] | None) -> None:
        self.job = "tokens_fn" if count else "counting tokens"
        self._count = count or count_tokens
        self._searches_left = math.inf if count else _BATCHES_SEARCHED_FOR_TOKENS

    def count_batch(self, batch: Any, span: Span) -> None:
        span.tokens = _whole(self._count(batch))
        self._searches_left = math.inf if span.tokens else self._searches_left - 1
        if not self._searches_left:
            self.wake_at = NEVER

    def section(self, times: Report) -> Section:
        if self.failed:
            return {"steps.tokens_per_s": None, "unmeasured": {"steps.tokens_per_s": f"{self.job} failed"}}
        if times.steps.mean_s and times.steps.tokens_per_s is None:
            return {"unmeasured": {"steps.tokens_per_s": "the batches have no input_ids; pass tokens_fn"}}
        return {}
