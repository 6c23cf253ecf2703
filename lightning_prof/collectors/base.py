"""What a collector is, how a run's events reach it, and how its section gets into the report."""

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from lightning_prof._errors import Guard
from lightning_prof.recording.ledger import Span
from lightning_prof.report.schema import Report

NEVER = math.inf
# Values by their keys in the report, such as `memory` or `settings.dataset`. No two collectors give the same key, but
# for `unmeasured`, `internal` and `captures`, to which any may add.
Section = dict[str, Any]
_EVEN_AFTER_A_FAULT = ("stop", "publish")


class Ratio(NamedTuple):
    """A logger metric that is a share, a mean or a rate, as its two sums since the collector was last asked."""

    amount: float
    per: float


Metrics = dict[str, float | Ratio]


class Collector:
    """Holds one run's state for one measurement. Only the methods that a subclass overrides are called.

    A collector needs no `try`: when a method raises, the run warns once, sets `failed`, calls `give_up`, and from
    then on calls only `stop`, `section` and `publish`.
    """

    job = "profiling"  # names the collector in a warning
    failed = False
    why_skipped: str | None = None  # where it failed by giving up an extra pass
    dispatcher: "weakref.ref[Dispatcher] | None" = None
    _wake_at: float = 0

    @property
    def wake_at(self) -> float:
        """The events of earlier steps are skipped."""
        return self._wake_at

    @wake_at.setter
    def wake_at(self, step: float) -> None:
        self._wake_at = step
        dispatcher = None if self.dispatcher is None else self.dispatcher()
        if dispatcher is not None:
            dispatcher.forget_who_is_awake()

    def set_up(self) -> None:
        """Before recording starts. In a Trainer, before the module's `setup`."""

    def start(self) -> None:
        """When recording has started."""

    def epoch_begins(self, epoch: int) -> None:
        """Before the epoch's first step."""

    def step_begins(self, step: int) -> None:
        """Before the fetch. If the fetch gives no batch, this step begins again later."""

    def count_batch(self, batch: Any, span: Span) -> None:
        """Write the batch's size into `span`."""

    def batch_fetched(self, batch: Any) -> None:
        """Before the program gets any batch, in training or not."""

    def batch_on_host(self, batch: Any) -> None:
        """Before a Trainer moves the batch to a device. `count_batch` then gets it as it is there."""

    def batch_done(self, batch: Any) -> None:
        """After the step's work. The batch is None where the loop no longer has it."""

    def first_batch(self, batch: Any) -> None:
        """Once, with a copy of the first batch, in a run that makes extra passes."""

    def step_ended(self, span: Span) -> None:
        """Once the step's time is known."""

    def checkpoint_begins(self, content: Any) -> None:
        """With the object that is about to be saved, where the loop shows that."""

    def epoch_ended(self) -> None:
        """After the epoch's validation."""

    def in_background(self) -> None:
        """On the background thread, at least once a second."""

    def add_metrics(self, metrics: Metrics) -> None:
        """Add this collector's logger metrics."""

    def give_up(self) -> None:
        """End whatever would go on slowing the run, now that this collector has failed."""

    def stop(self, error: BaseException | None) -> None:
        """Release all that the collector holds. It is called however the run ends, even before `start`."""

    def section(self, times: Report) -> Section:
        """This collector's part of the report. The background thread calls this too.

        `times` is only to be read. It has the run's status and the timeline's figures, and no other collector's.
        """
        return {}

    def publish(self, report: Report) -> None:
        """Take the final report, on rank 0."""


class Model(Protocol):
    """What is being trained. The answers can change, as layers and optimizers may be made late."""

    def modules(self) -> Sequence[nn.Module]: ...

    def parameters(self) -> Iterable[Tensor]: ...

    def optimizers(self) -> Sequence[Any]: ...

    def helpers(self) -> Sequence[object]:
        """The other objects whose attributes can hold memory, such as callbacks."""


_Follower = tuple[Collector, Callable[..., Any]]


class Dispatcher:
    """Passes a run's events on to its collectors, and keeps their faults away from training."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._followers: dict[str, list[_Follower]] = {}
        # By a step's event: those who are awake, and the step at which the next one wakes. Most sleep through most
        # steps, and to ask each of them would cost more than all that the others do.
        self._awake: dict[str, tuple[list[_Follower], float]] = {}

    def connect(self, collectors: Sequence[Collector]) -> None:
        """They are notified in this order, and stopped in the reverse."""
        for collector in collectors:
            collector.dispatcher = weakref.ref(self)
        for event, default in vars(Collector).items():
            if event.startswith("_") or not callable(default):
                continue
            self._followers[event] = []
            for collector in collectors:
                if getattr(type(collector), event) is not default:
                    self._followers[event].append((collector, getattr(collector, event)))
        self._followers["stop"].reverse()

    def notify(self, event: str, *args: object, step: int | None = None) -> None:
        """Call each collector's method of that name. An event of a `step` skips those that sleep through it."""
        if step is None:
            followers = self._followers[event]
        else:
            followers, until = self._awake.get(event, ([], 0))
            if step >= until:
                followers = self._find_who_is_awake(event, step)
        for collector, method in followers:
            if collector.failed and event not in _EVEN_AFTER_A_FAULT:
                continue
            try:
                method(*args)
            except Exception as error:  # noqa: BLE001 - it becomes a warning
                self._guard.note_fault(collector.job, error)
                self._give_up(collector)

    def forget_who_is_awake(self) -> None:
        """Any thread may call this."""
        self._awake = {}

    def _find_who_is_awake(self, event: str, step: int) -> list[_Follower]:
        known = self._awake  # if another thread replaces it meanwhile, the answer is not kept
        followers, until = [], NEVER
        for follower in self._followers[event]:
            wake_at = follower[0].wake_at
            if wake_at <= step:
                followers.append(follower)
            else:
                until = min(until, wake_at)
        known[event] = followers, until
        return followers

    def sections(self, times: Report) -> list[Section]:
        sections = []
        for collector, method in self._followers["section"]:
            section = self._guard.ask(collector.job, partial(method, times), None)
            if section is None:
                self._give_up(collector)
            else:
                sections.append(section)
        return sections

    def _give_up(self, collector: Collector) -> None:
        collector.failed = True
        collector.why_skipped = self._guard.skipped.get(collector.job)
        self._guard.call(collector.job, collector.give_up)


def add_sections(report: Report, sections: Sequence[Section]) -> None:
    """The result does not depend on the order of the sections."""
    values: Section = {}
    for section in sections:
        for key, value in section.items():
            if key in ("unmeasured", "internal"):
                getattr(report, key).update(value)
            elif key == "captures":
                report.captures += value
            else:
                assert key not in values, f"two collectors give {key}"
                values[key] = value
    for key in sorted(values):  # a record comes before its fields
        record_name, _, name = key.rpartition(".")
        record = getattr(report, record_name) if record_name else report
        if record is not None:  # or else the collector that makes it has failed
            setattr(record, name, values[key])
