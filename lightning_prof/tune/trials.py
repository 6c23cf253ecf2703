"""Spends the budget on trials, and keeps what each has measured."""

import time
from collections.abc import Callable
from dataclasses import replace

from lightning_prof._secrets import masked_text
from lightning_prof.tune.gain import seconds_a_step
from lightning_prof.tune.length import LEAST_STEPS, probe_seconds, steps_and_warmup
from lightning_prof.tune.messages import Measurement, Order, Settings, TrialFailure

Launch = Callable[[Order, float], Measurement | TrialFailure]

_SLOWEST_TRIAL = 2.5  # times the script's own time for its steps, after which a trial has lost
# A trial has hung after so many times the length of the script's own trial, and so many seconds more.
_HUNG_FACTOR = 3
_HUNG_EXTRA_S = 20.0
_FRESH_TRIALS = 3


class TrialError(Exception):
    """A trial failed, ran out of memory or hung."""

    def __init__(self, failure: TrialFailure) -> None:
        self.outcome = failure.outcome
        self.reason = masked_text(failure.reason, limit=1000)


class OutOfTimeError(Exception):
    """The budget has no room for the trial, or ended during it."""


class Trials:
    """Runs trials within a budget of time."""

    def __init__(
        self,
        launch: Launch,
        budget_s: float,
        announce: Callable[[int, Order], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.count = 0
        self.order = Order(seconds=probe_seconds(budget_s))
        self._launch = launch
        self._budget_s = budget_s
        self._announce = announce
        self._clock = clock
        self._began = clock()
        self._history: list[tuple[Settings, Measurement]] = []
        self._probe_s = self._shortest_s = 0.0

    @property
    def elapsed_s(self) -> float:
        return self._clock() - self._began

    def has_time_for(self, trials: int) -> bool:
        return self.elapsed_s + trials * self._shortest_s < self._budget_s

    def probe(self) -> Measurement:
        """Run the script as it is, and settle the length of the other trials."""
        probe = self._run(self.order, self._budget_s)
        self._probe_s = self._shortest_s = self.elapsed_s
        steps, warmup_steps = steps_and_warmup(probe)
        if probe.report.steps.count < LEAST_STEPS:
            reason = f"It trained for {probe.report.steps.count} steps, and a trial needs {LEAST_STEPS}."
            raise TrialError(TrialFailure("failed", reason))
        seconds = max(_SLOWEST_TRIAL * seconds_a_step(probe) * steps, self.order.seconds or 0.0)
        self.order = Order(steps=steps, warmup_steps=warmup_steps, seconds=seconds, sites=probe.sites)
        return probe

    def run(self, settings: Settings, may_give_up: bool = False, pins_randomness: bool = False) -> Measurement:
        if not self.has_time_for(1):
            raise OutOfTimeError
        seconds = self.order.seconds if may_give_up else None
        order = replace(self.order, settings=settings, seconds=seconds, pins_randomness=pins_randomness)
        limit_s = _HUNG_FACTOR * self._probe_s + _HUNG_EXTRA_S
        if settings.get("compile"):
            limit_s = self._budget_s
        began = self.elapsed_s
        run = self._run(order, limit_s)
        if run.ending == "script_ended" or not run.report.steps.timed:
            reason = f"Training ended after {run.report.steps.count} of {order.steps} steps."
            raise TrialError(TrialFailure("failed", reason))
        if run.ending == "stopped" and not pins_randomness:
            self._shortest_s = min(self._shortest_s, self.elapsed_s - began)
            self._history.append((settings, run))
        return run

    def _run(self, order: Order, limit_s: float) -> Measurement:
        self.count += 1
        self._announce(self.count, order)
        left_s = self._budget_s - self.elapsed_s
        answer = self._launch(order, min(limit_s, left_s))
        if isinstance(answer, Measurement):
            return answer
        if answer.outcome == "timed_out" and left_s <= limit_s:
            raise OutOfTimeError
        raise TrialError(answer)

    def all_with(self, settings: Settings) -> list[Measurement]:
        return [run for its_settings, run in self._history if its_settings == settings]

    def fresh(self, settings: Settings) -> Measurement:
        """A run that is recent enough to stand beside the next, since a machine's speed drifts."""
        recent = [run for its_settings, run in self._history[-_FRESH_TRIALS:] if its_settings == settings]
        return recent[-1] if recent else self.run(settings)
