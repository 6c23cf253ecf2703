"""Finds where validation ends, which can be after its loader has run out.

A loader that fetches ahead, as Accelerate's does, runs out before its last batch is used. Validation then lasts until
the end of the next `no_grad` block.
"""

import torch

from lightning_prof.loops.plain.sources import Source
from lightning_prof.recording.bookmark import Bookmark
from lightning_prof.recording.ledger import Span
from lightning_prof.recording.timeline import Timeline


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
