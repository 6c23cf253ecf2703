"""The exact peak of each phase, measured in the real first steps, first rollout and first validation."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C._profiler import RecordScope

from lightning_prof._patches import Patches
from lightning_prof._phases import OWN_WORK, parent_of, top_of
from lightning_prof.callbacks.memory_census import Census
from lightning_prof.callbacks.memory_gauge import Gauge
from lightning_prof.callbacks.session import Session
from lightning_prof.callbacks.tool import Tool
from lightning_prof.callbacks.torch_profiler import before_another_starts, other_profiler
from lightning_prof.recording.ledger import Span
from lightning_prof.recording.recorder import Listener
from lightning_prof.recording.tree import Node
from lightning_prof.report.schema import Report

_autograd: Any = torch._C._autograd
_LONGEST_STRETCH_S = 10.0  # bounds the events that are kept, in a rollout or validation
_OPTIMIZER = "gradient/optimizer"
_BOUNDARY = "lightning_prof/boundary"


class _DeviceMeter:
    """Reads and resets the CUDA allocator's peak at each boundary. That is host bookkeeping, and waits for nothing."""

    def __init__(self, gauge: Gauge) -> None:
        self._gauge = gauge
        self._peaks: list[int] = []
        gauge.reset_device_peak()

    def boundary(self) -> None:
        self._peaks.append(self._gauge.reset_device_peak())

    def finish(self) -> list[int]:
        return self._peaks


class _HostMeter:
    """Sums the CPU allocator's own events. RSS would not do: glibc keeps freed memory, which hides the phases.

    Unlike a dispatch mode, the profiler leaves compiled code compiled and every result as it is.
    """

    def __init__(self, resident: int, give_way: Callable[[], None]) -> None:
        self._resident = resident
        settings = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
        config, activities = settings.config(), settings.kineto_activities
        _autograd._prepare_profiler(config, activities)
        _autograd._enable_profiler(config, activities, {RecordScope.USER_SCOPE})  # operators would only cost memory
        self._patches: Patches = before_another_starts(give_way)

    def boundary(self) -> None:
        with torch.profiler.record_function(_BOUNDARY):
            pass

    def finish(self) -> list[int]:
        self._patches.undo()
        events = list(_autograd._disable_profiler().experimental_event_tree())
        for event in events:
            events += event.children  # the loop goes on into these
        level = peak = self._resident
        peaks: list[int] = []
        blocks: dict[int, int] = {}  # torch also reports freeing what earlier profiles saw, which is not in `level`
        for event in sorted(events, key=lambda event: event.start_time_ns):
            if event.name == _BOUNDARY:
                peaks.append(peak)
                peak = level
            elif event.name == "[memory]":
                address, size = event.extra_fields.ptr, event.extra_fields.alloc_size
                level -= blocks.pop(address, 0)
                if size > 0:
                    blocks[address] = size
                    level += size
                    peak = max(peak, level)
        return peaks


class PhasePeaks(Tool, Listener):
    job = "measure_phases"

    def __init__(self, session: Session, census: Census) -> None:
        super().__init__(session)
        self._census = census
        self._meter: _DeviceMeter | _HostMeter | None = None
        self._paths: list[str] = []
        self._peaks: dict[str, int] = {}
        self._to_measure = {"rollout", "validation"} if session.stage == "fit" else set()
        self._steps = 0
        self._in_steps = False
        self._deadline = 0.0
        self._blocked: str | None = None

    def start(self) -> None:
        # The second update is the first that meets optimizer state and old gradients.
        self._steps = 2 * self.session.trainer.accumulate_grad_batches if self.session.stage == "fit" else 2
        self.session.recorder.listen(self)

    def step_begins(self, step: int) -> None:
        self._in_steps = step < self._steps
        if self._in_steps:
            self._open()
        elif self._meter is not None:
            self._close()
            self.session.span.captured = self.session.slowing_captures > 0

    def step_ended(self, span: Span) -> None:
        if self._in_steps and span.step == self._steps - 1:
            self._in_steps = False
            self._close()

    def entered(self, node: Node) -> None:
        # Lightning runs forward and backward inside the optimizer's step, and only what follows them is the update.
        before_update = self.session.recorder.current.path == _OPTIMIZER and not node.path.startswith(_OPTIMIZER)
        self._boundary("gradient" if before_update else None)
        if (top := top_of(node.path)) in self._to_measure:
            self._to_measure.remove(top)
            self._open()

    def left(self, node: Node) -> None:
        self._boundary()

    def _boundary(self, path: str | None = None) -> None:
        if self._meter is not None:
            self._meter.boundary()
            self._paths.append(path or self.session.recorder.current.path)
            if self.session.recorder.last > self._deadline and not self._in_steps:
                self._finish_stretch()

    def _open(self) -> None:
        session = self.session
        self._deadline = session.recorder.last + _LONGEST_STRETCH_S
        if self._meter is not None:
            return
        if self._census.gauge.cuda is not None:
            self._meter = _DeviceMeter(self._census.gauge)
        elif reason := other_profiler(session.probe):
            self._blocked = reason
            return
        else:
            self._meter = _HostMeter(self._census.count_parts(), self.free_torch_profiler)
        session.slowing_captures += 1
        session.span.captured = True

    def free_torch_profiler(self) -> None:
        if isinstance(self._meter, _HostMeter):
            self._blocked = "a trace needed torch's profiler. Start the trace after the first steps"
            self._finish_stretch()

    def _close(self) -> None:
        with self.session.own_work():
            self._finish_stretch()

    def _finish_stretch(self) -> None:
        meter, self._meter = self._meter, None
        if meter is None:
            return
        self.session.slowing_captures -= 1
        paths, self._paths = [*self._paths, self.session.recorder.current.path], []
        meter.boundary()
        peaks = dict(self._peaks)
        for path, peak in zip(paths, meter.finish(), strict=True):
            while path and path != OWN_WORK:
                peaks[path] = max(peaks.get(path, 0), peak)
                path = parent_of(path)
        self._peaks = peaks

    def stop(self, error: BaseException | None) -> None:
        self._finish_stretch()

    def describe(self, report: Report) -> None:
        if report.memory is None:
            return
        ran = self.session.recorder.tree.by_path
        shown = [path for path in ran if top_of(path) not in ("hooks", "logging", "other") or path in report.phases]
        report.memory.phases = {path: self._peaks[path] for path in shown if path in self._peaks and path != "other"}
        if self._blocked:
            report.memory.notes.append(f"Some phases' peaks were not measured, because {self._blocked}.")
