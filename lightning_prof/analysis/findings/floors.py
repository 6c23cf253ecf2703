"""When a cost is worth a finding."""

from lightning_prof._units import duration
from lightning_prof.report.schema import Report
from lightning_prof.report.shares import steady_total, timeline_seconds

LEAST_SHARE = 0.10  # of the run's steady time
LEAST_SECONDS = 0.5
LEAST_SECONDS_A_CALL = 0.001  # below this it is Lightning's own overhead beside a tiny model
LEAST_FOR_A_BRIEF_LINE = (0.0005, 1 / 3)  # seconds a step and share of steady time, for a line that takes less
LEAST_SHARE_OF_A_COST = 0.15  # that a line must explain, to be named as its place
LEAST_QUEUED = (1.0, 0.3)  # seconds and share of the time, spent waiting for a CPU that other processes have
NEARLY_ALL_CPU_TIME = 0.85  # a process that gets this share of its CPUs has no other process to blame
LEAST_GROWTH = 0.3  # of an early step's time
LEAST_UPDATE = 0.5  # of the time in forward and backward
LEAST_STARTUP = (1.0, 0.10)  # seconds and share of the whole, for a known part of start-up
LEAST_OTHER_STARTUP = (3.0, 0.25)  # for the rest, which holds unavoidable work such as starting a GPU
MOST_STALLED_STEPS = 0.25  # more than this share is a slow phase, not a stall
LONGEST_EXPECTED_PAUSE_S = 300.0  # after this, a checkpoint or a first step counts as a hang too
LEAST_HEADROOM = 0.10  # of capacity
LEAST_LEAK_BYTES = 64e6
NEAR_LIMIT_STEPS = 100_000  # a smaller leak counts too if it would reach the limit within these


def matters(report: Report, seconds: float, calls: int = 1) -> bool:
    floor = max(LEAST_SECONDS, LEAST_SHARE * steady_total(report.phases), LEAST_SECONDS_A_CALL * calls)
    return seconds >= floor


def line_matters(report: Report, seconds: float) -> bool:
    steps, (least_s, least_share) = max(report.steps.timed, 1), LEAST_FOR_A_BRIEF_LINE
    is_large_part = seconds >= max(LEAST_SECONDS, least_s * steps, least_share * steady_total(report.phases))
    return is_large_part or matters(report, seconds, steps)


def cost(report: Report, seconds: float) -> str:
    steady = max(steady_total(report.phases), seconds)
    whole = "the run" if steady > 0.99 * timeline_seconds(report.phases) else "steady time"
    return f"{duration(seconds)} ({seconds / steady:.0%} of {whole})"
