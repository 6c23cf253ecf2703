"""torch.profiler traces and flame graphs of a window."""

import gzip
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from lightning_prof._patches import Patches
from lightning_prof.analysis.trace import Trace
from lightning_prof.callbacks.options import check_flags, require
from lightning_prof.callbacks.session import Session
from lightning_prof.callbacks.tool import Tool
from lightning_prof.callbacks.torch_profiler import TraceRanges, before_another_starts, other_profiler
from lightning_prof.callbacks.window import WindowCallback, WindowTool
from lightning_prof.recording.ledger import Span
from lightning_prof.render.flamegraph import collapsed, flamegraph_svg
from lightning_prof.report.sections import Capture


class TraceCapture(WindowCallback):
    """Records a window with torch.profiler: a trace for Perfetto, flame graphs, and each phase's costliest operators.

    Args:
        start_step: The window's first step, counted in batches from 0. When unset, the first after warm-up.
        num_steps: How many steps it holds; 3 when unset, and -1 for all that follow.
        every_n_steps: Open it again this many steps after each start.
        epoch: In place of the three above, one whole epoch with its rollouts.
        record_shapes: Record the shapes of operators' inputs.
        with_stack: Record Python calls, in the trace and the flame graphs. This slows the window most.
        with_flops: Add torch's FLOP estimates to the operators in the report.
        profile_memory: Record allocations.
        ranks: The global ranks that record; all when unset.
        dirpath: The folder for the report. Like the next two options, it is shared by all the profiler's callbacks.
        warmup_steps: How many first steps stay out of the statistics; 3 when unset.
        sync_device: Wait for the device at each phase boundary.

    Example::

        Trainer(callbacks=[TraceCapture(start_step=100, num_steps=3, with_stack=True)])
    """

    def __init__(
        self,
        *,
        start_step: int | None = None,
        num_steps: int | None = None,
        every_n_steps: int | None = None,
        epoch: int | None = None,
        record_shapes: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        profile_memory: bool = False,
        ranks: Sequence[int] | None = None,
        dirpath: str | Path | None = None,
        warmup_steps: int | None = None,
        sync_device: bool | None = None,
    ) -> None:
        super().__init__(
            start_step=start_step,
            num_steps=num_steps,
            every_n_steps=every_n_steps,
            epoch=epoch,
            dirpath=dirpath,
            warmup_steps=warmup_steps,
            sync_device=sync_device,
        )
        self._torch_options = {
            "record_shapes": record_shapes,
            "with_stack": with_stack,
            "with_flops": with_flops,
            "profile_memory": profile_memory,
        }
        check_flags(self, **self._torch_options)
        holds = ranks is None or (
            isinstance(ranks, Sequence) and len(ranks) > 0 and all(type(rank) is int and rank >= 0 for rank in ranks)
        )
        require(self, "ranks", ranks, holds, "a list of ranks, such as [0]")
        self._ranks = None if ranks is None else list(ranks)

    def _tools(self, session: Session) -> list[Tool]:
        trainer = session.trainer
        if self._ranks is None or trainer.global_rank in self._ranks:
            return [_Tracer(session, self)]
        if trainer.is_global_zero and min(self._ranks) >= trainer.world_size:
            message = f"TraceCapture never opened: ranks={self._ranks}, but the last rank is {trainer.world_size - 1}."
            session.guard.warn("TraceCapture ranks", f"{message} Choose a rank that exists.")
        return [_Bystander(session, self)] if min(self._ranks) < trainer.world_size else []


class _Bystander(WindowTool):
    """A rank that records nothing still waits for those that do, so its steps count as captured too."""


class _Tracer(WindowTool):
    def __init__(self, session: Session, callback: TraceCapture) -> None:
        super().__init__(session, callback)
        self._options = callback._torch_options
        self._profiler: torch.profiler.profile | None = None
        self._ranges = TraceRanges()
        self._patches = Patches()

    def prepare(self) -> bool:
        self.session.tools.tell("free_torch_profiler")
        if reason := other_profiler(self.session.probe):
            return self.stand_aside(reason)
        activities = [ProfilerActivity.CPU]
        if self.session.device.is_cuda and ProfilerActivity.CUDA in torch.profiler.supported_activities():
            activities.append(ProfilerActivity.CUDA)
        options = dict(self._options)
        if options["with_stack"] and sys.getprofile() is not None:
            options["with_stack"] = False
            self._warn("stacks", "records no stacks, because another Python profiler is active. Remove it for stacks.")
        self.session.device.synchronize()  # so that no earlier step's kernels are in the trace
        profiler = torch.profiler.profile(activities=activities, **options)  # type: ignore[arg-type]
        self._profiler = profiler.__enter__()
        self._patches = before_another_starts(self._give_way)
        return True

    def _give_way(self) -> None:
        self._warn("gave way", "ended its window early, because another torch profiler started. Remove one of the two.")
        self.session.guard.call(self.job, self.close)

    def begin(self) -> None:
        self._mark_step(None)
        self.session.recorder.listen(self._ranges)

    def step_begins(self, step: int) -> None:
        super().step_begins(step)
        if self.capture is not None:
            self._mark_step(step)

    def step_ended(self, span: Span) -> None:
        if self.capture is not None:
            self._mark_step(None)
        super().step_ended(span)

    def _mark_step(self, step: int | None) -> None:
        """Trace readers find steps by this name. Phases that are open start anew, so that the ranges nest."""
        marker = [] if step is None else [f"ProfilerStep#{step}"]
        self._ranges.restart(marker + [node.path for node in self.session.recorder.open_phases()])

    def end(self, failed: bool) -> None:
        self._patches.undo()
        self.session.recorder.unlisten(self._ranges)
        self._ranges.restart([])
        assert self._profiler is not None
        with self.session.own_work():
            self._profiler.__exit__(None, None, None)

    def stop(self, error: BaseException | None) -> None:
        try:
            super().stop(error)
        finally:
            self._profiler = None

    def export(self, capture: Capture, name: str) -> None:
        profiler, self._profiler = self._profiler, None
        assert profiler is not None
        with tempfile.TemporaryDirectory() as scratch:  # torch writes only local files, and hides its failures
            profiler.export_chrome_trace(str(path := Path(scratch, "trace.json")))
            content = path.read_bytes()
        flops = _flops_by_operator(profiler) if self._options["with_flops"] else {}
        profiler.profiler = None  # the profiler refers to itself, so its events would wait for the garbage collector
        output = self.session.output
        output.add_artifact("trace", f"{name}.pt.trace.json.gz", gzip.compress(content, 5))

        events = json.loads(content.decode(errors="replace"), strict=False)["traceEvents"]
        trace = Trace(events, set(self.session.recorder.tree.by_path))
        capture.operators = trace.costliest_operators(flops)
        for part, stacks in trace.flame_graphs(self.session.stage).items():
            title = f"{part}: {'device' if trace.has_kernels else 'host'} time, {name.replace('.', ', ')}"
            output.add_artifact("flamegraph", f"{name}.{part}.svg", flamegraph_svg(stacks, title).encode())
            output.add_artifact("flamegraph", f"{name}.{part}.folded", collapsed(stacks).encode())


def _flops_by_operator(profiler: Any) -> dict[int, int]:
    """torch leaves these out of the trace file."""
    events = profiler.profiler.kineto_results.events()
    return {event.correlation_id(): event.flops() for event in events if event.flops()}
