"""FLOPs a step, FLOP/s and model FLOPs utilization."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from lightning_prof._errors import Guard
from lightning_prof._phases import STAGE_PHASE
from lightning_prof.collectors.base import Collector, Model, Section
from lightning_prof.collectors.extra_pass import Replay
from lightning_prof.hardware.device import fp32_mode
from lightning_prof.hardware.gpus import peak_flops
from lightning_prof.recording.ledger import Span
from lightning_prof.recording.marks import automatic_phase, this_thread
from lightning_prof.recording.recorder import Recorder
from lightning_prof.recording.timeline import Timeline
from lightning_prof.report.schema import Report
from lightning_prof.report.system import System
from lightning_prof.report.times import Steps
from lightning_prof.tensors.copies import copy_batch
from lightning_prof.tensors.flops import FlopCount

_MOST_SPREAD = 2  # between the times of steps that do the same work


def _declared_flops(model: Model) -> float | None:
    """The modules' `flops_per_batch`, as Lightning's ThroughputMonitor reads it."""
    declared = [getattr(module, "flops_per_batch", None) for module in model.modules()]
    known = [float(flops) for flops in declared if flops is not None]
    return sum(known) if known else None


@contextmanager
def _following_marks(timeline: Timeline) -> Iterator[Recorder]:
    """A recorder for the extra pass alone, whose times are never read."""
    stage = timeline.recorder.tree.stage
    recorder = Recorder(timeline.recorder.clock, Guard(is_silent=True), stage)
    recorder.enter(automatic_phase(STAGE_PHASE[stage]))
    outer, this_thread.recorder = this_thread.recorder, recorder
    try:
        yield recorder
    finally:
        this_thread.recorder = outer


class _StepFlops(FlopCount):
    """Leaves out rollouts and all else whose time is not step time, since the count is divided by that."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def count(self, *call: Any) -> int:
        return super().count(*call) if self._recorder.tree.in_step[self._recorder.current.index] else 0


@dataclass
class CountedStep:
    """A step that was looked at closely. Later batches may be larger or smaller than its own."""

    span: Span = field(default_factory=Span)
    samples: Collector = field(default_factory=Collector)  # these two count each batch
    tokens: Collector = field(default_factory=Collector)

    def per_s(self, steps: Steps) -> float:
        """How many steps of its size the timed steps did in a second."""
        return self._per_s_by_size(steps) or (1 / steps.mean_s if steps.mean_s else 0.0)

    def stands_for(self, steps: Steps) -> bool:
        """Where steps have no size, only their times can show that they are alike, as whole episodes are not."""
        if self._per_s_by_size(steps) or not (steps.min_s and steps.p50_s and steps.p90_s):
            return True
        return max(steps.p50_s / steps.min_s, steps.p90_s / steps.p50_s) <= _MOST_SPREAD

    def _per_s_by_size(self, steps: Steps) -> float | None:
        if self.span.tokens and steps.tokens_per_s and not self.tokens.failed:
            return steps.tokens_per_s / self.span.tokens
        if self.span.samples and steps.samples_per_s and not self.samples.failed:
            return steps.samples_per_s / self.span.samples
        return None


class FlopsOfAStep(NamedTuple):
    total: int
    uncounted: set[str]  # the heavy operators that have no formula
    step: CountedStep


class FlopSource(Protocol):
    def flops(self) -> FlopsOfAStep | None: ...

    def why_no_flops(self) -> str: ...


@dataclass
class FlopCounter(Collector):
    """Counts the first step's FLOPs in an extra pass, unless the module declares them."""

    job = "count_flops"

    timeline: Timeline
    replay: Replay
    model: Model
    counted_step: Callable[[Span], CountedStep]
    _flops: FlopsOfAStep | None = None

    def first_batch(self, batch: Any) -> None:
        if _declared_flops(self.model) is not None:
            return
        batch = copy_batch(batch)
        with (
            self.replay.extra_pass() as extra,
            _following_marks(self.timeline) as recorder,
            _StepFlops(recorder) as count,
        ):
            extra.step(batch)
        self._flops = FlopsOfAStep(count.total, count.uncounted, self.counted_step(self.timeline.span))

    def flops(self) -> FlopsOfAStep | None:
        return self._flops

    def why_no_flops(self) -> str:
        failure = "the extra pass failed" if self.failed else "no batch was run"
        return f"{self.replay.why_not() or self.why_skipped or failure}; set flops_per_batch on the module"


@dataclass
class Utilization(Collector):
    """Gives the FLOPs of a step, FLOP/s and MFU."""

    job = "working out FLOP/s"

    model: Model
    given_peak: float | None
    system: Callable[[], System] = System
    counter: FlopSource | None = None  # the extra pass, which sees more than the record does
    record: FlopSource | None = None

    def section(self, times: Report) -> Section:
        flops = _declared_flops(self.model)
        steps_per_s = 1 / times.steps.mean_s if times.steps.mean_s else None
        section: Section = {}
        counted = (self.counter and self.counter.flops()) or (self.record and self.record.flops())
        if flops is None and counted:
            if not counted.step.stands_for(times.steps):
                reason = "the steps' times differ widely, and they have no samples to scale one step's FLOPs by"
                return {"unmeasured": {"steps.flops_per_step": reason, "steps.mfu": reason}}
            flops = float(counted.total)
            steps_per_s = counted.step.per_s(times.steps) or None
            section["steps.uncounted_operators"] = sorted(counted.uncounted)
        if flops is None:
            unmeasured = {"steps.flops_per_step": self.counter.why_no_flops()} if self.counter else {}
            reason = self.record.why_no_flops() if self.record and not self.counter else "FLOPs were not counted"
            return {"unmeasured": unmeasured | {"steps.mfu": reason}}
        section["steps.flops_per_step"] = flops
        peak = self.given_peak or self._peak_of_the_gpu()
        if peak is None:
            section["unmeasured"] = {"steps.mfu": "this device's peak at this precision is not known; pass peak_flops"}
        if steps_per_s is not None:
            section["steps.flops_per_s"] = flops * steps_per_s
            section["steps.mfu"] = None if peak is None else flops * steps_per_s / peak
        return section

    def _peak_of_the_gpu(self) -> float | None:
        system = self.system()
        if system.gpu_name is None:
            return None
        kind = self._matmul_type(str(system.precision))
        peak = peak_flops(system.gpu_name, kind)
        if peak is None and kind == "tf32":  # a GPU that lacks it computes in fp32
            return peak_flops(system.gpu_name, "fp32")
        return peak

    def _matmul_type(self, precision: str) -> str:
        weights = str(next((parameter.dtype for parameter in self.model.parameters()), None))
        if precision.startswith("bf16") or weights == "torch.bfloat16":
            return "bf16"
        if precision.startswith("16") or weights == "torch.float16":
            return "fp16"
        if not precision.startswith("32"):
            return precision
        return "fp32" if fp32_mode(self.model.modules()) == "fp32" else "tf32"
