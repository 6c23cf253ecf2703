"""Where the user's own code was at each time: in which function, and in which `record_function`."""

import numpy as np

from lightning_prof.analysis.traces import names
from lightning_prof.analysis.traces.events import Kind
from lightning_prof.analysis.traces.spans import Array, take
from lightning_prof.analysis.traces.trace import Trace


class Callers:
    """Both answers are positions in the trace's names. Functions are known only with `with_stack=True`."""

    def __init__(self, trace: Trace) -> None:
        events = self._events = trace.events
        trains = np.isin(events.lane, trace.threads.lanes)
        self.places = {index: place for index, name in enumerate(events.names) if (place := names.users_place(name))}
        frames = np.flatnonzero(trains & (events.kind == Kind.FRAME) & np.isin(events.name, list(self.places)))
        ranges = np.flatnonzero(trains & (events.kind == Kind.RANGE))
        paths = set(trace.phases.paths)
        marks = []
        for index in np.unique(events.name[ranges]).tolist():
            name = events.names[index]
            if not (name in paths or names.STEP.search(name) or names.foreign_phase(name)):
                marks.append(index)
        self._frames, self._marks = trace.nest(frames), trace.nest(ranges[np.isin(events.name[ranges], marks)])
        self.edges = np.r_[self._frames.edges[1:], self._marks.edges[1:]]

    def function_at(self, times: Array) -> Array:
        return take(self._events.name, self._frames.at(times))

    def mark_at(self, times: Array) -> Array:
        return take(self._events.name, self._marks.at(times))
