"""What the profiler costs the training thread, and how often it can afford a close look at a step."""

import math
from collections import deque
from collections.abc import Callable
from random import Random

FREE_SHARE = 0.005  # of a step. Where a close look costs no more, every step gets one
SAMPLED_SHARE = 0.001  # what the close looks may cost elsewhere, once the run has settled
FIRST_LOOKS = 64
LEAST_RATE = 1 / 128
_LOOKS_WHILE_SETTLING = 16  # more, each time that the run has grown e times as long
_LOOKS_REMEMBERED = 9


class Budget:
    """Code that may be nested sets `spent_s` to what that was as it began, plus its own time. So none counts twice."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.spent_s = 0.0
        self.is_kept = False  # or else every step gets a close look, whatever that costs
        self.open_windows = 0


class Looks:
    """Chooses which of a loop's steps, or of an environment's, get a close look.

    The choice is random, so that it keeps time with nothing that the loop does. Each rank draws the same numbers and
    the rate is a power of two, so a rank that draws less often draws only steps that the others draw.
    """

    def __init__(self, budget: Budget) -> None:
        self.rate = 1.0
        self.is_close = True  # the look at the open step
        self.is_in_doubt = False  # while the other steps are not like those that were drawn, all get a close look
        self.steps_to_a_look = 0  # the one that gets it included; 0 while the next is still to be drawn
        self._budget = budget
        # The global generator belongs to training. With a seed such as 0, this one could draw the same numbers.
        self._draw = Random("lightning_prof").random
        self._count = 0
        self._open: tuple[float, float] | None = None  # the time and the cost so far, as a close look began
        self._cost_shares: deque[float] = deque(maxlen=_LOOKS_REMEMBERED)

    def choose(self, now: float) -> None:
        """A step begins, and the one before it ends."""
        budget = self._budget
        self._count += 1
        if self._open is not None:
            began, spent_s = self._open
            self._open = None
            if now > began and budget.is_kept:
                self._set_rate((budget.spent_s - spent_s) / (now - began))
        if not self.steps_to_a_look:
            self.steps_to_a_look = 1
            while self._draw() >= self.rate:
                self.steps_to_a_look += 1
        self.steps_to_a_look -= 1
        self.is_close = not self.steps_to_a_look or self.is_in_doubt or budget.open_windows > 0
        if self.is_close:
            self._open = now, budget.spent_s

    def pass_over(self, steps: int) -> None:
        """In place of `choose`, for fewer steps than there are to the next look."""
        self._count += steps
        self.steps_to_a_look -= steps

    def _set_rate(self, cost_share: float) -> None:
        self._cost_shares.append(cost_share)
        if self._count <= FIRST_LOOKS:
            return
        usual_share = sorted(self._cost_shares)[len(self._cost_shares) // 2]
        if usual_share <= FREE_SHARE:
            self.rate = 1.0
            return
        settling = _LOOKS_WHILE_SETTLING / (_LOOKS_WHILE_SETTLING + self._count - FIRST_LOOKS)
        wanted = max(SAMPLED_SHARE / usual_share, settling, LEAST_RATE)
        self.rate = 2.0 ** math.floor(math.log2(wanted))
