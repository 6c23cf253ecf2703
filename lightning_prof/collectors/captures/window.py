"""The stretch of a run that a capture holds. All captures share this one implementation."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from lightning_prof._errors import Guard
from lightning_prof._units import counted, duration
from lightning_prof.collectors.base import NEVER, Collector, Section
from lightning_prof.collectors.captures.rounds import RoundSearch
from lightning_prof.recording.ledger import Span
from lightning_prof.recording.timeline import Timeline
from lightning_prof.report.captures import Capture
from lightning_prof.report.schema import Report

_AT_SET_UP = -1
CAPTURES_IN_REPORT = 20
_LOOKS = 16  # the next look for a round comes after 1/16 of the steps so far
_LONGEST_WAIT_FOR_UPDATE = 64  # steps, in a loop that does not say how many make an update


@dataclass(frozen=True)
class Window:
    tool: str  # the callback's name
    start_step: int
    num_steps: int
    every_n_steps: int | None = None
    epoch: int | None = None
    ordinal: int = 1  # tells windows of one tool apart
    ends_with_update: bool = False  # then `num_steps` is only the least that it holds
    wants_a_round: bool = False  # where rollouts and updates alternate, a round of both takes its place


class Artifacts(Protocol):
    def add_artifact(self, kind: str, name: str, content: bytes) -> str | None:
        """Return its path, if it could be written."""

    def remove_artifact(self, path: str) -> None: ...


class Updates(Protocol):
    def optimizers(self) -> Sequence[Any]: ...

    def optimizer_steps(self) -> int:
        """Those of this run, without any that a checkpoint has brought."""

    def accumulation(self) -> int | None:
        """How many steps make one update, once that is known."""


@dataclass
class WindowCollector(Collector):
    """Opens and closes a capture. Subclasses fill in the steps of its life, and may watch its steps.

    Used as it is, it records nothing, and only keeps the steps out of the statistics while other ranks record.
    """

    slows_steps = True

    window: Window
    timeline: Timeline
    guard: Guard
    updates: Updates
    artifacts: Artifacts
    world_size: int
    capture: Capture | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.job = self.window.tool
        self.captures: list[Capture] = []
        self.paths: list[str] = []  # the files of the latest capture
        self.refusal: str | None = None
        self._tried = False
        self._round = RoundSearch(self.timeline)
        self._epochs: list[int] = []  # the first and the latest
        self._optimizer_steps_before = self._optimizer_steps = 0

    def prepare(self) -> bool:
        """Do the slow part of opening, outside any step. Return False to stand aside."""
        return True

    def begin(self) -> None:
        """Start to capture."""

    def end(self, failed: bool) -> None:
        """Stop capturing, and release all that others could need."""

    def export(self, capture: Capture, name: str) -> None:
        """Write what was captured. `name` is unique to the window."""

    def discard(self) -> None:
        """Let go of what was captured, in place of `export`."""

    def save(self, kind: str, name: str, content: bytes) -> None:
        path = self.artifacts.add_artifact(kind, name, content)
        if path is not None:
            self.paths.append(path)

    def set_up(self) -> None:
        if self.window.start_step == _AT_SET_UP:
            self._open()

    def epoch_begins(self, epoch: int) -> None:
        first = self._epochs[0] if self._epochs else epoch
        self._epochs = [first, epoch]
        if epoch == self.window.epoch:
            self._open()

    def step_begins(self, step: int) -> None:
        if self.capture is not None:
            return
        if self._round.is_awaited:
            self._look_for_a_round(step)
        else:
            start = self._next_start(step)
            self.wake_at = max(start, step + 1)  # unless it opens
            if step == start:
                self._open()

    def _look_for_a_round(self, step: int) -> None:
        self.wake_at = step + 1 + step // _LOOKS
        seconds = self._round.find()
        if seconds is None:
            return
        if not self._round.is_being_captured:
            self.wake_at = NEVER
            self.warn(
                "no rollout",
                f"holds no rollout, since an iteration of {duration(seconds)} would make a very large capture. To have "
                "one anyway, set epoch, or start_step and num_steps.",
            )
        else:
            self._open()

    def _next_start(self, step: int) -> float:
        first, every = max(self.window.start_step, 0), self.window.every_n_steps
        if self.window.epoch is not None or (step > first and not every):
            return NEVER
        return first if step <= first or not every else step + (first - step) % every

    def step_ended(self, span: Span) -> None:
        capture = self.capture
        if capture is None:
            return
        if not capture.steps:
            capture.first_step, capture.logger_step = span.step, span.logger_step
        capture.steps += 1
        before, self._optimizer_steps = self._optimizer_steps, self.updates.optimizer_steps()
        if self._round.is_being_captured:
            if self._round.is_over(capture.steps):
                self.close()
            return
        is_full = self.window.epoch is None and capture.steps >= self.window.num_steps > 0
        if is_full and (self._optimizer_steps > before or not self._waits_for_update(capture.steps)):
            self.close()

    def _waits_for_update(self, steps: int) -> bool:
        is_training = self.timeline.recorder.tree.stage == "fit" and bool(self.updates.optimizers())
        longest = self.window.num_steps + max(self.updates.accumulation() or 1, _LONGEST_WAIT_FOR_UPDATE)
        return self.window.ends_with_update and is_training and steps < longest

    def epoch_ended(self) -> None:
        if self.window.epoch is not None:
            self.close()

    def give_up(self) -> None:
        self._tried = True
        self.close(failed=True)

    def stop(self, error: BaseException | None) -> None:
        self.close(failed=error is not None)
        if not self._tried and (self._epochs or error is None):
            self.warn("never opened", f"never opened: {self._why_never(error)}")
        every = self.updates.accumulation() or 1
        if every > 1 and any(capture.steps and capture.optimizer_steps == 0 for capture in self.captures):
            self.warn(
                "no optimizer step",
                f"holds no optimizer step, as gradients accumulate over {every} batches. Set num_steps={every}.",
            )

    def section(self, times: Report) -> Section:
        return {"captures": self.captures}

    def _open(self) -> None:
        self._tried = True
        with self.timeline.own_work():
            if not self.prepare():
                return
        self.wake_at = 0
        self._round.window_opens()
        self.timeline.recorder.budget.open_windows += 1
        self.timeline.looks.is_close = True
        self.capture = Capture(self.job, epoch=self.window.epoch)
        self._optimizer_steps_before = self._optimizer_steps = self.updates.optimizer_steps()
        if self.slows_steps:
            self.timeline.slowing_captures += 1
            self.timeline.span.captured = True
        self.begin()

    def close(self, failed: bool = False) -> None:
        timeline, capture = self.timeline, self.capture
        if capture is None:
            return
        self.capture = None
        timeline.recorder.budget.open_windows -= 1
        if self.slows_steps:
            timeline.slowing_captures -= 1
        self.end(failed)
        if self.slows_steps and self.world_size > 1:
            timeline.span.captured = True  # in the next step, the ranks wait for the slowest export
        if not capture.steps and not failed and capture.epoch is None and self.window.start_step != _AT_SET_UP:
            self._tried = bool(self.captures)  # it opened for a fetch that found the loader empty
            return
        if self._round.is_being_captured:
            self._round.is_being_captured = False
            if not self._round.has_turned():  # the rollouts were over, so the first capture stands
                self.discard()
                return
            self.captures = []
            for path in self.paths:
                self.artifacts.remove_artifact(path)
        elif self.window.wants_a_round:
            self._round.is_awaited = not self._round.has_turned()
        self.paths = []
        if timeline.recorder.tree.stage == "fit":
            capture.optimizer_steps = self.updates.optimizer_steps() - self._optimizer_steps_before
        self.captures = [*self.captures, capture][-CAPTURES_IN_REPORT:]
        with timeline.own_work():
            self.export(capture, self._name_of(capture))

    def _name_of(self, capture: Capture) -> str:
        first = self.timeline.steps_done if capture.first_step is None else capture.first_step
        name = f"steps{first}-{first + max(capture.steps, 1) - 1}" if capture.epoch is None else f"epoch{capture.epoch}"
        return name + (f"-{self.window.ordinal}" if self.window.ordinal > 1 else "")

    def _why_never(self, error: BaseException | None) -> str:
        ended = "" if error is None else f" before {type(error).__name__} ended it"
        if not self.timeline.steps_done and error is None:
            return "the run took no step. If it resumed one that had finished, raise max_epochs or max_steps."
        epoch = self.window.epoch
        if epoch is None:
            had = counted(self.timeline.steps_done, "step")
            return f"start_step={self.window.start_step}, but the run had {had}{ended}. Lower start_step."
        had = "epochs {} to {}".format(*self._epochs)
        return f"epoch={epoch}, but the run had {had}{ended}. Choose an epoch that it runs."

    def warn(self, topic: str, message: str) -> None:
        self.guard.warn(f"{self.job} {self.window.ordinal} {topic}", f"{self.job} {message}")

    def stand_aside(self, reason: str) -> bool:
        self.refusal = reason
        self.warn("stands aside", f"stands aside, because {reason}.")
        return False
