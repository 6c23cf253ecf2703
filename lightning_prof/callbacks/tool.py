"""What a callback adds to a run. Callbacks hold options; tools hold one run's state."""

import math
from typing import TYPE_CHECKING, Any

from lightning_prof.recording.ledger import Span
from lightning_prof.report.schema import Report

if TYPE_CHECKING:
    from lightning_prof.callbacks.session import Session

NEVER = math.inf


class Tool:
    """Only the methods that a subclass overrides are called. After one raises, only `stop` and those below it."""

    job = "profiling"  # names the tool in a warning

    def __init__(self, session: "Session") -> None:
        self.session = session
        self.idle_until: float = 0

    def sleep_until(self, step: float) -> None:
        """Skip `step_begins`, `batch_done` and `step_ended` before `step`."""
        self.idle_until = step
        self.session.tools.reschedule()

    def set_up(self) -> None:
        """Before the module's `setup`. There is no recorder yet."""

    def start(self) -> None:
        """At `on_train_start`, or the stage's like."""

    def epoch_begins(self, epoch: int) -> None:
        pass

    def step_begins(self, step: int) -> None:
        """Before the fetch. If the fetch gives no batch, this step begins again later."""

    def batch_done(self, batch: Any) -> None:
        pass

    def step_ended(self, span: Span) -> None:
        pass

    def epoch_ended(self) -> None:
        pass

    def in_background(self) -> None:
        """On the watchdog's thread, many times a second."""

    def add_metrics(self, metrics: dict[str, float]) -> None:
        """Add this tool's logger metrics."""

    def extra_pass_begins(self) -> None:
        """Before the profiler runs a step of its own."""

    def extra_pass_ended(self) -> None:
        pass

    def free_torch_profiler(self) -> None:
        """A capture is about to need torch's one profiler."""

    def stop(self, error: BaseException | None) -> None:
        """Release all that the tool holds. It is called however the run ends, even before `start`."""

    def describe(self, report: Report) -> None:
        """Fill in this tool's part of the report. The watchdog calls this too, from its own thread."""

    def publish(self, report: Report) -> None:
        """Take the final report, on rank 0."""
