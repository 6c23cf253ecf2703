"""Files each sample under the phase and the step in which it was taken."""

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import repeat
from operator import attrgetter
from typing import NamedTuple

from lightning_prof._atomic import kept_readings, readings_of
from lightning_prof._phases import OWN_WORK, RANK_WAIT, STAGE_PHASE, STARTUP, is_steady
from lightning_prof.collectors.base import NEVER, Collector, Section
from lightning_prof.collectors.gpu import GpuWatch
from lightning_prof.collectors.lines.idleness import (
    add_idleness_to_lines,
    find_segments,
    fit_to_measure,
    idleness_by_phase,
)
from lightning_prof.collectors.lines.summary import clues_in, costliest_lines, fitted, judgements_of, summarize_samples
from lightning_prof.collectors.lines.tally import Key, Tally, tally_for
from lightning_prof.hooks.installer import installed
from lightning_prof.hooks.python import WORKER_HOOKS
from lightning_prof.recording.ledger import Span
from lightning_prof.recording.recorder import MAX_PHASE_SAMPLES, PhaseSample
from lightning_prof.recording.timeline import Timeline
from lightning_prof.recording.tree import plus
from lightning_prof.report.lines import Line, Place, Samples
from lightning_prof.report.schema import Report
from lightning_prof.report.times import SlowStep
from lightning_prof.sampler.sites import Site, SiteReader
from lightning_prof.sampler.stacks import Stack
from lightning_prof.sampler.thread import JOB, Locator, Sample, Sampler

_MAX_PLACES_IN_A_STEP = 32


class _Moment(NamedTuple):
    phase_sample: PhaseSample
    span: Span
    step: int
    offset_s: float  # the phase's own time in this span so far, which inner phases do not reset


def _moment(
    reading: tuple[tuple[bool, int, float, Span, int], tuple[float, ...], PhaseSample, float],
) -> _Moment | None:
    (is_recording, index, since, span, step), row, phase_sample, now = reading
    phase_sample["at"] = now
    return _Moment(phase_sample, span, step, sum(row[index : index + 1]) + now - since) if is_recording else None


def _note_place(span: Span, key: Key, seconds: float) -> None:
    """A step keeps its own lines, in case it turns out to be a stall."""
    phase, where, site = key
    if site.place is not None and site.kind != "worker" and where != "gil_holder":
        places = span.places = span.places or {}
        if (phase, site.place) in places or len(places) < _MAX_PLACES_IN_A_STEP:
            places[phase, site.place] = places.get((phase, site.place), 0.0) + seconds


@dataclass
class Lines(Collector):
    job = JOB

    timeline: Timeline
    sampler: Sampler
    user_paths: Callable[[], tuple[str, ...]]
    startup_parts: Mapping[str, str]  # by the name of the function that each is
    gpu: GpuWatch | None = None
    _tallies: dict[Key, Tally] = field(default_factory=dict)
    _filing: threading.Lock = field(default_factory=threading.Lock)
    _hooks: ExitStack = field(default_factory=ExitStack)

    def __post_init__(self) -> None:
        self._sites = SiteReader(self.user_paths)

    def set_up(self) -> None:
        timeline, recorder = self.timeline, self.timeline.recorder
        position = attrgetter("recording", "recorder.frame.index", "recorder.last", "span", "steps_done")
        rows = map(tuple, readings_of(recorder, "row"))
        # These iterators run no bytecode, so training cannot move on between the four.
        parts = (
            map(position, repeat(timeline)),
            rows,
            kept_readings(recorder, {"index": "frame.index", "since": "last"}, recorder.phase_samples),
            iter(recorder.clock, None),
        )
        self.sampler.locator = Locator(partial(next, zip(*parts, strict=False)), _moment)
        self.sampler.user_paths = self.user_paths
        self._hooks.enter_context(installed(WORKER_HOOKS, self.sampler.guard))

    def start(self) -> None:
        self.sampler.hurry()

    def step_begins(self, step: int) -> None:
        if step >= self.timeline.warmup_steps:  # a long warm-up may have used up the first quick seconds
            self.sampler.hurry()
            self.wake_at = NEVER

    def in_background(self) -> None:
        with self._filing:
            self._file_samples()

    def give_up(self) -> None:
        self.sampler.stop()

    def stop(self, error: BaseException | None) -> None:
        self._hooks.close()

    def _file_samples(self) -> None:
        """Those of the open span wait, since a plain loop may yet show that their phase was another."""
        samples = self.sampler.samples
        while samples:
            moment = samples[0].moment
            if moment is not None and moment.span is self.timeline.span and len(samples) < MAX_PHASE_SAMPLES:
                return
            sample = samples.popleft()
            key = self._tally(sample, self._tallies)
            if key is not None and moment is not None:
                _note_place(moment.span, key, sample.seconds)

    def _tallies_so_far(self) -> dict[Key, Tally]:
        """The samples that still wait are counted in a copy, under the phase that they have for now."""
        tallies = {key: replace(tally) for key, tally in self._tallies.items()}
        for sample in list(self.sampler.samples):
            self._tally(sample, tallies)
        return tallies

    def _tally(self, sample: Sample, tallies: dict[Key, Tally]) -> Key | None:
        stack, seconds, where, state, moment, was_held_up = sample
        phase = self._phase_of(stack, moment)
        if phase is None:
            return None
        site = self._site_of(stack)
        if phase == RANK_WAIT and site.kind != "garbage":
            site = site._replace(kind="collective")
        step, offset_s = (moment.step, moment.offset_s) if moment else (0, 0.0)
        key = Key(phase, where, site)
        tally_for(tallies, key).add(seconds, step, offset_s, state, was_held_up)
        return key

    def _phase_of(self, stack: Stack | Site, moment: _Moment | None) -> str | None:
        """None for time that the profiler has taken or distorted."""
        if moment is None:
            return self._part_of_startup(stack)
        tree, index = self.timeline.recorder.tree, moment.phase_sample["index"]
        if moment.span.captured or tree.nodes[index].path == OWN_WORK:
            return None
        return "warmup" if moment.span.warmup and tree.in_step[index] else tree.nodes[index].path

    def _part_of_startup(self, stack: Stack | Site) -> str:
        if isinstance(stack, Stack):
            for code in reversed(stack.codes):
                if code.co_name in self.startup_parts:
                    return f"{STARTUP}/{self.startup_parts[code.co_name]}"
        return STARTUP

    def section(self, times: Report) -> Section:
        with self._filing:
            self._file_samples()
            host_s = self._steady_seconds()
            tallies = fitted(self._tallies_so_far(), host_s)
            stalled = self._stalled_steps_with_lines(times)
        judgements = judgements_of(tallies)
        lines = costliest_lines(tallies, judgements, self.timeline.warmup_steps, self.timeline.steps_done - 1)
        samples = summarize_samples(tallies, judgements)
        self._add_longest_collection(samples)
        clues = clues_in(tallies, lines, f"{STAGE_PHASE[self.timeline.recorder.tree.stage]}/data")
        clues.effective_samples = self.sampler.effective_samples
        return {
            "lines": lines,
            "samples": samples,
            "stalls.steps": list(stalled.values()),
            "steps.slowest": [stalled.get(step.step, step) for step in times.steps.slowest],
            **clues.as_section(),
            **self._idle_time(times, tallies, host_s, lines),
        }

    def _idle_time(
        self, times: Report, tallies: Mapping[Key, Tally], host_s: dict[str, float], lines: list[Line]
    ) -> Section:
        """The GPU's idle time by phase. Each of the `lines` gets its part."""
        exposure = None if self.gpu is None else self.gpu.exposure()
        if self.gpu is None or exposure is None:
            return {}
        segments = find_segments(tallies, host_s, dict(zip(host_s, zip(*exposure, strict=False), strict=False)))
        measured = self.gpu.measured_idle_time(times)
        if measured is not None:
            fit_to_measure(segments, measured.seconds)
        phases = idleness_by_phase(segments)
        add_idleness_to_lines(lines, segments)
        return {
            "gpu.idle_s": sum(phase.idle_s for phase in phases.values()) if measured is None else measured.seconds,
            "gpu.idle_source": "events" if measured is None else measured.source,
            "gpu.phases": {path: phases[path] for path in times.phases if path in phases},
        }

    def _add_longest_collection(self, samples: Samples) -> None:
        """One that fell in an import is part of that import, even where the sampler missed it."""
        sample = self.sampler.longest_collection
        if sample is None:
            return
        phase = self._phase_of(sample.stack, sample.moment)
        if phase is None:
            return
        with self._filing:
            is_in_import = self._site_of(sample.stack).kind == "import"
        if not is_in_import:
            samples.longest_collection = {phase: sample.seconds}
        elif is_steady(phase):
            samples.imports[phase] = max(samples.imports.get(phase, 0.0), sample.seconds)

    def _site_of(self, stack: Stack | Site) -> Site:
        return self._sites.read(stack) if isinstance(stack, Stack) else stack

    def _steady_seconds(self) -> dict[str, float]:
        """Each phase's own time on the host."""
        recorder = self.timeline.recorder
        with recorder.lock:
            row = plus(recorder.ledger.steady, recorder.open_row()[0] if self.timeline.recording else [])
        return {node.path: seconds for node, seconds in zip(recorder.tree.nodes, row, strict=False)}

    def _stalled_steps_with_lines(self, times: Report) -> dict[int, SlowStep]:
        """Each gets the line that was furthest above its own mean, in the phase that stalled."""
        with self.timeline.recorder.lock:
            spans = {span.step: span for _, _, span, _ in self.timeline.ledger.slowest}
        usual_s: dict[tuple[str, Place | None], float] = defaultdict(float)
        for key, tally in self._tallies.items():
            usual_s[key.phase, key.site.place] += tally.seconds / max(times.steps.timed, 1)
        stalled = {}
        for step in times.stalls.steps:
            excess = {}
            for (phase, place), seconds in (spans.get(step.step, Span()).places or {}).items():
                if phase == step.phase:
                    excess[place] = seconds - usual_s[phase, place]
            stalled[step.step] = replace(step, place=max(excess, key=excess.__getitem__, default=None))
        return stalled
