"""The memory of inference and of a training step, and from their slopes the largest batch that should fit."""

from contextlib import suppress
from typing import Any, NamedTuple

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_prof.callbacks.first_batch import FirstBatchTool
from lightning_prof.callbacks.holdings import ByteCount
from lightning_prof.callbacks.memory_census import Census
from lightning_prof.callbacks.rehearsal import STEP_METHOD, rehearse, why_no_rehearsal
from lightning_prof.callbacks.session import Session
from lightning_prof.report.schema import Report
from lightning_prof.tensors.batches import find_sample_axis, full_batch_size
from lightning_prof.tensors.copies import copy_batch
from lightning_prof.tensors.storages import LiveBytes

_USABLE_HEADROOM = 0.9  # the rest is left to fragmentation


class _Levels(LiveBytes):
    """Notes the live bytes after each operator."""

    def __init__(self) -> None:
        super().__init__()
        self.levels: list[int] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self.levels.append(self.current)
        return result


class _Stretch(NamedTuple):
    """Forward, or from a backward on: bytes above what was held before the pass, the batch included."""

    peak: int
    levels: list[int]


class BatchFit(FirstBatchTool):
    job = "measure_phases (the extra passes)"

    def __init__(self, session: Session, census: Census) -> None:
        super().__init__(session)
        self._census = census
        self._size = 0
        self._inference: int | None = None
        self._peaks: list[int] = []
        self._lines: list[tuple[int, int, float]] = []  # a stretch, bytes at some point of it, and bytes a sample

    def use(self, batch: Any) -> None:
        self._axis = find_sample_axis(batch, full_batch_size(self.session.probe.loaders()))
        count_samples = self._axis.count_samples
        self._size = size = count_samples(batch)
        if not size or why_no_rehearsal(self.session):
            return
        other_size = size + 1 if size <= 2 else max(size // 2, 2)  # batch norm refuses a single sample
        own = self._measure(batch, size)
        self._peaks = [stretch.peak for stretch in own]
        if count_samples(self._resized(batch, other_size)) != other_size:  # strings, ragged lists or graphs
            return
        other = self._measure(batch, other_size)
        # Each point of a step is linear in batch size, but which is the highest changes: weights' gradients set the
        # peak of a small batch, and activations that of a large one.
        for index, (here, there) in enumerate(zip(own, other, strict=False)):
            points = [(here.peak, there.peak)]
            points += zip(here.levels, there.levels, strict=True) if len(here.levels) == len(there.levels) else ()
            self._lines += [(index, level, (level - at) / (size - other_size)) for level, at in set(points)]
        self._inference = max(stretch.peak for stretch in self._measure_inference(batch))

    def _resized(self, batch: Any, size: int) -> Any:
        return apply_to_collection(copy_batch(batch), Tensor, self._axis.resized, self._size, size, allow_frozen=True)

    def _measure_inference(self, batch: Any) -> list[_Stretch]:
        own = STEP_METHOD[self.session.stage]
        for method in ("predict_step", "validation_step", "test_step") if self.session.stage == "fit" else ():
            if self.session.probe.module_overrides(method):
                with suppress(Exception):  # it may expect batches of another form
                    return self._measure(batch, 1, method)
        return self._measure(batch, 1, own)

    def _measure(self, batch: Any, size: int, inference: str | None = None) -> list[_Stretch]:
        gauge, stretches = self._census.gauge, []
        batch = self._resized(batch, size)
        tensors: list[Tensor] = []
        apply_to_collection(batch, Tensor, tensors.append, allow_frozen=True)
        batch_bytes = ByteCount().of(tensors)
        live = _Levels()
        with rehearse(self.session) as rehearsal, live:
            if gauge.cuda is not None:
                gauge.reset_device_peak(keep=False)
            before = gauge.cuda.memory().allocated if gauge.cuda else 0

            def end_stretch() -> None:
                # The allocator also sees kernels' workspaces.
                allocated = gauge.reset_device_peak(keep=False) - before if gauge.cuda else 0
                levels, live.levels = [batch_bytes + level for level in live.levels], []
                stretches.append(_Stretch(batch_bytes + max(live.peak, allocated), levels))
                live.reset_peak()

            rehearsal.on_backward = end_stretch
            if inference is None:
                rehearsal.step(batch)
            else:
                rehearsal.infer(batch, inference)
            end_stretch()
        return stretches

    def describe(self, report: Report) -> None:
        memory = report.memory
        if memory is None:
            return
        weights = (memory.parameter_bytes or 0) + (memory.buffer_bytes or 0)
        if self._inference is not None:
            memory.inference_peak_bytes = weights + self._inference
        if not self._peaks:
            reason = why_no_rehearsal(self.session) or "no batch of tensors could be run again"
            report.unmeasured["memory.max_batch_size"] = reason
            return
        accumulating = (report.settings.accumulate_grad_batches or 1) > 1

        def held_through(stretch: int) -> int:
            # The last step's gradients are alive during forward, and during backward too when they accumulate.
            old_gradients = (memory.gradient_bytes or 0) if stretch == 0 or accumulating else 0
            return weights + (memory.optimizer_bytes or 0) + old_gradients

        peaks = [held_through(stretch) + peak for stretch, peak in enumerate(self._peaks)]
        training = max(*peaks, memory.phases.get("gradient/optimizer", 0))
        memory.batch_size = self._size
        memory.training_peak_bytes = training if self.session.stage == "fit" else None
        limit = training + _USABLE_HEADROOM * (memory.headroom_bytes or 0)
        more = [(limit - held_through(stretch) - level) / slope for stretch, level, slope in self._lines if slope > 0]
        if more:
            memory.max_batch_size = max(int(self._size + min(more)), 0)
        elif not self._lines:
            report.unmeasured["memory.max_batch_size"] = "the batch could not be run at another size"
