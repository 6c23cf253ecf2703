"""Links a trace's events: each kernel to its launch, each launch to its operator, and all of them to a phase."""

from collections.abc import Collection, Iterable
from functools import cached_property

import numpy as np

from lightning_prof.analysis.traces import names
from lightning_prof.analysis.traces.events import Events, Kind
from lightning_prof.analysis.traces.phases import find_phases, training_threads
from lightning_prof.analysis.traces.spans import NONE, Array, Nesting, Spans, find, grouped, take


class Trace:
    """A trace's events, linked to each other.

    `work` lists the kernels, copies and memsets. The arrays that follow it have an entry for each of them.
    """

    def __init__(self, events: Events, phase_paths: Collection[str] | None = None) -> None:
        self.events = events
        self.threads = training_threads(events)
        self.phases = find_phases(events, self.threads, phase_paths)
        self.operators = np.flatnonzero(events.kind == Kind.OPERATOR)
        self.calls = np.flatnonzero(events.kind == Kind.CALL)
        self.parent = np.full(len(events.kind), NONE, np.int32)  # the operator around an operator or a call
        self.operator_nestings: dict[int, Nesting] = {}
        calls_by_lane = dict(self.by_lane(self.calls))
        for lane, operators in self.by_lane(self.operators):
            nesting = self.operator_nestings[lane] = self.nest(operators)
            self.parent[operators] = nesting.parents
            if lane in calls_by_lane:
                calls = calls_by_lane[lane]
                self.parent[calls] = nesting.at(events.middle(calls))
        # torch 1 gave a call another thread's number than its operator.
        strays = self.calls[~np.isin(events.lane[self.calls], list(self.operator_nestings))]
        self.parent[strays] = self._by_external_id(strays)

        self.work = np.flatnonzero(events.kind <= Kind.MEMSET)
        work_links = events.link[self.work]
        call_links = events.link[self.calls]
        self.launch = find(work_links, call_links, self.calls)
        # Work with a lower number than any call was launched before the trace began.
        numbers = call_links[call_links > 0]
        lowest = numbers.min() if len(numbers) else 0
        self.is_earlier = (work_links > 0) & (work_links < lowest)
        # The host's event that stands for the launch: the call or, where it was not recorded, the operator or range.
        self.origin = np.where(self.launch != NONE, self.launch, self._by_external_id(self.work))
        self.origin[self.is_earlier] = NONE
        is_operator = take(events.kind, self.origin) == Kind.OPERATOR
        self.operator = np.where(is_operator, self.origin, take(self.parent, self.origin))
        self.launched_at = events.start[np.where(self.origin != NONE, self.origin, self.work)]
        self.phase = np.where(self.is_earlier, NONE, self.phases.at(self.launched_at))

    def _by_external_id(self, wanted: Array) -> Array:
        """For each event, the operator or range with the same `External id`, or NONE."""
        events = self.events
        hosts = np.flatnonzero(np.isin(events.kind, (Kind.OPERATOR, Kind.RANGE)))
        # Some versions of torch repeat the correlation here, which would match an operator only by chance.
        numbers = np.where(events.external[wanted] == events.link[wanted], NONE, events.external[wanted])
        return find(numbers, events.external[hosts], hosts)

    @property
    def has_kernels(self) -> bool:
        return bool(len(self.work))

    def copied_bytes(self, copies: Array, unknown: int) -> Array:
        """The size of each copy, or `unknown`. `copies` are positions in `work`."""
        sizes = self.events.copied_bytes
        pairs = zip(self.work[copies].tolist(), self.launch[copies].tolist(), strict=True)
        return np.array([sizes.get(copy, sizes.get(launch, unknown)) for copy, launch in pairs], np.int64)

    def by_lane(self, which: Array) -> Iterable[tuple[int, Array]]:
        return grouped(which, self.events.lane[which]).items()

    def nest(self, which: Array) -> Nesting:
        return Nesting(which, self.events.start[which], self.events.end[which])

    def union(self, which: Array) -> Spans:
        return Spans.union(self.events.start[which], self.events.end[which])

    def as_called(self, operators: Array) -> Array:
        """The operators that the program called to run these: `aten::item` for the one inside it that copies."""
        return take(self._outermost, operators)

    @cached_property
    def _outermost(self) -> Array:
        """For each event, the last of the unbroken chain of library operators around it, or the event itself."""
        is_library = self.events.named(Kind.OPERATOR, names.LIBRARY_OPERATOR)
        climbs = (self.parent != NONE) & is_library[self.parent]
        reached = np.where(climbs, self.parent, np.arange(len(self.parent), dtype=np.int32))
        while True:  # each round doubles the distance climbed, so deep nesting costs few rounds
            further = reached[reached]
            if np.array_equal(further, reached):
                return reached
            reached = further
