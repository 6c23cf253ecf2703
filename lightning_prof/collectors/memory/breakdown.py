"""Follows memory through a run, and says what the peak, a leak or running out is made of."""

from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightning_prof._errors import is_out_of_memory
from lightning_prof.collectors.base import NEVER, Collector, Model
from lightning_prof.collectors.memory.leaks import HOLDERS_SHOWN, Inventory, explain_growth
from lightning_prof.collectors.memory.owners import ByteCount, attribute_owners
from lightning_prof.collectors.memory.sampler import MemorySampler
from lightning_prof.hardware.device import Device
from lightning_prof.hardware.host import HostCounters
from lightning_prof.recording.recorder import Listener, Recorder
from lightning_prof.recording.timeline import Timeline
from lightning_prof.recording.tree import Node
from lightning_prof.report.schema import Report
from lightning_prof.report.sections import Holder

_READ_EVERY_S = 0.25
_READ_AT_MOST_EVERY_S = 0.05
_READ_EVERY_STEPS = 256
_STEPS_ALL_READ = 16
_GROWTH_WORTH_A_LOOK_BYTES = 8e6


@dataclass
class MemoryBreakdown(Collector):
    job = "MemoryAudit"

    timeline: Timeline
    device: Device
    tensor_device: str  # the type of the device that the model is on
    model: Model
    _parts: dict[str, int] = field(default_factory=dict)
    _baseline: int | None = None
    _read_at: tuple[int, float] = (0, 0.0)  # the step and the time
    _next_slow_reading: int = 0
    _held_early: Inventory | None = None
    _held_later: Inventory | None = None
    _used_early: int = 0
    _holders: list[Holder] = field(default_factory=list)

    def set_up(self) -> None:
        # After `fit`, people call `test` and then read the counters, so only `fit` may reset them.
        self._counters = HostCounters()
        self.sampler = MemorySampler(self.device, self._counters, may_reset=self.timeline.recorder.tree.stage == "fit")

    def start(self) -> None:
        self.sampler.read()
        self._baseline = max(self.sampler.used - self.count_parts(), 0)

    def count_parts(self) -> int:
        """Count the model's state, keep each part's maximum, and return their present sum."""
        modules = self.model.modules()
        count = ByteCount(self.tensor_device if self.sampler.cuda else "cpu")
        optimizers = [getattr(one, "optim", one) for one in self.model.optimizers()]  # ZeRO's local one
        state = tree_leaves([list(getattr(optimizer, "state", {}).values()) for optimizer in optimizers])
        parameters = [*self.model.parameters(), *(one for module in modules for one in module.parameters())]
        parts = {
            "parameter": count.of(parameters),
            "buffer": count.of(buffer for module in modules for buffer in module.buffers()),
            "gradient": count.of(parameter.grad for parameter in parameters),
            "optimizer": count.of(value for value in state if isinstance(value, Tensor)),
        }
        self._parts = {name: max(size, self._parts.get(name, 0)) for name, size in parts.items()}
        return sum(parts.values())

    def batch_done(self, batch: Any) -> None:
        step, now = self.timeline.steps_done - 1, self.timeline.recorder.last
        self.sampler.read(step)
        if step >= self._next_slow_reading:
            with self.timeline.own_work():
                self._take_slow_readings(step)
        # The counters keep the peak between readings, unless something else resets them.
        if step >= _STEPS_ALL_READ and not self.sampler.peak.was_reset:
            step_s = max(now - self._read_at[1], 1e-9) / (step - self._read_at[0])
            dense_enough = max(step / 32, min(_READ_AT_MOST_EVERY_S / step_s, step / 6))  # to see growth
            self.wake_at = step + min(dense_enough, _READ_EVERY_S / step_s, _READ_EVERY_STEPS)
        self._read_at = (step, now)

    def _take_slow_readings(self, step: int) -> None:
        """They are taken on ever rarer steps."""
        self._next_slow_reading = 4 * step + 1
        self.count_parts()
        self.sampler.read_driver()
        if step >= 1 and self._held_early is None:
            self.sampler.read_workers(at_once=True)
            self._held_early, self._used_early = self._inventory(), self.sampler.used
        elif self._held_early is not None and self.sampler.used > self._used_early + _GROWTH_WORTH_A_LOOK_BYTES:
            self._held_later = self._inventory()  # what has grown may be emptied before the end

    def epoch_ended(self) -> None:
        self.sampler.read()

    def outside_peak(self) -> AbstractContextManager[None]:
        return nullcontext() if self.failed else self.sampler.outside_peak()

    def in_background(self) -> None:
        self.sampler.read_workers()

    def stop(self, error: BaseException | None) -> None:
        with closing(self._counters):
            self.sampler.read()
        self.count_parts()
        if is_out_of_memory(error):
            self._holders = self._largest_holders()

    def add_metrics(self, metrics: dict[str, float]) -> None:
        metrics["prof/memory/peak_bytes"] = self.sampler.peak_bytes()
        metrics["prof/memory/used_bytes"] = self.sampler.used

    def _inventory(self) -> Inventory:
        return Inventory(self.timeline.steps_done, attribute_owners(self.model.modules(), self.model.helpers()))

    def _largest_holders(self) -> list[Holder]:
        names = {
            "parameter": "parameters",
            "buffer": "buffers",
            "gradient": "gradients",
            "optimizer": "optimizer state",
        }
        holders = [Holder(names[part], size) for part, size in self._parts.items()]
        now = self._inventory()
        owners, early = now.owners, (self._held_early or now).owners
        holders += [Holder(name, int(held.bytes), round(held.tensors)) for name, held in owners.items()]
        added = sum(held.bytes for held in owners.values()) - sum(held.bytes for held in early.values())
        rest = self.sampler.peak.value - (self._baseline or 0) - sum(self._parts.values()) - max(added, 0)
        holders.append(Holder("activations and the rest", int(rest)))
        return sorted((one for one in holders if one.bytes > 0), key=lambda one: -one.bytes)[:HOLDERS_SHOWN]

    def describe(self, report: Report) -> None:
        memory = report.memory = self.sampler.describe(self.timeline.warmup_steps)
        parts = self._parts
        memory.parameter_bytes, memory.buffer_bytes = parts.get("parameter"), parts.get("buffer")
        memory.gradient_bytes, memory.optimizer_bytes = parts.get("gradient"), parts.get("optimizer")
        memory.baseline_bytes, memory.holders = self._baseline, self._holders
        if self._baseline is not None:
            memory.activation_bytes = max(self.sampler.peak.value - self._baseline - sum(parts.values()), 0)
        if memory.growth_bytes_per_step is None:
            report.unmeasured["memory.growth_bytes_per_step"] = "the run had too few steps"
        elif memory.growth_bytes_per_step and self._held_early is not None:
            # A script's model may be gone by the end of its run, which does not mean that a list was emptied.
            now = self._inventory() if self.model.modules() else self._held_later or self._held_early
            explain_growth(memory, self._held_early, self._held_later, now)


@dataclass
class GradientCount(Collector, Listener):
    """In the first step, counts gradients right after backward: by the batch's end they may have been dropped."""

    job = MemoryBreakdown.job

    recorder: Recorder
    breakdown: MemoryBreakdown

    def step_begins(self, step: int) -> None:
        self.recorder.unlisten(self)
        if step == 0:
            self.recorder.listen(self)
        else:
            self.wake_at = NEVER

    def left(self, node: Node) -> None:
        if node.path == "gradient/backward":
            self.breakdown.count_parts()
