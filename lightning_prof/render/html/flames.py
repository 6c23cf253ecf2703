"""The page's flame graph: the phases, the user's lines in each, and one box for each library that a line calls."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

from lightning_prof._origins import LIGHTNING, library_by_path
from lightning_prof._phases import STARTUP, is_within, leaf_of
from lightning_prof._units import duration, line_name
from lightning_prof.render.flamegraph import boxes_of, is_users_line, library_name, sampled_stacks
from lightning_prof.render.wording.names import line_label, source_at
from lightning_prof.report.lines import Place
from lightning_prof.report.schema import Report

_THINNEST = 0.004  # of the width
_MOST_BOXES = 400
_TRAINER = tuple(f"{library}.Trainer." for library in LIGHTNING)
_LIGHTNING_ITSELF = Place("", 0, "Lightning")


class _Frame(NamedTuple):
    kind: Literal["phase", "line", "library"]
    place: Place  # a phase has its path as the function, and a library has a file only where its line is known


@dataclass
class Box:
    """`left` and `width` are shares of the graph's width."""

    kind: str
    name: str
    detail: str
    hover: str
    phase: str | None
    left: float
    width: float
    depth: int


def flame_boxes(report: Report) -> list[Box]:
    stacks = _folded_stacks(report)
    total_s = sum(stacks.values())
    drawn = sorted(boxes_of(stacks, _THINNEST), key=lambda box: (-box.width, box.depth))[:_MOST_BOXES]
    boxes = []
    for box in drawn:
        frame, place, time = box.frame, box.frame.place, duration(box.width * total_s)
        if frame.kind == "phase":
            name, detail, whole_name = leaf_of(place.function), time, place.function
        elif place.file:
            in_file = line_name(place.file, place.line)
            name = in_file if place.function == "<module>" else f"{place.function}:{place.line}"
            source = source_at(report, place)
            detail = source or in_file
            whole_name = line_label(place, source)
        else:
            detail = library_name(place)
            name, whole_name = place.function.removeprefix(f"{detail}."), place.function
        hover = f"{whole_name}: {time}, {box.width:.1%} of the sampled time"
        phase = place.function if frame.kind == "phase" else None
        boxes.append(Box(frame.kind, name, detail, hover, phase, box.left, box.width, box.depth))
    return boxes


def _folded_stacks(report: Report) -> dict[tuple[_Frame, ...], float]:
    # Imports would fill most of a short run's graph.
    shows_startup = any(finding.kind == "slow_startup" for finding in report.findings)
    stacks = []
    for phase, places, seconds in sampled_stacks(report):
        if shows_startup or not is_within(phase, STARTUP):
            stacks.append((phase, _folded(places), seconds))
    callers = _shared_callers([frames for _, frames, _ in stacks])
    folded: dict[tuple[_Frame, ...], float] = defaultdict(float)
    for phase, frames, seconds in stacks:
        if frames[: len(callers)] == callers:
            frames = frames[len(callers) :]
        folded[(*_phase_frames(phase), *frames)] += seconds
    return folded


def _phase_frames(path: str) -> Iterator[_Frame]:
    names = path.split("/")
    for depth in range(1, len(names) + 1):
        yield _Frame("phase", Place("", 0, "/".join(names[:depth])))


def _folded(frames: list[Place]) -> list[_Frame]:
    """The user's lines, and the libraries that the last of them calls. What only leads to a line is left out."""
    # A stack of another thread or of a loader's worker starts with a frame that says so, and that has no file.
    if len(frames) > 1 and not frames[0].file:
        return [_Frame("library", frames[0]), *_folded(frames[1:])]
    # The phase says all that the way to the Trainer's call would.
    frames = _after_the_last(frames, lambda frame: frame.function.startswith(_TRAINER)) or frames
    lines = _lines_of(frames)
    called = _after_the_last(frames, is_users_line)
    if called and library_name(called[-1]) in LIGHTNING:
        called = [_LIGHTNING_ITSELF]
    called = _after_the_last(called, lambda frame: library_name(frame) in LIGHTNING)
    entries = [next(run) for _, run in groupby(called, library_name)]
    return lines + [_Frame("library", Place("", 0, entry.function)) for entry in entries]


def _lines_of(frames: list[Place]) -> list[_Frame]:
    """The sampler keeps every line of a package that runs the loop or defines the model. Only the last is drawn."""
    lines = [frame for frame in frames if is_users_line(frame)]
    drawn = [_Frame("line", line) for line in lines if library_by_path(line.file) is None]
    if lines and library_by_path(lines[-1].file) is not None:
        drawn.append(_Frame("library", lines[-1]))
    return drawn


def _after_the_last(frames: list[Place], is_sought: Callable[[Place], bool]) -> list[Place]:
    """All the frames, if none is the one sought."""
    for index in reversed(range(len(frames))):
        if is_sought(frames[index]):
            return frames[index + 1 :]
    return frames


def _shared_callers(stacks: list[list[_Frame]]) -> list[_Frame]:
    """The lines through which all the others are called, such as `main()`. They would be repeated in every phase."""
    callers_of_each = []
    for frames in stacks:
        lines = [frame for frame in frames if frame.kind == "line"]
        if lines:
            callers_of_each.append(lines[:-1])
    shared = []
    for at_one_depth in zip(*callers_of_each, strict=False):
        if len(set(at_one_depth)) > 1:
            break
        shared.append(at_one_depth[0])
    return shared
