"""The sampled stacks, for the page's flame graph and for speedscope."""

import json
from collections import Counter
from collections.abc import Iterator
from functools import cache

from lightning_prof._units import line_name
from lightning_prof.report.lines import Place, Samples
from lightning_prof.report.schema import Report

_MAX_STACKS = 1000
_MAX_DEPTH = 48
_LONGEST_NAME = 120


def _stacks(report: Report) -> Iterator[tuple[list[Place], float]]:
    """Each starts with its phases."""
    samples = report.samples or Samples()
    for stack in samples.stacks[:_MAX_STACKS]:
        frames = (samples.frames[index] for index in stack.frames if 0 <= index < len(samples.frames))
        phases = (Place("", 0, name) for name in stack.phase.split("/", _MAX_DEPTH))
        if stack.seconds > 0:
            yield [*phases, *frames][:_MAX_DEPTH], stack.seconds


def _name(frame: Place) -> str:
    """A library's function has its library's name in front, and needs no line."""
    is_line = frame.file and "." not in frame.function
    return (f"{frame.function} ({line_name(frame.file, frame.line)})" if is_line else frame.function)[:_LONGEST_NAME]


def named_stacks(report: Report) -> dict[tuple[str, ...], int]:
    """In nanoseconds."""
    stacks: Counter[tuple[str, ...]] = Counter()
    name_of = cache(_name)
    for frames, seconds in _stacks(report):
        stacks[tuple(map(name_of, frames))] += round(seconds * 1e9)
    return stacks


def speedscope_json(report: Report) -> bytes:
    positions: dict[Place, int] = {}
    stacks = list(_stacks(report))
    samples = [[positions.setdefault(frame, len(positions)) for frame in frames] for frames, _ in stacks]
    weights = [seconds for _, seconds in stacks]
    frames = [{"name": _name(one), **({"file": one.file, "line": one.line} if one.file else {})} for one in positions]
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
