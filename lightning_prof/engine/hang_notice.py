"""Says on stderr that the run has paused, and where, and later that it goes on. One rank speaks for all."""

import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field

from lightning_prof._printing import say
from lightning_prof._units import duration, printable
from lightning_prof.analysis.findings.hangs import Pause, explain_pause
from lightning_prof.collectors.base import Collector
from lightning_prof.engine.output import Output
from lightning_prof.report.requests import polling_pause_s
from lightning_prof.report.schema import Report

GATHERING_S = 2.5  # for the other ranks to notice too, and to save
_LAST_CALL = (13.0, 1.3)  # seconds, or the ratio to the pause's length when it was noticed, if that is later
_LOOKS_APART = 1.5  # the ratio of a pause's length at two looks
_ROUTINE = ("startup", "import", "profiler")  # nearly every large job has a pause of these kinds
_ROUTINE_UP_TO_S = 60.0


@dataclass
class _Episode:
    since: float
    next_look: float
    last_call: float  # until then, a rank that has not said where it is may only be late
    causes: set[object] = field(default_factory=set)
    was_announced: bool = False


@dataclass
class HangNotice(Collector):
    job = "announcing a hang"

    clock: Callable[[], float]
    paused_since: Callable[[], float | None]
    snapshot: Callable[[], Report]
    output: Output
    world_size: int
    _episode: _Episode | None = None
    _longest_s: dict[object, float] = field(default_factory=dict)  # by cause, of the pauses that have ended

    def in_background(self) -> None:
        now, since, episode = self.clock(), self.paused_since(), self._episode
        if episode is not None and episode.since != since:
            self._end(episode, now)
        elif episode is None and since is not None:
            seconds, ratio = _LAST_CALL
            first_look = now + GATHERING_S + polling_pause_s(self.world_size)
            self._episode = _Episode(since, first_look, since + max(seconds, ratio * (now - since)))
            self.output.ask_ranks_to_save()
        elif episode is not None and now >= episode.next_look:
            # The verdict can change, as when a rank that was still working gets stuck too.
            episode.next_look = episode.since + _LOOKS_APART * (now - episode.since)
            self._look(episode, now)

    def stop(self, error: BaseException | None) -> None:
        if self._episode is not None:
            self._episode.was_announced &= error is None
            self._end(self._episode, self.clock())

    def _end(self, episode: _Episode, now: float) -> None:
        self._episode = None
        self.output.stop_asking_ranks()
        for cause in episode.causes:
            self._longest_s[cause] = max(self._longest_s.get(cause, 0.0), now - episode.since)
        if episode.was_announced:
            say(
                f"\nlightning_prof: the run goes on, after a pause of about {duration(now - episode.since)}.",
                sys.stderr,
            )

    def _look(self, episode: _Episode, now: float) -> None:
        if self.output.has_earlier_rank_paused():
            return
        report = self.output.with_saved_ranks(self.snapshot())
        if now < episode.last_call and _awaits_a_rank(report):
            episode.next_look = now
            return
        pause = explain_pause(report)
        if pause is None or self.paused_since() != episode.since:
            return
        cause = _cause_of(pause)
        if cause in episode.causes:
            return
        # What has ended before, such as each epoch's checkpoint, is news only if it lasts much longer.
        least_s = 2 * self._longest_s.get(cause, 0.0)
        if not pause.is_hang and pause.cause.expected in _ROUTINE:
            least_s = max(least_s, _ROUTINE_UP_TO_S)
        if pause.cause.seconds > least_s:
            episode.causes.add(cause)
            episode.was_announced = True
            say(_text(pause), sys.stderr)


def _awaits_a_rank(report: Report) -> bool:
    everyone = report.all_ranks
    return everyone is not None and bool(everyone.silent or everyone.working or everyone.missing)


def _cause_of(pause: Pause) -> object:
    cause = pause.cause
    if not pause.is_hang:
        return cause.expected or cause.place
    return pause.finding.rank, cause.phase, None if cause.activity == "computing" else cause.place


def _text(pause: Pause) -> str:
    finding, lines = pause.finding, []
    place = finding.place
    if place is not None:
        lines += [f"{place.file}:{place.line} in {place.function}", f"  {pause.cause.source or ''}".rstrip()]
    if pause.is_hang:
        lines += textwrap.wrap(f"Try: {finding.advice}", 118)
    # The evidence stays on one line, so that a search of the job's log finds all of it.
    first = f"\nlightning_prof: {printable(finding.evidence)}"
    return "\n  ".join([first, *map(printable, filter(None, lines))])
