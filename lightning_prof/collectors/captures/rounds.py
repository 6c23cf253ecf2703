"""Finds a round of rollout and updates for a capture whose window the user has left open.

Only the second rollout shows that the two alternate. So the usual few steps are captured first, and a later round
takes their place.
"""

from itertools import compress

from lightning_prof.recording.timeline import Timeline

_LEAST_SHARE_OF_ROLLOUTS = 0.05  # below this, as for a sample that is generated now and then, the steps say more
# A trace is kept in memory, and grows with its length. A round of few steps is taken at any length.
_LONGEST_ROUND_S = 10.0
_FEW_STEPS = 8


class RoundSearch:
    """The capture starts at any step of a round, and ends at the same step of the next."""

    def __init__(self, timeline: Timeline) -> None:
        self.is_awaited = False
        self.is_being_captured = False
        self._recorder = timeline.recorder
        self._opened_in = 0
        self._usual_steps = 0

    def window_opens(self) -> None:
        rounds = self._recorder.ledger.rounds
        self._opened_in, self._usual_steps = rounds.begun, rounds.earlier_steps

    def has_turned(self) -> bool:
        """Whether a rollout has begun since the window opened."""
        return self._recorder.ledger.rounds.begun != self._opened_in

    def find(self) -> float | None:
        """A round's seconds, once rounds are known to be the run's unit. The search then ends."""
        ledger = self._recorder.ledger
        if not ledger.rounds.finished:
            return None
        self.is_awaited = False
        _, _, row = ledger.rounds.mean(ledger.totals())
        in_rollouts = sum(compress(row, self._recorder.tree.in_collection))
        seconds = in_rollouts + ledger.rounds.earlier_steps * ledger.timed.step_s / max(ledger.timed.steps, 1)
        if in_rollouts < _LEAST_SHARE_OF_ROLLOUTS * seconds:
            return None
        self.is_being_captured = seconds <= _LONGEST_ROUND_S or ledger.rounds.earlier_steps <= _FEW_STEPS
        return seconds

    def is_over(self, steps: int) -> bool:
        """Whether a capture of so many steps holds a round, or has waited in vain."""
        return steps >= self._usual_steps and (self.has_turned() or steps > 2 * self._usual_steps)
