"""The stretch of a run that a capture holds. All captures share this one implementation."""

from dataclasses import dataclass
from pathlib import Path

from lightning_prof._errors import InputError
from lightning_prof._units import counted
from lightning_prof.callbacks.base import ProfilerCallback
from lightning_prof.callbacks.options import check_count, require
from lightning_prof.callbacks.session import Session
from lightning_prof.callbacks.tool import NEVER, Tool
from lightning_prof.recording.ledger import Span
from lightning_prof.report.schema import Report
from lightning_prof.report.sections import Capture

AT_SET_UP = TO_THE_END = -1
_CAPTURES_IN_REPORT = 20


@dataclass(frozen=True)
class Window:
    start_step: int | None  # None: the first step after warm-up
    num_steps: int
    every_n_steps: int | None
    epoch: int | None


class WindowCallback(ProfilerCallback):
    _one_of_a_kind = False
    _default_num_steps = 3
    _earliest_step = 0

    def __init__(
        self,
        *,
        start_step: int | None,
        num_steps: int | None,
        every_n_steps: int | None,
        epoch: int | None,
        dirpath: str | Path | None,
        warmup_steps: int | None,
        sync_device: bool | None,
    ) -> None:
        super().__init__(dirpath=dirpath, warmup_steps=warmup_steps, sync_device=sync_device)
        check_count(self, "start_step", start_step, self._earliest_step, optional=True)
        check_count(self, "epoch", epoch, 0, optional=True)
        if num_steps != TO_THE_END:
            check_count(self, "num_steps", num_steps, 1, optional=True)
        if epoch is not None and (start_step, num_steps, every_n_steps) != (None, None, None):
            raise InputError(
                f"{type(self).__name__}: a window is either epoch, or start_step, num_steps and every_n_steps. "
                "Leave one kind out."
            )
        num_steps = self._default_num_steps if num_steps is None else num_steps
        check_count(self, "every_n_steps", every_n_steps, max(num_steps, 1), optional=True)
        repeats_endless = every_n_steps is not None and num_steps == TO_THE_END
        require(self, "every_n_steps", every_n_steps, not repeats_endless, "left out when num_steps is -1")
        self._window = Window(start_step, num_steps, every_n_steps, epoch)


class WindowTool(Tool):
    """Opens and closes a capture. Subclasses fill in the four steps of its life, and may watch its steps."""

    slows_steps = True

    def __init__(self, session: Session, callback: WindowCallback) -> None:
        super().__init__(session)
        self.job = type(callback).__name__
        self.capture: Capture | None = None
        self.window = window = callback._window
        self._first_step = session.options.warmup_steps if window.start_step is None else window.start_step
        self._captures: list[Capture] = []
        self._tried = False
        self._epochs: list[int] = []  # the first and the latest
        self._optimizer_steps_before = 0
        self._ordinal = session.tools.number_for(self.job)

    def prepare(self) -> bool:
        """Do the slow part of opening, outside any step. Return False to stand aside."""
        return True

    def begin(self) -> None:
        """Start to capture."""

    def end(self, failed: bool) -> None:
        """Stop capturing, and release all that others could need."""

    def export(self, capture: Capture, name: str) -> None:
        """Write what was captured. `name` is unique to the window and the rank."""

    def set_up(self) -> None:
        if self._first_step == AT_SET_UP:
            self._open()

    def epoch_begins(self, epoch: int) -> None:
        self._epochs[1:] = [epoch] if self._epochs else [epoch, epoch]
        if epoch == self.window.epoch:
            self._open()

    def step_begins(self, step: int) -> None:
        if self.capture is None:
            start = self._next_start(step)
            self.sleep_until(max(start, step + 1))  # unless it opens
            if step == start:
                self._open()

    def _next_start(self, step: int) -> float:
        first, every = max(self._first_step, 0), self.window.every_n_steps
        if self.window.epoch is not None or (step > first and not every):
            return NEVER
        return first if step <= first or not every else step + (first - step) % every

    def step_ended(self, span: Span) -> None:
        if (capture := self.capture) is not None:
            if not capture.steps:
                capture.first_step, capture.logger_step = span.step, span.logger_step
            capture.steps += 1
            if self.window.epoch is None and capture.steps == self.window.num_steps:
                self.close()

    def epoch_ended(self) -> None:
        if self.window.epoch is not None:
            self.close()

    def stop(self, error: BaseException | None) -> None:
        self.close(failed=error is not None)
        if not self._tried and self._epochs:
            self._warn("never opened", f"never opened: {self._why_never(error)}")

    def describe(self, report: Report) -> None:
        report.captures += self._captures

    def _open(self) -> None:
        session = self.session
        self._tried = True
        with session.own_work():
            if not self.prepare():
                return
        self.sleep_until(0)
        self.capture = Capture(self.job, epoch=self.window.epoch)
        self._optimizer_steps_before = session.probe.optimizer_steps()
        if self.slows_steps:
            session.slowing_captures += 1
            session.span.captured = True
        self.begin()

    def close(self, failed: bool = False) -> None:
        session, capture = self.session, self.capture
        if capture is None:
            return
        self.capture = None
        session.slowing_captures -= self.slows_steps
        self.end(failed)
        if self.slows_steps and session.trainer.world_size > 1:
            session.span.captured = True  # in the next step, the ranks wait for the slowest export
        if not capture.steps and not failed and capture.epoch is None and self._first_step != AT_SET_UP:
            self._tried = bool(self._captures)  # it opened for a fetch that found the loader empty
            return
        if session.stage == "fit":
            capture.optimizer_steps = session.probe.optimizer_steps() - self._optimizer_steps_before
            if capture.steps and not capture.optimizer_steps and session.trainer.accumulate_grad_batches > 1:
                every = session.trainer.accumulate_grad_batches
                self._warn(
                    "no optimizer step",
                    f"holds no optimizer step, as gradients accumulate over {every} batches. Set num_steps={every}.",
                )
        self._captures = [*self._captures, capture][-_CAPTURES_IN_REPORT:]
        with session.own_work():
            self.export(capture, self._name_of(capture))

    def _name_of(self, capture: Capture) -> str:
        first = self.session.steps_done if capture.first_step is None else capture.first_step
        name = f"steps{first}-{first + max(capture.steps, 1) - 1}" if capture.epoch is None else f"epoch{capture.epoch}"
        return f"rank{self.session.trainer.global_rank}.{name}" + (f"-{self._ordinal}" if self._ordinal > 1 else "")

    def _why_never(self, error: BaseException | None) -> str:
        ended = "" if error is None else f" before {type(error).__name__} ended it"
        if (epoch := self.window.epoch) is None:
            had = counted(self.session.steps_done, "step")
            return f"start_step={self._first_step}, but the run had {had}{ended}. Lower start_step."
        had = "epochs {} to {}".format(*self._epochs)
        return f"epoch={epoch}, but the run had {had}{ended}. Choose an epoch that it runs."

    def _warn(self, topic: str, message: str) -> None:
        self.session.guard.warn(f"{self.job} {self._ordinal} {topic}", f"{self.job} {message}")

    def stand_aside(self, reason: str) -> bool:
        self._warn("stands aside", f"stands aside, because {reason}.")
        return False
