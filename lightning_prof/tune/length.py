"""How long a trial is. The probe finds a number of steps, and every later trial takes exactly those."""

from collections.abc import Sequence

from lightning_prof.tune.messages import Measurement

LEAST_STEPS = 8
_ENOUGH_STEPS = 64
_ENOUGH_EPOCHS = 3
_LONGEST = 3  # times the probe's seconds, which it may take to reach those steps or epochs
_LEAST_WARMUP_STEPS = 3


def probe_seconds(budget_s: float) -> float:
    return max(budget_s / 100, 1.5)


def has_probed_enough(steps: int, updates: int, epoch_starts: Sequence[int], share_of_time: float) -> bool:
    """Whether the probe may stop.

    Short epochs are taken whole, so that validation and a loader's restarts weigh what they do in the real run.
    """
    if share_of_time >= _LONGEST:
        return steps >= LEAST_STEPS
    if share_of_time < 1 or updates < 2:
        return False
    if not epoch_starts:
        return steps >= _ENOUGH_STEPS
    return len(epoch_starts) >= _ENOUGH_EPOCHS and epoch_starts[-1] == steps - 1


def steps_and_warmup(probe: Measurement) -> tuple[int, int]:
    """The steps of each later trial, and how many of them are warm-up.

    The warm-up is long, since workers fill their queue during start-up, and those batches would seem to be free.
    """
    steps = probe.report.steps.count
    if probe.ending == "script_ended":
        # A trial must stop inside the loop, and a plain loop's last step shows its end only after the script's.
        steps -= 1
    warmup = steps // 4
    for start in probe.epoch_starts:
        if steps / 5 <= start <= steps / 2:
            warmup = start  # whole epochs, where they are of about that length
            break
    return steps, max(warmup, _LEAST_WARMUP_STEPS)
