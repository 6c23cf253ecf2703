"""How much time a change saves, and when that is sure enough to act on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal

from lightning_prof.analysis.comparison import compare
from lightning_prof.tune.messages import Measurement

Judgement = Literal["faster", "no_gain", "slower", "too_noisy"]

# The interval is looked at after every pair, and for the best of several values, so its being above zero would often be
# luck. It must stay so when it is widened, and few pairs settle only a large gain, in percent.
_WIDENING = 2.5
_LEAST_GAIN = {1: math.inf, 2: 25.0, 3: 12.0, 4: 8.0}
_WORTH_AN_EDIT = 2.0
_NOT_TO_BE_MISSED = 10.0
_MOST_PAIRS = 7
_LEAST_ONE_OFF_S = 1.0


@dataclass
class Gain:
    """Less time a sample, in percent, with its 90% interval."""

    gain_percent: float
    low_percent: float
    high_percent: float
    pairs: int

    @classmethod
    def between(cls, base: Sequence[Measurement], new: Sequence[Measurement]) -> "Gain":
        change = compare([run.report for run in base], [run.report for run in new]).total
        # A gain is a fall in time, so the ends of the interval change places.
        return cls(
            gain_percent=_as_gain(change.percent),
            low_percent=_as_gain(change.high_percent),
            high_percent=_as_gain(change.low_percent),
            pairs=len(new),
        )

    def judgement(self, is_likely: bool) -> Judgement | None:
        """The verdict, or None while another pair is worth its time.

        What `is_likely` to help is not dropped for one poor run.
        """
        margin = self.gain_percent - self.low_percent
        least_gain = _LEAST_GAIN.get(self.pairs, _WORTH_AN_EDIT)
        if self.low_percent > least_gain and self.gain_percent > _WIDENING * margin:
            return "faster"
        if self.pairs == 1 and is_likely:
            has_lost = self.high_percent < -_NOT_TO_BE_MISSED
        elif self.pairs == 1:
            has_lost = self.gain_percent < _WORTH_AN_EDIT
        else:
            has_lost = self.gain_percent < 2 * _WORTH_AN_EDIT and self.unproven() != "too_noisy"
        if has_lost or self.pairs >= _MOST_PAIRS:
            return self.unproven()
        return None

    def unproven(self) -> Judgement:
        """The verdict on a change that has not been shown to be faster."""
        if self.high_percent < 0:
            return "slower"
        if self.high_percent < _NOT_TO_BE_MISSED or self.gain_percent < 0:
            return "no_gain"
        return "too_noisy"


def _as_gain(percent_more_time: float | None) -> float:
    return round(-(percent_more_time or 0.0), 2)


def one_off_cost(base: Sequence[Measurement], new: Sequence[Measurement]) -> tuple[float, int] | None:
    """The seconds that a faster setting takes to start, as by compiling, and the steps that win them back."""
    change = compare([run.report for run in base], [run.report for run in new]).total
    step_s = median(seconds_a_step(run) for run in base)
    saved_s = step_s * (1 - change.new_s / change.base_s)
    # Only the first run pays in full, as the later ones find its cache.
    seconds = new[0].warmed_up_s - median(run.warmed_up_s for run in base) + saved_s * new[0].report.steps.warmup
    if seconds >= _LEAST_ONE_OFF_S and saved_s > 0:
        return round(seconds, 2), round(seconds / saved_s)
    return None


def seconds_a_step(run: Measurement) -> float:
    """The time of one step, with its share of what happens between steps."""
    comparison = compare(run.report, run.report)
    if comparison.unit != "sample":
        return comparison.total.base_s
    samples = (run.report.steps.samples_per_step or 1) * run.report.system.world_size
    return comparison.total.base_s * samples
