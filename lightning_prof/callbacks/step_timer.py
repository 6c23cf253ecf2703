"""Step times and throughput."""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_prof.callbacks.base import ProfilerCallback
from lightning_prof.callbacks.flops import FlopCounter, Utilization
from lightning_prof.callbacks.options import check_flags, require
from lightning_prof.callbacks.session import Session
from lightning_prof.callbacks.tool import NEVER, Tool
from lightning_prof.recording.ledger import Work
from lightning_prof.report.schema import Report
from lightning_prof.tensors.batches import count_samples, count_tokens, find_sample_axis, full_batch_size

_BATCHES_SEARCHED_FOR_TOKENS = 8


class StepTimer(ProfilerCallback):
    """Reports step times, samples/s, tokens/s, FLOP/s and MFU.

    Args:
        batch_size_fn: Gives the number of samples in a batch. By default, the first dimension of its first tensor.
        tokens_fn: Gives the number of tokens in a batch. By default, the elements of its `input_ids`.
        count_flops: Count a step's FLOPs, in one extra pass. A module's own `flops_per_batch` is used without this.
        peak_flops: One device's peak FLOP/s, for MFU. By default it is looked up by the GPU's name and the precision.
        dirpath: The folder for the report. Like the next two options, it is shared by all the profiler's callbacks.
        warmup_steps: How many first steps stay out of the statistics; 3 when unset.
        sync_device: Wait for the device at each phase boundary.

    Example::

        Trainer(callbacks=[StepTimer(tokens_fn=lambda batch: batch[0].numel())])
    """

    def __init__(
        self,
        *,
        batch_size_fn: Callable[[Any], int] | None = None,
        tokens_fn: Callable[[Any], int] | None = None,
        count_flops: bool = False,
        peak_flops: float | None = None,
        dirpath: str | Path | None = None,
        warmup_steps: int | None = None,
        sync_device: bool | None = None,
    ) -> None:
        super().__init__(dirpath=dirpath, warmup_steps=warmup_steps, sync_device=sync_device)
        for name, function in (("batch_size_fn", batch_size_fn), ("tokens_fn", tokens_fn)):
            require(self, name, function, function is None or callable(function), "a function of the batch")
        check_flags(self, count_flops=count_flops)
        is_rate = isinstance(peak_flops, int | float) and not isinstance(peak_flops, bool) and 0 < peak_flops < math.inf
        require(self, "peak_flops", peak_flops, peak_flops is None or is_rate, "a number above 0, such as 312e12")
        self.count_flops = count_flops
        self.peak_flops = peak_flops
        self.batch_size_fn = batch_size_fn
        self.tokens_fn = tokens_fn

    def _tools(self, session: Session) -> list[Tool]:
        counts = [_SampleCount(session, self.batch_size_fn), _TokenCount(session, self.tokens_fn)]
        flops = [FlopCounter(session)] if self.count_flops else []
        return [*counts, *flops, Utilization(session, self.peak_flops), _StepMetrics(session)]


def _whole(count: Any) -> int:
    whole = round(count) if isinstance(count, float) else operator.index(count)
    if whole < 0:
        raise ValueError(f"it returned {whole}, and a count cannot be negative")
    return whole


class _SampleCount(Tool):
    def __init__(self, session: Session, count: Callable[[Any], int] | None) -> None:
        super().__init__(session)
        self.job = "batch_size_fn" if count else "counting samples"
        self._count = count or count_samples
        self._most = math.inf if count else 0  # a count above this is checked against the loader's batch size

    def batch_done(self, batch: Any) -> None:
        if batch is None:
            return
        first = batch[0] if type(batch) is list and batch else batch
        if self._count is count_samples and type(first) is Tensor and (shape := first.shape):  # needs no search
            count = shape[0]
        else:
            count = _whole(self._count(batch))
        self.session.span.samples = count if count <= self._most else self._checked_count(batch)

    def _checked_count(self, batch: Any) -> int:
        loaders = self.session.probe.loaders()
        expected = full_batch_size(loaders)
        self._count = find_sample_axis(batch, expected).count_samples
        count = self._count(batch)
        if expected is None:
            self._most = math.inf
        elif count == expected or (count < expected and getattr(loaders[0], "batch_size", None) is None):
            self._most = expected  # a batch sampler may give a short batch at any time
        else:
            self._most = math.inf
            self.session.guard.warn(
                "batch size",
                f"samples/s counts {count} samples in a batch, but the loader has batch_size={expected}. "
                "Pass batch_size_fn to say which is meant.",
            )
        return count

    def describe(self, report: Report) -> None:
        if self.job in self.session.guard.warnings:  # a count of some steps, over the time of all, would be wrong
            report.steps.samples_per_s = report.steps.samples_per_step = None
            report.blocks = [replace(block, samples=0) for block in report.blocks]
            report.iterations.blocks = [replace(block, samples=0) for block in report.iterations.blocks]
            report.unmeasured["steps.samples_per_s"] = f"{self.job} failed"
        elif report.steps.mean_s and report.steps.samples_per_s is None:
            report.unmeasured["steps.samples_per_s"] = "the batches hold no tensor to count; pass batch_size_fn"


class _TokenCount(Tool):
    def __init__(self, session: Session, count: Callable[[Any], int] | None) -> None:
        super().__init__(session)
        self.job = "tokens_fn" if count else "counting tokens"
        self._count = count or count_tokens
        self._has_tokens = count is not None

    def batch_done(self, batch: Any) -> None:
        session = self.session
        if batch is not None:
            session.span.tokens = _whole(self._count(batch))
            self._has_tokens |= session.span.tokens > 0
        if not self._has_tokens and session.steps_done >= _BATCHES_SEARCHED_FOR_TOKENS:
            self.sleep_until(NEVER)

    def describe(self, report: Report) -> None:
        if self.job in self.session.guard.warnings:
            report.steps.tokens_per_s = None
            report.unmeasured["steps.tokens_per_s"] = f"{self.job} failed"
        elif report.steps.mean_s and report.steps.tokens_per_s is None:
            report.unmeasured["steps.tokens_per_s"] = "the batches have no input_ids; pass tokens_fn"


class _StepMetrics(Tool):
    job = "logging step times"

    def start(self) -> None:
        self._timed, self._untimed = Work(), Work()

    def add_metrics(self, metrics: dict[str, float]) -> None:
        ledger = self.session.ledger
        timed, untimed = ledger.timed.since(self._timed), ledger.untimed.since(self._untimed)
        self._timed, self._untimed = ledger.timed.copy(), ledger.untimed.copy()
        work = timed if timed.steps else untimed
        if not work.steps:
            return  # the device has not finished a step since the last call
        metrics["prof/step_time_s"] = work.step_s / work.steps
        for name, count in (("prof/samples_per_s", work.samples), ("prof/tokens_per_s", work.tokens)):
            if count and work.step_s:
                metrics[name] = count * self.session.trainer.world_size / work.step_s
