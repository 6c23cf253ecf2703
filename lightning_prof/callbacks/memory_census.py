"""Follows memory through a run, and says what the peak, a leak or running out is made of."""

from contextlib import closing
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightning_prof.callbacks.failure import is_out_of_memory
from lightning_prof.callbacks.holdings import ByteCount, attribute_holdings
from lightning_prof.callbacks.leaks import HOLDERS_SHOWN, Inventory, explain_growth
from lightning_prof.callbacks.memory_gauge import Gauge
from lightning_prof.callbacks.probe import is_a
from lightning_prof.callbacks.session import Session
from lightning_prof.callbacks.tool import NEVER, Tool
from lightning_prof.hardware.host import HostCounters
from lightning_prof.recording.recorder import Listener
from lightning_prof.recording.tree import Node
from lightning_prof.report.schema import Report
from lightning_prof.report.sections import Holder

_READ_EVERY_S = 0.25
_READ_AT_MOST_EVERY_S = 0.05
_READ_EVERY_STEPS = 256
_STEPS_ALL_READ = 16
_GROWTH_WORTH_A_LOOK_BYTES = 8e6


class Census(Tool):
    job = "MemoryAudit"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._parts: dict[str, int] = {}
        self._baseline: int | None = None
        self._read_at = (0, 0.0)  # the step and the time
        self._next_census = 0
        self._held_early: Inventory | None = None
        self._held_later: Inventory | None = None
        self._used_early = 0
        self._holders: list[Holder] = []

    def set_up(self) -> None:
        # After `fit`, people call `test` and then read the counters, so only `fit` may reset them.
        session = self.session
        self._counters = HostCounters()
        self.gauge = Gauge(session.device, self._counters, may_reset=session.stage == "fit")

    def start(self) -> None:
        self.gauge.read()
        self._baseline = max(self.gauge.used - self.count_parts(), 0)

    def count_parts(self) -> int:
        """Count the model's state, keep each part's maximum, and return their present sum."""
        module, trainer = self.session.module, self.session.trainer
        count = ByteCount(trainer.strategy.root_device.type if self.gauge.cuda else "cpu")
        optimizers = [getattr(optimizer, "optim", optimizer) for optimizer in trainer.optimizers]  # ZeRO's local one
        state = tree_leaves([list(getattr(optimizer, "state", {}).values()) for optimizer in optimizers])
        parts = {
            "parameter": count.of(module.parameters()),
            "buffer": count.of(module.buffers()),
            "gradient": count.of(parameter.grad for parameter in module.parameters()),
            "optimizer": count.of(value for value in state if isinstance(value, Tensor)),
        }
        self._parts = {name: max(size, self._parts.get(name, 0)) for name, size in parts.items()}
        return sum(parts.values())

    def batch_done(self, batch: Any) -> None:
        session = self.session
        step, now = session.steps_done - 1, session.recorder.last
        self.gauge.read(step)
        if step >= self._next_census:
            with session.own_work():
                self._take_census(step)
        # The counters keep the peak between readings, unless something else resets them.
        if step >= _STEPS_ALL_READ and not self.gauge.peak.was_reset:
            step_s = max(now - self._read_at[1], 1e-9) / (step - self._read_at[0])
            dense_enough = max(step / 32, min(_READ_AT_MOST_EVERY_S / step_s, step / 6))  # to see growth
            self.sleep_until(step + min(dense_enough, _READ_EVERY_S / step_s, _READ_EVERY_STEPS))
        self._read_at = (step, now)

    def _take_census(self, step: int) -> None:
        """The slow readings, on ever rarer steps."""
        self._next_census = 4 * step + 1
        self.count_parts()
        self.gauge.read_driver()
        if step >= 1 and self._held_early is None:
            self.gauge.read_workers(at_once=True)
            self._held_early, self._used_early = self._inventory(), self.gauge.used
        elif self._held_early is not None and self.gauge.used > self._used_early + _GROWTH_WORTH_A_LOOK_BYTES:
            self._held_later = self._inventory()  # what has grown may be emptied before the end

    def epoch_ended(self) -> None:
        self.gauge.read()

    def extra_pass_begins(self) -> None:
        self.gauge.read()

    def extra_pass_ended(self) -> None:
        self.gauge.forget_since_last_read()

    def in_background(self) -> None:
        self.gauge.read_workers()

    def stop(self, error: BaseException | None) -> None:
        with closing(self._counters):
            self.gauge.read()
        self.count_parts()
        if is_out_of_memory(error):
            self._holders = self._largest_holders()

    def add_metrics(self, metrics: dict[str, float]) -> None:
        metrics["prof/memory/peak_bytes"] = self.gauge.peak_bytes()
        metrics["prof/memory/used_bytes"] = self.gauge.used

    def _inventory(self) -> Inventory:
        session = self.session
        callbacks = [
            one for one in session.trainer.callbacks if one not in session.callbacks and not is_a(one, "ProgressBar")
        ]
        return Inventory(
            session.steps_done, attribute_holdings(session.module, [*callbacks, session.trainer.datamodule])
        )

    def _largest_holders(self) -> list[Holder]:
        names = {
            "parameter": "parameters",
            "buffer": "buffers",
            "gradient": "gradients",
            "optimizer": "optimizer state",
        }
        holders = [Holder(names[part], size) for part, size in self._parts.items()]
        now = self._inventory()
        holdings, early = now.holdings, (self._held_early or now).holdings
        holders += [Holder(name, int(held.bytes), round(held.tensors)) for name, held in holdings.items()]
        added = sum(held.bytes for held in holdings.values()) - sum(held.bytes for held in early.values())
        rest = self.gauge.peak.value - (self._baseline or 0) - sum(self._parts.values()) - max(added, 0)
        holders.append(Holder("activations and the rest", int(rest)))
        return sorted((one for one in holders if one.bytes > 0), key=lambda one: -one.bytes)[:HOLDERS_SHOWN]

    def describe(self, report: Report) -> None:
        memory = report.memory = self.gauge.describe(self.session.options.warmup_steps)
        parts = self._parts
        memory.parameter_bytes, memory.buffer_bytes = parts.get("parameter"), parts.get("buffer")
        memory.gradient_bytes, memory.optimizer_bytes = parts.get("gradient"), parts.get("optimizer")
        memory.baseline_bytes, memory.holders = self._baseline, self._holders
        if self._baseline is not None:
            memory.activation_bytes = max(self.gauge.peak.value - self._baseline - sum(parts.values()), 0)
        if memory.growth_bytes_per_step is None:
            report.unmeasured["memory.growth_bytes_per_step"] = "the run had too few steps"
        elif memory.growth_bytes_per_step and self._held_early is not None:
            explain_growth(memory, self._held_early, self._held_later, self._inventory())


class GradientCount(Tool, Listener):
    """In the first step, counts gradients right after backward: by the batch's end they may have been dropped."""

    job = Census.job

    def __init__(self, session: Session, census: Census) -> None:
        super().__init__(session)
        self._census = census

    def step_begins(self, step: int) -> None:
        self.session.recorder.unlisten(self)
        if step == 0:
            self.session.recorder.listen(self)
        else:
            self.sleep_until(NEVER)

    def left(self, node: Node) -> None:
        if node.path == "gradient/backward":
            self._census.count_parts()
