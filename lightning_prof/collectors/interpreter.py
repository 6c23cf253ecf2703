"""Pauses that come from Python and torch themselves: garbage collection and recompilation."""

import sys
from dataclasses import dataclass, field
from typing import Any

from lightning_prof._secrets import masked_text
from lightning_prof.collectors.base import NEVER, Collector, Section
from lightning_prof.recording.timeline import Timeline
from lightning_prof.report.schema import Report
from lightning_prof.report.times import Recompile
from lightning_prof.sampler.garbage import CollectionTimer
from lightning_prof.sampler.places import place_at

_MAX_FUNCTIONS = 20


@dataclass
class GarbageCollections(Collector):
    job = "timing garbage collection"

    timeline: Timeline

    def __post_init__(self) -> None:
        self._timer = CollectionTimer(self.timeline.recorder.clock, self._add_to_step)

    def start(self) -> None:
        self._timer.start()

    def stop(self, error: BaseException | None) -> None:
        self._timer.stop()

    def _add_to_step(self, seconds: float) -> None:
        recorder = self.timeline.recorder
        if recorder.tree.in_step[recorder.current.index]:
            self.timeline.span.gc_s += seconds


@dataclass
class Recompiles(Collector):
    """Reads Dynamo's own record of compilations, and counts those after warm-up of code that was compiled before."""

    job = "counting recompilations"

    warmup_steps: int
    _found: dict[str, Recompile] = field(default_factory=dict)
    _latest: object = None

    def step_begins(self, step: int) -> None:
        if step >= self.warmup_steps:
            self._take_new_records()
            self.wake_at = NEVER

    def in_background(self) -> None:
        if self.wake_at == NEVER:  # warm-up is over
            for record in self._take_new_records():
                self._count(record)

    def stop(self, error: BaseException | None) -> None:
        self.in_background()

    def _take_new_records(self) -> list[Any]:
        dynamo = sys.modules.get("torch._dynamo.utils")
        records = getattr(dynamo, "_compilation_metrics", None)
        if not records or records[-1] is self._latest:
            return []
        new = []
        for record in reversed(list(records)):
            if record is self._latest:
                break
            new.append(record)
        self._latest = new[0]
        return new

    def _count(self, record: Any) -> None:
        # A compile id is "frame/attempt". Validation's own graph, made once, is an attempt like any other.
        if not record.entire_frame_compile_time_s or str(record.compile_id).endswith("/0"):
            return
        place = place_at(record.co_filename, record.co_firstlineno, record.co_name)
        name = f"{place.function} ({place.file}:{place.line})"[-300:]
        if name in self._found or len(self._found) < _MAX_FUNCTIONS:
            entry = self._found.setdefault(name, Recompile(name, count=0))
            entry.count += 1
            entry.seconds += record.entire_frame_compile_time_s
            reason = getattr(record, "recompile_reason", None)
            if reason and not entry.reason:
                entry.reason = masked_text(str(reason), limit=200).splitlines()[0]

    def section(self, times: Report) -> Section:
        return {"recompiles": sorted(self._found.values(), key=lambda entry: -entry.seconds)}
