"""Stacks for flame graphs: as collapsed text, as a picture that needs no script, and for speedscope."""

import json
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from html import escape

from lightning_prof._units import duration, line_name, printable
from lightning_prof.report.lines import Place, Samples
from lightning_prof.report.schema import Report

# Sizes in the picture, in pixels.
_MARGIN = 10
_TOP = 40
_ROW = 18
_CHARACTER = 7.3
_THINNEST = 0.3

_PYTHON_FRAME = re.compile(r"\.py\(|^<|:\d+\)$")
_MAX_STACKS = 1000
_MAX_DEPTH = 48
_LONGEST_NAME = 120


def collapsed(stacks: Mapping[tuple[str, ...], int]) -> str:
    """The format that flamegraph.pl and speedscope read, in microseconds, from stacks in nanoseconds."""
    lines = []
    for stack, nanoseconds in sorted(stacks.items()):
        if nanoseconds > 500:
            frames = ";".join(printable(frame).replace(";", ",") for frame in stack)
            lines.append(f"{frames} {round(nanoseconds / 1000)}\n")
    return "".join(lines)


@dataclass
class _Frame:
    nanoseconds: int = 0
    children: dict[str, "_Frame"] = field(default_factory=dict)


def _boxes(root: _Frame, scale: float) -> Iterator[tuple[str, _Frame, float, int]]:
    """The frames that are wide enough to draw, each with its name, left edge and depth."""
    pending = [(root, float(_MARGIN), 0)]
    while pending:
        parent, left, depth = pending.pop()
        for name, frame in sorted(parent.children.items(), key=lambda item: -item[1].nanoseconds):
            if frame.nanoseconds * scale >= _THINNEST:
                yield name, frame, left, depth
                pending.append((frame, left, depth + 1))
            left += frame.nanoseconds * scale


def _colour(name: str) -> str:
    """Operators are orange, Python is blue, and phases and the rest are green."""
    if "::" in name:
        hue = 28
    elif _PYTHON_FRAME.search(name):
        hue = 205
    else:
        hue = 150
    return f"hsl({hue + zlib.crc32(name.encode()) % 24 - 12},70%,76%)"


def _box_label(name: str, length: float) -> str:
    """As much of a frame's name as fits in its box."""
    room = int((length - 6) / _CHARACTER)
    if room < 3:
        return ""
    if ".py(" in name:
        name = name.rpartition("/")[2]
    return name if len(name) <= room else name[: room - 1] + "…"


def flamegraph_svg(stacks: Mapping[tuple[str, ...], int], title: str, width: int = 1200) -> str:
    """A flame graph with callers above callees, widest first. Hovering shows a frame's whole name and its time.

    Its style reaches nothing outside it, so it can stand inside a page.
    """
    root = _Frame()
    for stack, nanoseconds in stacks.items():
        frame = root
        frame.nanoseconds += nanoseconds
        for name in stack:
            frame = frame.children.setdefault(printable(name), _Frame())
            frame.nanoseconds += nanoseconds
    scale = (width - 2 * _MARGIN) / max(root.nanoseconds, 1)
    shapes = []
    rows = 0
    for name, frame, left, depth in _boxes(root, scale):
        rows = max(rows, depth + 1)
        top = _TOP + depth * _ROW
        length = frame.nanoseconds * scale
        text = _box_label(name, length)
        hover = f"{name}: {duration(frame.nanoseconds / 1e9)}, {frame.nanoseconds / root.nanoseconds:.1%}"
        shapes.append(
            f'<g><title>{escape(hover)}</title><rect x="{left:.1f}" y="{top}" width="{length:.1f}" height="{_ROW - 1}" '
            f'fill="{_colour(name)}"/><text x="{left + 3:.1f}" y="{top + 13}">{escape(text)}</text></g>'
        )
    heading = escape(printable(f"{title}: {duration(root.nanoseconds / 1e9)}"))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {_TOP + rows * _ROW + _MARGIN}" class="flames" '
        'preserveAspectRatio="xMidYMin" font-family="monospace" font-size="12" style="background:#fff">'
        "<style>.flames rect{stroke:#fff;stroke-width:.5}.flames g:hover rect{stroke:#000}</style>"
        f'<text x="{_MARGIN}" y="24" font-size="16" font-weight="bold">{heading}</text>\n'
        + "\n".join(shapes)
        + "\n</svg>\n"
    )


def _sampled_stacks(report: Report) -> Iterator[tuple[list[Place], float]]:
    """The sampled stacks with their seconds. Each starts with its phases."""
    samples = report.samples or Samples()
    for stack in samples.stacks[:_MAX_STACKS]:
        if stack.seconds > 0:
            phases = [Place("", 0, name) for name in stack.phase.split("/", _MAX_DEPTH)]
            frames = samples.frames_of(stack)
            yield (phases + frames)[:_MAX_DEPTH], stack.seconds


def _frame_name(frame: Place) -> str:
    name = frame.function
    if frame.file and "." not in name:  # a library's function has its library's name in front, and needs no line
        name += f" ({line_name(frame.file, frame.line)})"
    return name[:_LONGEST_NAME]


def named_stacks(report: Report) -> dict[tuple[str, ...], int]:
    """The nanoseconds of each sampled stack, by the names of its frames."""
    stacks: Counter[tuple[str, ...]] = Counter()
    name_of = cache(_frame_name)
    for frames, seconds in _sampled_stacks(report):
        stacks[tuple(map(name_of, frames))] += round(seconds * 1e9)
    return stacks


def speedscope_json(report: Report) -> bytes:
    positions: dict[Place, int] = {}
    samples = []
    weights = []
    for stack, seconds in _sampled_stacks(report):
        samples.append([positions.setdefault(place, len(positions)) for place in stack])
        weights.append(seconds)
    frames = []
    for place in positions:
        frame: dict[str, object] = {"name": _frame_name(place)}
        if place.file:
            frame.update(file=place.file, line=place.line)
        frames.append(frame)
    name = f"{report.system.module or 'lightning_prof'}: {report.stage}"
    profile = {"type": "sampled", "name": name, "unit": "seconds", "startValue": 0, "endValue": sum(weights)}
    content = {
        "$schema": "https://www.speedscope.app/file-format-schema.json",
        "exporter": "lightning_prof",
        "name": name,
        "shared": {"frames": frames},
        "profiles": [{**profile, "samples": samples, "weights": weights}],
    }
    return json.dumps(content).encode()
