"""Follows memory through a run, and says what the peak, a leak or running out is made of."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightning_prof._errors import is_out_of_memory, message_of
from lightning_prof._inert import buffers_of, weights_of
from lightning_prof._phases import GENERATE
from lightning_prof.analysis import thresholds
from lightning_prof.analysis.refusals import read_refusal
from lightning_prof.collectors.base import NEVER, Collector, Metrics, Model
from lightning_prof.collectors.memory.batches import BatchWatch
from lightning_prof.collectors.memory.inventory import Inventories, Inventory
from lightning_prof.collectors.memory.leaks import (
    HOLDERS_SHOWN,
    explain_filling,
    explain_growth,
    explain_heap,
    explain_new_shapes,
    explain_workers,
    keepers,
    largest_holders,
)
from lightning_prof.collectors.memory.room import HostRoom
from lightning_prof.collectors.memory.sampler import MemorySampler
from lightning_prof.hardware.device import Device
from lightning_prof.hardware.host import HostCounters
from lightning_prof.recording.recorder import Listener, Recorder
from lightning_prof.recording.timeline import Timeline
from lightning_prof.recording.tree import Node
from lightning_prof.report.memory import Holder, Memory
from lightning_prof.sampler.garbage import without_collection
from lightning_prof.tensors.storages import ByteCount

_READ_EVERY_S = 1.0
_READ_AT_MOST_EVERY_S = 0.05
_READ_EVERY_STEPS = 256
_STEPS_ALL_READ = 16
_STEPS_READ_AROUND_BACKWARD = 3  # they stand for the peak where an earlier one hides it
_GROWTH_WORTH_A_LOOK_BYTES = 8e6
_LOOKS_APART = 1.5  # the least ratio of the steps of two inventories
_FRUITLESS_LOOKS_APART = 3  # after growth that nothing holds, as when a library keeps a kernel for each new shape
_LONG_INVENTORY_S = 0.5  # as in a very large program, where they must be rarer still
_SHARE_FOR_INVENTORIES = 0.03


@dataclass
class MemoryBreakdown(Collector):
    job = "MemoryAudit"

    timeline: Timeline
    device: Device
    tensor_device: str  # the type of the device that the model is on
    model: Model
    user_paths: Callable[[], tuple[str, ...]] = tuple  # installed code that counts as the user's
    predictions: Callable[[], Sequence[Any]] = tuple
    room: HostRoom = field(default_factory=HostRoom)
    at_failure: Inventory | None = None  # taken when memory ran out
    _parts: dict[str, int] = field(default_factory=dict)
    _parts_at_start: int = 0
    _parts_between_steps: int = 0
    _baseline: int | None = None
    _read_at: tuple[int, float] = (0, 0.0)  # the step and the time
    _next_slow_reading: int = 0
    _next_inventory: float = 1
    _next_inventory_at: float = -math.inf
    _held_at_inventory: tuple[int, int] = (0, 0)
    _ran_out_on_host: bool = True

    def __post_init__(self) -> None:
        self.batches = BatchWatch(self.timeline, self.user_paths)

    def set_up(self) -> None:
        self.inventories = Inventories(self.model, self.user_paths, self.predictions)
        self._counters = HostCounters()
        self.sampler = MemorySampler(self.device, self._counters)

    def start(self) -> None:
        self.sampler.note_start()
        self._parts_at_start = self.count_parts()
        self._baseline = max(self.sampler.used - self._parts_at_start, 0)

    def count_parts(self) -> int:
        """Count the model's state, keep each part's maximum, and return their present sum."""
        modules = self.model.modules()
        count = ByteCount(self.tensor_device if self.sampler.device else "cpu")
        optimizers = [getattr(given, "optim", given) for given in self.model.optimizers()]  # ZeRO's local one
        state = tree_leaves([list(getattr(optimizer, "state", {}).values()) for optimizer in optimizers])
        parameters = [*self.model.parameters(), *(weight for module in modules for weight in weights_of(module))]
        parts = {
            "parameter": count.of(parameters),
            "buffer": count.of(buffer for module in modules for buffer in buffers_of(module)),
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
        if step >= self._next_inventory and now >= self._next_inventory_at and self._is_worth_a_look():
            self._take_inventory(step)
        if self.sampler.workers.wants_reading():
            with self.timeline.own_work():
                self.sampler.workers.read_now(step)
        # The counters keep the peak between readings, unless something else resets them.
        if step >= _STEPS_ALL_READ and not self.sampler.peak.was_reset:
            step_s = max(now - self._read_at[1], 1e-9) / (step - self._read_at[0])
            dense_enough = max(step / 32, min(_READ_AT_MOST_EVERY_S / step_s, step / 6))  # to see growth
            self.wake_at = step + min(dense_enough, _READ_EVERY_S / step_s, _READ_EVERY_STEPS)
        self._read_at = (step, now)

    def _take_slow_readings(self, step: int) -> None:
        """They are taken on ever rarer steps."""
        self._next_slow_reading = 4 * step + 1
        self._parts_between_steps = self.count_parts()
        self.sampler.read_driver()
        if step == 1:
            self.sampler.workers.read_now(step)

    def _take_inventory(self, step: int) -> None:
        clock = self.timeline.recorder.clock
        began = clock()
        with self.timeline.own_work(), without_collection():
            self.inventories.record(self.timeline.steps_done)
        is_fruitless = self.inventories.found_no_owner_of(self._growth_since_inventory())
        self._next_inventory = step * (_FRUITLESS_LOOKS_APART if is_fruitless else _LOOKS_APART)
        self._held_at_inventory = self.sampler.held()
        seconds = clock() - began
        if seconds > _LONG_INVENTORY_S:
            self._next_inventory_at = began + seconds / _SHARE_FOR_INVENTORIES

    def _is_worth_a_look(self) -> bool:
        return not self.inventories.taken or self._growth_since_inventory() > _GROWTH_WORTH_A_LOOK_BYTES

    def _growth_since_inventory(self) -> int:
        return max(now - then for now, then in zip(self.sampler.held(), self._held_at_inventory, strict=True))

    def epoch_ended(self) -> None:
        self.sampler.note_end_of_epoch()

    def give_up(self) -> None:
        self.inventories.close()

    def outside_peak(self) -> AbstractContextManager[None]:
        return nullcontext() if self.failed else self.sampler.outside_peak()

    def in_background(self) -> None:
        self.sampler.workers.read_if_due(self.timeline.steps_done - 1)

    def stop(self, error: BaseException | None) -> None:
        self.inventories.close()
        with closing(self._counters):
            self.sampler.read()
        self.count_parts()
        if error is not None and is_out_of_memory(error):
            self.at_failure = self.inventories.take(self.timeline.steps_done, error)
            self._ran_out_on_host = read_refusal(message_of(error)).is_on_host

    def add_metrics(self, metrics: Metrics) -> None:
        metrics["prof/memory/peak_bytes"] = self.sampler.peak_bytes()
        metrics["prof/memory/used_bytes"] = self.sampler.used

    def add_holders(self, memory: Memory) -> None:
        """What held the memory that ran out: the parts of the peak, with the owners of what was kept."""
        if self.at_failure is None:
            return
        on_gpu = self.tensor_device != "cpu" and not self._ran_out_on_host
        owners = [*largest_holders(self.at_failure, on_gpu), *memory.growing]
        if memory.build_up is not None and memory.build_up.owner is not None:
            owners.append(memory.build_up.owner)
        holders = list({owner.name: owner for owner in owners}.values())
        if self._ran_out_on_host:
            holders.append(Holder("the workers", memory.worker_bytes or 0, kind="workers"))
        if self.sampler.device is None or not self._ran_out_on_host:
            parts = {
                "parameters": memory.parameter_bytes,
                "gradients": memory.gradient_bytes,
                "optimizer state": memory.optimizer_bytes,
                "activations and the rest": memory.activation_bytes,
            }
            holders += [Holder(name, held or 0, kind="model") for name, held in parts.items()]
        holders.sort(key=lambda holder: -holder.bytes)
        memory.holders = [holder for holder in holders if holder.bytes > 0][:HOLDERS_SHOWN]

    def _kept_bytes(self) -> int:
        """What training had added by the time of the peak, apart from the model's state, and kept between steps."""
        return max(self.sampler.added_by_the_peak() - (self._parts_between_steps - self._parts_at_start), 0)

    def _divide_peak(self, memory: Memory) -> None:
        if self.sampler.device is None and self.tensor_device != "cpu":  # the model is no part of what was measured
            return
        parts = self._parts
        memory.parameter_bytes, memory.buffer_bytes = parts.get("parameter"), parts.get("buffer")
        memory.gradient_bytes, memory.optimizer_bytes = parts.get("gradient"), parts.get("optimizer")
        memory.baseline_bytes = self._baseline
        if self._baseline is None:
            return
        rest = max(self.sampler.peak.value - self._baseline - sum(parts.values()), 0)
        memory.kept_bytes = min(self._kept_bytes(), rest)
        memory.activation_bytes = rest - memory.kept_bytes
        if memory.kept_bytes >= thresholds.LEAST_LEAK_BYTES:
            memory.kept_in = keepers(list(self.inventories.taken), memory.kept_bytes)

    def memory(self) -> Memory:
        memory = self.sampler.describe(self.timeline.warmup_steps, self.room.least_bytes, self.at_failure is not None)
        memory.seconds_until_limit = self.room.seconds_left()
        if self.at_failure is not None:
            memory.batch = self.batches.shapes()
        self._divide_peak(memory)
        steps, inventories = self.timeline.steps_done, list(self.inventories.taken)
        by_epochs = self.sampler.by_epochs(memory)
        if (memory.growth_bytes_per_step or by_epochs.growth_bytes_per_step) and inventories:
            explain_growth(memory, by_epochs, [*inventories, self.at_failure or self.inventories.take(steps)])
        if memory.growth_bytes_per_step and not memory.growing:
            kept_batches = self.batches.kept_batches(memory.growth_bytes_per_step)
            memory.growing = [] if kept_batches is None else [kept_batches]
        if memory.growth_measure == "rss" and not memory.growing:
            explain_heap(memory, self.sampler.kept_by_allocator(self.timeline.warmup_steps))
        if memory.growth_measure == "rss" and not memory.growing and self.tensor_device == "cpu":
            # No batch shows the lengths of generated text, which are new in nearly every step.
            is_generating = GENERATE in self.timeline.recorder.tree.by_path
            explain_new_shapes(memory, steps if is_generating else len(self.batches.sizes), steps)
        filling = 0.0 if memory.growth_bytes_per_step else self.sampler.resident_growth(self.timeline.warmup_steps)
        if filling and inventories:
            explain_filling(memory, filling, inventories[-1])
        workers = self.sampler.workers
        explain_workers(memory, workers.growth(self.timeline.warmup_steps, steps), workers.most_copied, inventories)
        return memory


@dataclass
class BackwardReadings(Collector, Listener):
    """Reads memory around the first steps' backward passes. By a batch's end, activations and gradients may be gone."""

    job = MemoryBreakdown.job

    recorder: Recorder
    breakdown: MemoryBreakdown
    _step: int = 0

    def step_begins(self, step: int) -> None:
        self._step = step
        self.recorder.unlisten(self)
        if step < _STEPS_READ_AROUND_BACKWARD:
            self.recorder.listen(self)
        else:
            self.wake_at = NEVER

    def entered(self, node: Node) -> None:
        if node.path == "gradient/backward" and not self.breakdown.failed:
            self.breakdown.sampler.read()

    def left(self, node: Node) -> None:
        if node.path != "gradient/backward" or self.breakdown.failed:
            return
        self.breakdown.sampler.read()
        if self._step == 0:
            self.breakdown.count_parts()
