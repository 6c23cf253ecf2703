"""Makes the collectors that a config asks for, and gives each what it needs."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import torch.distributed as distributed

from lightning_prof._errors import Guard
from lightning_prof._switches import switch
from lightning_prof.collectors.base import Collector
from lightning_prof.collectors.captures.call_graph import CallGraphCollector
from lightning_prof.collectors.captures.nvtx import NvtxCollector, PhaseRanges
from lightning_prof.collectors.captures.torch_profiler import ProfilerSlot
from lightning_prof.collectors.captures.trace import TraceCollector
from lightning_prof.collectors.captures.window import Artifacts, Window, WindowCollector
from lightning_prof.collectors.checkpoints import CheckpointContents
from lightning_prof.collectors.compilation import Compilations, LatestRecords
from lightning_prof.collectors.datasets import DatasetWatch
from lightning_prof.collectors.extra_pass import FirstBatch
from lightning_prof.collectors.flops import CountedStep, FlopCounter, Utilization
from lightning_prof.collectors.generation import GenerationWatch
from lightning_prof.collectors.gpu import GpuWatch
from lightning_prof.collectors.lines.collector import Lines
from lightning_prof.collectors.memory.audit import Autotuning, MemorySection, MemorySnapshot
from lightning_prof.collectors.memory.breakdown import BackwardReadings, MemoryBreakdown
from lightning_prof.collectors.memory.build_up import BuildUpWatch
from lightning_prof.collectors.memory.max_batch import MaxBatchSearch
from lightning_prof.collectors.memory.phase_peaks import PhasePeaks
from lightning_prof.collectors.memory.room import HostRoom
from lightning_prof.collectors.methods import MarkedMethods
from lightning_prof.collectors.metrics import Counts, PhaseMetrics, StepMetrics
from lightning_prof.collectors.operators.collector import OperatorRecord
from lightning_prof.collectors.operators.gradients import GradientUse
from lightning_prof.collectors.padding import Padding
from lightning_prof.collectors.process import CpuWatch, DebugSettings, GarbageCollections
from lightning_prof.collectors.progress import TimeLeft
from lightning_prof.collectors.ranks import RankWaits
from lightning_prof.collectors.repetition import CheckpointedSegments, GradientSharing, LayerHooks
from lightning_prof.collectors.rollouts.collector import RolloutWatch
from lightning_prof.collectors.system import SystemFacts
from lightning_prof.collectors.throughput import SampleCount, TokenCount
from lightning_prof.engine.config import DEFAULT_WINDOW_STEPS, Config, Options
from lightning_prof.engine.loop import Loop
from lightning_prof.hardware.device import CudaDevice, Device
from lightning_prof.recording.counters import Counters
from lightning_prof.recording.timeline import Timeline
from lightning_prof.report.captures import Capture
from lightning_prof.report.requests import CaptureRequest
from lightning_prof.report.snapshots import HeldLine
from lightning_prof.sampler.thread import Sampler

_Context = Callable[[], AbstractContextManager[object]]
_TRACE_OPTIONS = ("record_shapes", "with_stack", "with_flops", "profile_memory")
_LONGEST_ACCUMULATION = 16  # assumed until a loop's first update shows its own


@dataclass
class Assembly:
    config: Config
    loop: Loop
    timeline: Timeline
    device: Device
    guard: Guard
    sampler: Sampler
    facts: SystemFacts
    artifacts: Artifacts
    compiled_before: LatestRecords

    def __post_init__(self) -> None:
        self._slot, self._ranges = ProfilerSlot(self.loop.own_profiler), PhaseRanges(self.timeline)
        self.host_room = HostRoom()
        self._traces: list[TraceCollector] = []
        self._record: OperatorRecord | None = None

    def collectors(self) -> list[Collector]:
        config, loop, timeline = self.config, self.loop, self.timeline
        timer, breakdown, audit = config.part("StepTimer"), config.part("PhaseBreakdown"), config.part("MemoryAudit")
        collectors: list[Collector] = [self._ranges]
        if loop.ranks.world_size > 1 and distributed.is_available():
            collectors.append(RankWaits(self.guard))
        outside_peak: _Context = nullcontext
        of_memory: list[Collector] = []
        if audit is not None:
            memory = MemoryBreakdown(
                timeline, self.device, loop.device.type, loop, loop.user_paths, loop.predictions, self.host_room
            )
            of_memory, outside_peak = self._memory(audit, memory), memory.outside_peak
        if timer is not None:
            collectors += self._throughput(timer)
        if breakdown is not None:
            collectors += self._phases(breakdown)
        collectors += of_memory
        if (timer and timer.count_flops) or (audit and audit.measure_phases):
            collectors.append(FirstBatch(timeline, loop.replay, outside_peak))
        windows_so_far: Counter[str] = Counter()
        for options in config.windows:
            windows_so_far[options._name] += 1
            collectors += self._capture(options, windows_so_far[options._name])
        counters = Counters(self.guard)
        return [
            *collectors,
            Counts(timeline, counters),
            RolloutWatch(
                timeline, counters, self.guard, loop.user_paths, loop.optimizer_steps, loop.purposes, config.detect_envs
            ),
            GenerationWatch(timeline.recorder, counters, self.guard, loop.purposes),
            TimeLeft(timeline, loop.length, config.total_steps, logs=timer is not None),
            *self._causes(),
        ]

    def _causes(self) -> Iterator[Collector]:
        """What the findings need, to name a line or a setting and to give safe advice."""
        config, loop, timeline = self.config, self.loop, self.timeline
        yield GarbageCollections(timeline)
        yield Compilations(config.warmup_steps, loop.user_paths, *self.compiled_before)
        if loop.stage == "fit":
            yield CheckpointedSegments(timeline, self.guard, loop.user_paths)
        if loop.stage == "fit" and loop.ranks.world_size > 1:
            yield GradientSharing(loop.data_parallel_wrappers, loop.optimizer_steps)
        yield CpuWatch(config.warmup_steps, loop.ranks.local_world_size)
        yield DebugSettings(timeline, self.device.is_cuda, loop.ranks.world_size, loop.own_profiler)
        yield DatasetWatch(timeline, loop.loaders, loop.validation_loaders, loop.validation_on_training_data)
        yield CheckpointContents(loop)
        yield LayerHooks(timeline, loop)
        gpu = None
        if isinstance(self.device, CudaDevice):
            gpu = GpuWatch(timeline, self.device, config.sync_device, config.sample_stacks, self._traced)
            yield gpu
        if config.sample_stacks:
            yield Lines(timeline, self.sampler, loop.user_paths, loop.startup_parts, gpu)

    def _throughput(self, options: Options) -> Iterator[Collector]:
        loop, timeline = self.loop, self.timeline
        samples, tokens = SampleCount(options.batch_size_fn, loop.loaders, self.guard), TokenCount(options.tokens_fn)
        yield samples
        yield tokens
        yield Padding(timeline, loop.loaders, options.tokens_fn is not None)
        counted_step = partial(CountedStep, samples=samples, tokens=tokens)
        counter = None
        if options.count_flops:
            counter = FlopCounter(timeline, loop.replay, loop, counted_step)
            yield counter
        gradients = GradientUse(loop, self.guard)
        record = self._record = OperatorRecord(
            timeline,
            loop,
            self.device,
            self._slot,
            self.guard,
            loop.user_paths,
            counted_step,
            gradients,
            self.config.record_operators,
        )
        yield record
        yield gradients  # after the record, which gives it the step's costs
        yield Utilization(loop, options.peak_flops, lambda: self.facts.system, counter, record)
        yield StepMetrics(self.timeline, self.facts.batches_a_step)

    def _phases(self, options: Options) -> list[Collector]:
        methods = MarkedMethods(options.methods or {}, self.loop.method_owners, self.timeline, self.guard)
        if self.loop.stage == "fit" and self.loop.is_built:
            methods.refuse_typos()
        return [methods, PhaseMetrics(self.timeline, self.loop.length)]

    def _memory(self, options: Options, memory: MemoryBreakdown) -> list[Collector]:
        loop, timeline = self.loop, self.timeline

        def steps_per_update() -> int:
            return loop.accumulation() or _LONGEST_ACCUMULATION

        section = MemorySection(memory, loop.accumulation, BuildUpWatch(timeline, memory), self._activation_lines)
        if self.device.is_cuda:
            section.autotuning = Autotuning(timeline.recorder, memory)
        if options.measure_phases:
            section.phase_peaks = PhasePeaks(timeline, memory, self._slot, self.guard, steps_per_update)
            section.max_batch = MaxBatchSearch(loop.replay, memory, loop.loaders)
        if options.snapshot:
            section.snapshot = MemorySnapshot(self.device, self.artifacts.add_artifact, loop.user_paths)
        return [
            memory,
            memory.room,
            memory.batches,
            BackwardReadings(timeline.recorder, memory),
            *section.parts(),
            section,
        ]

    def _traced(self) -> list[Capture]:
        return [capture for collector in self._traces for capture in collector.captures]

    def _activation_lines(self) -> list[HeldLine]:
        return [] if self._record is None else self._record.activation_lines

    def window_for(self, request: CaptureRequest, step: int) -> WindowCollector:
        options = Options(request.tool, start_step=step, num_steps=request.num_steps, with_stack=request.with_stack)
        options.ranks = request.ranks
        # The ordinal keeps its files apart from those of a callback's window on the same steps.
        same_kind = [window for window in self.config.windows if window._kind == request.tool]
        return next(self._capture(options, len(same_kind) + 1))

    def _capture(self, options: Options, ordinal: int) -> Iterator[WindowCollector]:
        """It yields nothing for a window that cannot open."""
        rank, world_size = self.loop.ranks.rank, self.loop.ranks.world_size
        is_left_open = (options.start_step, options.num_steps, options.every_n_steps, options.epoch) == (None,) * 4
        window = Window(
            tool=options._name,
            start_step=self.config.warmup_steps if options.start_step is None else options.start_step,
            num_steps=options.num_steps or DEFAULT_WINDOW_STEPS[options._kind],
            every_n_steps=options.every_n_steps,
            epoch=options.epoch,
            ordinal=ordinal,
            ends_with_update=options.num_steps is None,
            # Nsight Systems keeps the first window that it is given.
            wants_a_round=is_left_open and self.loop.stage == "fit" and options._kind != "NVTXWindow",
        )
        common = (window, self.timeline, self.guard, self.loop, self.artifacts, world_size)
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
            model = self.loop if options.layers else None
            self._traces.append(TraceCollector(*common, self.device, self._slot, torch_options, rank, model))
            yield self._traces[-1]
        elif self._sends_nvtx():
            prints_command = rank == 0 and ordinal == 1
            yield NvtxCollector(*common, self.device, self._slot, self._ranges, options.autograd_ranges, prints_command)

    def _sends_nvtx(self) -> bool:
        if switch("LIGHTNING_PROF_NVTX") is False:
            return False
        if find_spec("nvtx") is None:
            self.guard.warn("no nvtx", "NVTXWindow does nothing without NVIDIA's nvtx package: pip install nvtx.")
            return False
        return True
