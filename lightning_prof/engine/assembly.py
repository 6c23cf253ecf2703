"""Makes the collectors that a plan asks for, and gives each what it needs."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from importlib.util import find_spec

import torch.distributed as distributed

from lightning_prof._errors import Guard
from lightning_prof._switches import switch
from lightning_prof.collectors.base import Collector
from lightning_prof.collectors.captures.call_graph import CallGraphCollector
from lightning_prof.collectors.captures.nvtx import NvtxCollector, PhaseRanges
from lightning_prof.collectors.captures.torch_profiler import ProfilerSlot
from lightning_prof.collectors.captures.trace import TraceCollector
from lightning_prof.collectors.captures.window import Window, WindowCollector
from lightning_prof.collectors.counts import Counts
from lightning_prof.collectors.cpu import CpuWatch
from lightning_prof.collectors.datasets import DatasetWatch
from lightning_prof.collectors.debugging import DebugSettings
from lightning_prof.collectors.distributed.waits import RankWaits
from lightning_prof.collectors.extra_pass import FirstBatch
from lightning_prof.collectors.flops import FlopCounter, Utilization
from lightning_prof.collectors.gpu import GpuWatch
from lightning_prof.collectors.interpreter import GarbageCollections, Recompiles
from lightning_prof.collectors.lines.collector import Lines
from lightning_prof.collectors.memory.autotuning import Autotuning
from lightning_prof.collectors.memory.breakdown import BackwardReadings, MemoryBreakdown
from lightning_prof.collectors.memory.max_batch import MaxBatchSearch
from lightning_prof.collectors.memory.phase_peaks import PhasePeaks
from lightning_prof.collectors.memory.snapshot import MemorySnapshot
from lightning_prof.collectors.methods import MarkedMethods
from lightning_prof.collectors.metrics import PhaseMetrics, StepMetrics
from lightning_prof.collectors.progress.time_left import TimeLeft
from lightning_prof.collectors.rollouts import RolloutWatch
from lightning_prof.collectors.system import SystemFacts
from lightning_prof.collectors.throughput import SampleCount, TokenCount
from lightning_prof.engine.loop import Loop
from lightning_prof.engine.options import DEFAULT_WINDOW_STEPS, Options
from lightning_prof.engine.plan import Plan
from lightning_prof.hardware.device import CudaDevice, Device
from lightning_prof.recording.counters import Counters
from lightning_prof.recording.timeline import Timeline
from lightning_prof.report.requests import CaptureRequest
from lightning_prof.sampler.thread import Sampler

_TRACE_OPTIONS = ("record_shapes", "with_stack", "with_flops", "profile_memory")
_LONGEST_ACCUMULATION = 16  # assumed until a loop's first update shows its own


@dataclass
class Assembly:
    plan: Plan
    loop: Loop
    timeline: Timeline
    device: Device
    guard: Guard
    sampler: Sampler
    facts: SystemFacts
    save: Callable[[str, str, bytes], str | None]

    def __post_init__(self) -> None:
        self._slot, self._ranges = ProfilerSlot(self.loop.own_profiler), PhaseRanges(self.timeline)

    def collectors(self) -> Iterator[Collector]:
        plan, timeline = self.plan, self.timeline
        audit = plan.part("MemoryAudit")
        owners = (self.loop, self.loop.home, self.loop.predictions)
        memory = MemoryBreakdown(timeline, self.device, self.loop.device.type, *owners) if audit else None
        yield self._ranges
        if self.loop.ranks.world_size > 1 and distributed.is_available():
            yield RankWaits(self.guard)
        if (timer := plan.part("StepTimer")) is not None:
            yield from self._throughput(timer)
        if (breakdown := plan.part("PhaseBreakdown")) is not None:
            yield from self._phases(breakdown)
        if audit is not None and memory is not None:
            yield from self._memory(audit, memory)
        if (timer and timer.count_flops) or (audit and audit.measure_phases):
            yield FirstBatch(timeline, self.loop.replay, memory.outside_peak if memory else nullcontext)
        for index, options in enumerate(plan.windows):
            ordinal = 1 + sum(earlier._name == options._name for earlier in plan.windows[:index])
            yield from self._capture(options, ordinal)
        counters = Counters(self.guard)
        yield Counts(timeline.recorder, counters)
        yield RolloutWatch(timeline, counters, self.guard, self.loop.home, self.loop.optimizer_steps, plan.detect_envs)
        yield TimeLeft(timeline, self.loop.length, plan.total_steps, logs=timer is not None)
        yield GarbageCollections(timeline)
        yield Recompiles(plan.warmup_steps)
        yield from self._causes()

    def _causes(self) -> Iterator[Collector]:
        """What the findings need, to name a line or a setting and to give safe advice."""
        plan, loop, timeline = self.plan, self.loop, self.timeline
        yield CpuWatch(plan.warmup_steps, loop.ranks.local_world_size)
        yield DebugSettings(timeline, self.device.is_cuda, loop.ranks.world_size, loop.own_profiler)
        yield DatasetWatch(timeline, loop.loaders, loop.validation_loaders)
        if isinstance(self.device, CudaDevice):
            yield GpuWatch(timeline, self.device)
        if plan.sample_stacks:
            yield Lines(timeline, self.sampler, loop.home, loop.startup_parts)

    def _throughput(self, options: Options) -> Iterator[Collector]:
        loop = self.loop
        yield SampleCount(options.batch_size_fn, loop.loaders, self.guard)
        yield TokenCount(options.tokens_fn)
        if options.count_flops:
            yield FlopCounter(self.timeline, loop.replay, loop)
        yield Utilization(loop, options.peak_flops)
        yield StepMetrics(self.timeline, self.facts.batches_a_step)

    def _phases(self, options: Options) -> Iterator[Collector]:
        methods = MarkedMethods(options.methods or {}, self.loop.method_owners, self.timeline, self.guard)
        if self.loop.stage == "fit" and self.loop.is_built:
            methods.refuse_typos()
        yield methods
        yield PhaseMetrics(self.timeline)

    def _memory(self, options: Options, memory: MemoryBreakdown) -> Iterator[Collector]:
        loop, timeline = self.loop, self.timeline
        yield memory
        yield BackwardReadings(timeline.recorder, memory)
        if self.device.is_cuda:
            yield Autotuning(timeline.recorder, memory)
        if options.measure_phases:
            yield PhasePeaks(timeline, memory, self._slot, lambda: loop.accumulation() or _LONGEST_ACCUMULATION)
            yield MaxBatchSearch(loop.replay, memory, loop.loaders)
        if options.snapshot:
            yield MemorySnapshot(self.device, self.save)

    def window_for(self, request: CaptureRequest, step: int) -> WindowCollector:
        options = Options(request.tool, start_step=step, num_steps=request.num_steps, with_stack=request.with_stack)
        options.ranks = request.ranks
        # The ordinal keeps its files apart from those of a callback's window on the same steps.
        return next(self._capture(options, 1 + sum(one._kind == request.tool for one in self.plan.windows)))

    def _capture(self, options: Options, ordinal: int) -> Iterator[WindowCollector]:
        slot, ranges = self._slot, self._ranges
        rank, _, world_size, _ = self.loop.ranks
        start = self.plan.warmup_steps if options.start_step is None else options.start_step
        steps = options.num_steps or DEFAULT_WINDOW_STEPS[options._kind]
        window = Window(
            options._name, start, steps, options.every_n_steps, options.epoch, ordinal, options.num_steps is None
        )
        common = (window, self.timeline, self.guard, self.loop, self.save, world_size)
        if options.ranks is not None and min(options.ranks) >= world_size:
            message = f"TraceCapture never opened: ranks={list(options.ranks)}, but the last rank is {world_size - 1}."
            if rank == 0:
                self.guard.warn("TraceCapture ranks", f"{message} Choose a rank that exists.")
        elif options.ranks is not None and rank not in options.ranks:
            yield WindowCollector(*common)
        elif options._kind == "CallGraph":
            yield CallGraphCollector(*common, options.top, self.loop.own_profiler)
        elif options._kind == "TraceCapture":
            torch_options = {name: getattr(options, name) for name in _TRACE_OPTIONS}
            yield TraceCollector(*common, self.device, slot, torch_options, rank, self.loop if options.layers else None)
        elif self._sends_nvtx():
            yield NvtxCollector(*common, self.device, slot, ranges, options.autograd_ranges, (rank, ordinal) == (0, 1))

    def _sends_nvtx(self) -> bool:
        if switch("LIGHTNING_PROF_NVTX") is False:
            return False
        if find_spec("nvtx") is None:
            self.guard.warn("no nvtx", "NVTXWindow does nothing without NVIDIA's nvtx package: pip install nvtx.")
        return find_spec("nvtx") is not None
