"""Reads Dynamo's own records: the time spent compiling, graph breaks, recompilations, and what it has given up on."""

import re
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from lightning_prof._origins import users_frame
from lightning_prof._secrets import masked_text
from lightning_prof.collectors.base import NEVER, Collector, Section
from lightning_prof.report.compilation import Compile, EagerFunction, GraphBreak, Recompile
from lightning_prof.report.lines import Place
from lightning_prof.report.schema import Report
from lightning_prof.sampler.places import place_at

_MOST_ENTRIES = 20  # of each list
_LONGEST_REASON = 200
_LIMIT = re.compile(r"(recompile|cache_size|cache size)[ _]limit", re.IGNORECASE)
_RESUMED = re.compile(r"^(?:torch_dynamo_resume_in_)+(.+?)(?:_at_\d+)+$")
# A guard's reason is followed by the line that it is for, as in `# code  # train.py:12 in forward`.
_LINE_OF_A_GUARD = re.compile(r"# (\S[^#\n]*):(\d+) in (\w+)")
_FRAME_OF_A_GUARD = re.compile(r'File "(.+)", line (\d+), in (\S+)')
_PLAINER_REASONS = {"generic_jump": "Data-dependent branching"}


def _dynamo(name: str) -> Any:
    return getattr(sys.modules.get("torch._dynamo.utils"), name, None) or ()


def has_compiled() -> bool:
    return bool(_dynamo("_compilation_metrics"))


class LatestRecords(NamedTuple):
    """How far Dynamo's two lists reach."""

    compilation: object
    graph_break: object

    @classmethod
    def now(cls) -> "LatestRecords":
        return cls(*(next(reversed(_dynamo(name)), None) for name in ("_compilation_metrics", "graph_break_reasons")))


@dataclass
class Compilations(Collector):
    """Dynamo keeps only its latest records, so they are read at least once a second."""

    job = "reading torch.compile's records"

    warmup_steps: int
    user_paths: Callable[[], tuple[str, ...]]
    # At first they are those from before start-up, since a loop with no loader has compiled its model before it is seen
    _latest_record: object
    _latest_break: object
    _compile: Compile = field(default_factory=Compile)
    _recompiles: dict[str, Recompile] = field(default_factory=dict)
    _functions: dict[str, Place] = field(default_factory=dict)  # by Dynamo's number for each
    _seconds: dict[Place, float] = field(default_factory=lambda: defaultdict(float))
    _reading: threading.RLock = field(default_factory=threading.RLock)

    def step_begins(self, step: int) -> None:
        self.in_background()
        if step >= self.warmup_steps:
            self.wake_at = NEVER

    def in_background(self) -> None:
        with self._reading:
            for reason in _after(self._latest_break, _dynamo("graph_break_reasons")):
                self._latest_break = reason
                self._add_break(self._users_place([_place_of(frame) for frame in reason.user_stack]), reason.reason)
            for record in _after(self._latest_record, _dynamo("_compilation_metrics")):
                self._latest_record = record
                self._add_record(record)

    def stop(self, error: BaseException | None) -> None:
        self.in_background()

    def _add_record(self, record: Any) -> None:
        # A compile id is "function/attempt". The record of a backward graph, or of the limit, has no function's name.
        number, _, attempt = str(record.compile_id).rpartition("/")
        if record.co_name and record.co_filename:
            self._functions[number] = _place(record.co_filename, record.co_firstlineno, record.co_name)
        function = self._functions.get(number)
        seconds = record.entire_frame_compile_time_s or 0.0
        self._compile.seconds += seconds or (getattr(record, "duration_us", None) or 0) / 1e6
        if record.graph_op_count:
            self._compile.graphs += 1
        if function is None:
            return
        self._seconds[function] += seconds
        if record.fail_reason:
            self._add_failure(function, record)
        elif seconds and attempt != "0" and self.wake_at == NEVER:  # validation's own graph is an attempt like any
            self._add_recompile(function, seconds, getattr(record, "recompile_reason", None) or _latest_guard(record))

    def _add_failure(self, function: Place, record: Any) -> None:
        hit_limit = _LIMIT.search(record.fail_reason.partition("\n")[0]) is not None
        reason = record.fail_reason
        if hit_limit and getattr(record, "recompile_reason", None):
            reason = _guard_of(record.recompile_reason)
        elif record.fail_user_frame_filename:  # a break inside a loop gives up the whole function, and is not listed
            line = _place(record.fail_user_frame_filename, record.fail_user_frame_lineno, function.function)
            self._add_break(self._users_place([function, line]), reason)
        eager = self._compile.eager_functions
        if len(eager) < _MOST_ENTRIES and all(known.place != function for known in eager):
            eager.append(EagerFunction(function, _first_line(reason), hit_limit, self._seconds[function]))

    def _add_break(self, place: Place | None, reason: str) -> None:
        breaks = self._compile.graph_breaks
        is_known = any(_line_of(known.place) == _line_of(place) for known in breaks)
        if len(breaks) < _MOST_ENTRIES and not is_known:
            breaks.append(GraphBreak(place, _PLAINER_REASONS.get(reason.partition(" ")[0]) or _first_line(reason)))

    def _add_recompile(self, function: Place, seconds: float, reason: str | None) -> None:
        name = f"{function.function} ({function.file}:{function.line})"[-300:]
        if name not in self._recompiles and len(self._recompiles) >= _MOST_ENTRIES:
            return
        entry = self._recompiles.setdefault(name, Recompile(name, count=0))
        entry.count += 1
        entry.seconds += seconds
        if reason and not entry.reason:
            entry.reason = _first_line(_guard_of(reason))
            entry.place = self._users_place(_lines_in(reason, function))

    def _users_place(self, stack: Sequence[Place]) -> Place | None:
        """`stack` has the outermost first."""
        index = users_frame([place.file for place in reversed(stack)], self.user_paths())
        return None if index is None else stack[-1 - index]

    def section(self, times: Report) -> Section:
        with self._reading:
            compiled = self._compile
            recompiles = sorted(map(replace, self._recompiles.values()), key=lambda entry: -entry.seconds)
            copy = replace(
                compiled, graph_breaks=list(compiled.graph_breaks), eager_functions=list(compiled.eager_functions)
            )
        return {"recompiles": recompiles, "compile": copy if copy.seconds else None}


def _after(latest: object, entries: Any) -> list[Any]:
    """Those that follow `latest`, which are all if it is gone."""
    if not entries or entries[-1] is latest:
        return []
    new = []
    for entry in reversed(list(entries)):
        if entry is latest:
            break
        new.append(entry)
    return new[::-1]


def _place(file: str, line: int | None, function: str) -> Place:
    """Dynamo gives the rest of a function, after a break, a name of its own."""
    return place_at(file, line or 0, _RESUMED.sub(r"\1", function))


def _place_of(frame: Any) -> Place:
    return _place(frame.filename, frame.lineno, frame.name)


def _line_of(place: Place | None) -> tuple[str, int] | None:
    return None if place is None else (place.file, place.line)


def _first_line(reason: str) -> str:
    return masked_text(reason.strip().partition("\n")[0], limit=_LONGEST_REASON)


def _guard_of(reason: str) -> str:
    return re.sub(r"^\S*\d/\d+: ", "", reason.partition("  #")[0].strip())


def _latest_guard(record: Any) -> str | None:
    """Before torch 2.7, the record itself has no reason."""
    for code, failures in list(dict(_dynamo("guard_failures")).items()):
        if failures and (code.co_filename, code.co_firstlineno) == (record.co_filename, record.co_firstlineno):
            return str(failures[-1])
    return None


def _lines_in(reason: str, function: Place) -> list[Place]:
    """Those that a guard's reason names, outermost first."""
    frames = [_place(file, int(line), name) for file, line, name in _FRAME_OF_A_GUARD.findall(reason)]
    found = _LINE_OF_A_GUARD.search(reason)
    if frames or found is None:
        return frames
    file = function.file if function.file.endswith(found[1]) else found[1]  # Dynamo shortens the path
    return [_place(file, int(found[2]), found[3])]
