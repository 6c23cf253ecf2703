"""Estimates what the profiler has added to the run."""

from collections import deque
from collections.abc import Callable
from statistics import median
from types import SimpleNamespace

from torch.compiler import is_dynamo_compiling

from lightning_prof._errors import Guard
from lightning_prof._patches import with_shortcut
from lightning_prof.collectors.base import Collector, Section
from lightning_prof.recording.marks import automatic_phase
from lightning_prof.recording.recorder import Recorder
from lightning_prof.report.schema import Report

_TRIALS_KEPT = 15
_TRIAL = automatic_phase("other/trial")


class Overhead(Collector):
    """Adds up the time in the profiler's handlers, in its wrappers and phase boundaries, and its threads' CPU time.

    Wrappers and boundaries are too brief to time each one. So they are tried on ever rarer steps, when the caches are
    as cold as they are for the others.
    """

    job = "estimating the overhead"

    def __init__(self, recorder: Recorder, threads_cpu_s: Callable[[], float], sync_device: bool) -> None:
        self._recorder, self._threads_cpu_s, self._sync_device = recorder, threads_cpu_s, sync_device
        self._trial = Recorder(recorder.clock, Guard(is_silent=True))
        thread = SimpleNamespace(recorder=self._trial)
        self._wrapped = with_shortcut(id, id, _TRIAL.name, thread, is_dynamo_compiling)
        self._phases_s: deque[float] = deque(maxlen=_TRIALS_KEPT)
        self._wrappers_s: deque[float] = deque(maxlen=_TRIALS_KEPT)
        self._spent_before_s = 0.0

    def start(self) -> None:
        self._trial.frame_of(_TRIAL)  # or the first trial would time making it
        self._spent_before_s = self._spent_s()

    def _spent_s(self) -> float:
        return self._recorder.budget.spent_s + self._threads_cpu_s()

    def step_begins(self, step: int) -> None:
        began = self._recorder.clock()
        self._trial.enter(_TRIAL)
        self._trial.leave(_TRIAL)
        between = self._recorder.clock()
        self._wrapped(step)
        self._wrappers_s.append(self._recorder.clock() - between)
        self._phases_s.append(between - began)
        self.wake_at = step + 1 + step // 4

    def section(self, times: Report) -> Section:
        if not times.wall_s:
            return {"unmeasured": {"overhead_share": "no time has been recorded"}}
        if self._sync_device:
            return {
                "unmeasured": {"overhead_share": "with sync_device, its waits cannot be told from the device's work"}
            }
        boundaries_s = sum(self._recorder.tree.calls()) * median(list(self._phases_s) or [0.0])
        wrappers_s = self._recorder.hooked_calls * median(list(self._wrappers_s) or [0.0])
        added_s = self._spent_s() - self._spent_before_s + boundaries_s + wrappers_s
        return {"overhead_share": min(added_s / times.wall_s, 1.0)}
