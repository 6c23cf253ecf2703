"""Puts the GPU's idle time into the report, by phase and by line."""

from collections import defaultdict

from lightning_prof.collectors.lines.idleness import Segment
from lightning_prof.report.gpu import Idleness, Sensors
from lightning_prof.report.lines import Line
from lightning_prof.report.schema import Report
from lightning_prof.report.shares import steady_total

_LEAST_READINGS = 5


def idleness_by_phase(
    times: Report, sensors: Sensors | None, by_phase: dict[str, list[Segment]]
) -> dict[str, Idleness]:
    """Call this first: it also scales the segments down to what the sensors allow."""
    _bound_by_sensors(
        [segment for phase in by_phase.values() for segment in phase], sensors, steady_total(times.phases)
    )
    return {path: _summed(segments) for path, segments in by_phase.items()}


def add_idleness_to_lines(lines: list[Line], by_phase: dict[str, list[Segment]]) -> None:
    by_line: dict[object, list[Segment]] = defaultdict(list)
    for segments in by_phase.values():
        for segment in segments:
            key = segment.key
            if key is not None:
                by_line[key.phase, key.where, key.site.place, key.site.kind == "garbage"].append(segment)
    for line in lines:
        own = by_line.get((line.phase, line.where, line.place, line.kind == "garbage"))
        if own:
            total = _summed(own)
            line.idle_s, line.sync_s, line.copy_s = total.idle_s, total.sync_s, total.copy_s


def _bound_by_sensors(segments: list[Segment], sensors: Sensors | None, seconds: float) -> None:
    """Events cannot see how long short kernels take, but the GPU is idle for no longer than NVML says."""
    idle_s = sum(segment.idle_s for segment in segments)
    if idle_s and sensors and sensors.utilization is not None and sensors.readings >= _LEAST_READINGS:
        factor = min((1 - sensors.utilization) * seconds / idle_s, 1.0)
        for segment in segments:
            segment.idle_s *= factor


def _summed(segments: list[Segment]) -> Idleness:
    result = Idleness()
    for segment in segments:
        result.idle_s += segment.idle_s
        result.sync_s += segment.sync_s
        result.copy_s += segment.copy_s
        if segment.role == "launch":
            result.launching_s += segment.idle_s
        if segment.key is None:
            continue
        if segment.key.where != "main" or segment.key.site.kind == "worker":
            result.workers_s += segment.idle_s
        if segment.key.site.kind == "garbage":
            result.garbage_s += segment.idle_s
    return result
