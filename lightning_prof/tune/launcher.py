"""Runs each trial in a fresh process of the sandbox, within the budget."""

import os
import signal
from collections.abc import Sequence

from lightning_prof._errors import is_out_of_memory
from lightning_prof.loops.command_options import CommandOptions, entry_for
from lightning_prof.sandbox.host import Host
from lightning_prof.sandbox.launch import Outcome, Program
from lightning_prof.tune.messages import Measurement, Order, TrialFailure
from lightning_prof.tune.settings import unset_variables

_START = "lightning_prof.tune.trial.start:start"


class Launcher:
    def __init__(self, command: Sequence[str], host: Host) -> None:
        """`command` is what follows `python`."""
        self.output = ""  # the end of what the latest trial printed
        self._command, self._host = command, host

    def __call__(self, order: Order, limit_s: float) -> Measurement | TrialFailure:
        outcome = self._host.run(Program(self._command, order, Measurement, self._variables(order), _START), limit_s)
        self.output = outcome.output
        if isinstance(outcome.answer, Measurement):
            return outcome.answer
        failure: TrialFailure = outcome.answer or _failure(outcome, limit_s)
        failure.reason += outcome.suspicion()
        return failure

    def _variables(self, order: Order) -> dict[str, str | None]:
        timer = entry_for("StepTimer", warmup_steps=order.warmup_steps, sample_stacks=order.steps is None)
        options = CommandOptions(str(self._host.run_folder / "profile"), [timer], is_trial=True)
        return {
            "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),  # the order of a set may decide a vocabulary
            **dict.fromkeys(unset_variables(order.settings)),
            "LIGHTNING_PROF": "1",
            **options.as_variables(),
        }


def _failure(outcome: Outcome, limit_s: float) -> TrialFailure:
    """Why a trial left no answer."""
    if outcome.status is None:
        return TrialFailure("timed_out", f"It had not finished its steps after {limit_s:.0f} s.")
    if outcome.status == 0:
        return TrialFailure("failed", "It ended without a training step.")
    if outcome.status < 0:
        return TrialFailure("out_of_memory" if outcome.status == -signal.SIGKILL else "failed", outcome.ending())
    last_line = outcome.output.strip().rpartition("\n")[2]
    is_memory = last_line.startswith("MemoryError") or is_out_of_memory(RuntimeError(last_line))
    return TrialFailure("out_of_memory" if is_memory else "failed", last_line or outcome.ending())
