"""Why the GPU waits: a line of the host's, its launches, its syncs, or copies."""

from collections.abc import Iterator
from dataclasses import replace

from lightning_prof._phases import leaf_of
from lightning_prof._units import counted, duration, line_name
from lightning_prof.analysis.findings.culprits import line_advice, name_of, steady_lines, what_it_does
from lightning_prof.analysis.findings.floors import cost, matters
from lightning_prof.analysis.findings.lines import is_in_the_step, slow_python
from lightning_prof.report.findings import Change, Finding
from lightning_prof.report.gpu import GpuUse
from lightning_prof.report.lines import Line
from lightning_prof.report.schema import Report
from lightning_prof.report.shares import own_seconds


def without_hidden_time(report: Report) -> Report:
    """The report as the rules see it. Host time costs nothing while the GPU has work, so that time is taken out."""
    if (gpu := report.gpu) is None or gpu.exposed_s is None:
        return report
    most_s = gpu.exposed_s if gpu.idle_s is None else gpu.idle_s
    garbage_s = most_s if gpu.idle_s is None else sum(phase.garbage_s for phase in gpu.phases.values())
    return replace(
        report,
        lines=list(map(_exposed_part, report.lines)),
        gc_s=report.gc_s and min(report.gc_s, garbage_s),
        cpu=report.cpu and replace(report.cpu, queued_s=min(report.cpu.queued_s or 0.0, most_s)),
        recompiles=[replace(one, seconds=min(one.seconds, most_s)) for one in report.recompiles],
    )


def _exposed_part(line: Line) -> Line:
    if line.idle_s is None or not line.seconds or line.kind == "collective":
        return line
    share = line.idle_s / line.seconds
    parts = {
        name: getattr(line, name) and getattr(line, name) * share for name in ("waiting_s", "python_s", "growth_s")
    }
    return replace(line, seconds=line.idle_s, **parts)


def _lost_to_syncs(gpu: GpuUse) -> float:
    """Without its waits, the host would be that far ahead, and could hide that much of its own work."""
    phases = gpu.phases.values()
    return min(sum(phase.idle_s - phase.workers_s for phase in phases), sum(phase.sync_s for phase in phases))


def gpu_idle(report: Report) -> Iterator[Finding]:
    if (gpu := report.gpu) is None or not gpu.idle_s:
        return
    steps = max(report.steps.timed, 1)
    unexplained = 1 - _lost_to_syncs(gpu) / gpu.idle_s  # the rest is `host_sync`'s
    named = [culprit for culprit in slow_python(report) if matters(report, culprit.seconds * unexplained, steps)]
    for culprit in named:
        evidence = (
            f"The GPU has nothing to do for {cost(report, culprit.seconds)}, while the host is at {name_of(culprit)}: "
            f"{duration(culprit.seconds / steps)} a step.{what_it_does(culprit)}"
        )
        yield Finding(
            "gpu_idle", culprit.line.phase, None, culprit.seconds, evidence, line_advice(culprit), culprit.place
        )

    launching = {path: phase.launching_s for path, phase in gpu.phases.items() if is_in_the_step(report, path)}
    seconds = min(sum(launching.values()), gpu.idle_s - sum(culprit.seconds for culprit in named))
    if matters(report, seconds * unexplained, steps):
        path = max(launching, key=launching.__getitem__)
        evidence = (
            f"Launches are the limit: for {cost(report, seconds)}, the GPU finishes each kernel before the host has "
            f"launched the next. The largest part is in {path}."
        )
        advice = (
            'Launch fewer, larger kernels, with torch.compile, CUDA graphs (mode="reduce-overhead") or a larger batch, '
            "which changes what is learned."
        )
        yield Finding("gpu_idle", path, None, seconds, evidence, advice)


def host_sync(report: Report) -> Iterator[Finding]:
    """A host that waits for a busy GPU, and then keeps it busy, is healthy."""
    steps = max(report.steps.timed, 1)
    if (gpu := report.gpu) is None or not gpu.phases or not matters(report, seconds := _lost_to_syncs(gpu), steps):
        return
    path = max(gpu.phases, key=lambda path: gpu.phases[path].sync_s)
    lines = sorted((line for line in steady_lines(report) if line.sync_s), key=lambda line: -(line.sync_s or 0.0))
    worst = next((line for line in lines if line.phase == path), None)
    evidence = (
        f"The host waits for the GPU {_at(worst, path)}: {duration(gpu.phases[path].sync_s / steps)} a step. That "
        f"empties the queue, and the GPU is then idle for {cost(report, seconds)}."
    )
    if others := list(dict.fromkeys(line.place for line in lines if worst is None or line.place != worst.place)):
        first = line_name(others[0].file, others[0].line)
        evidence += f" It also waits at {counted(len(others), 'other line')}, above all {first}."
    if leaf_of(path) == "transfer" or (worst and (worst.copy_s or worst.call in (".to", ".cuda"))):
        advice = "A blocking copy waits for all earlier work. Copy from pinned memory, with non_blocking=True."
    else:
        advice = "Keep the value on the GPU, with .detach() in place of .item(), and read it once in many steps."
    yield Finding("host_sync", path, None, seconds, evidence, advice, worst.place if worst else None)


def _at(line: Line | None, path: str) -> str:
    return f"in {path}" if line is None else f"at {line_name(line.place.file, line.place.line)}"


def transfer_bound(report: Report) -> Iterator[Finding]:
    """A Trainer's copies have a phase, in which the GPU's own time shows even those that the host does not wait for."""
    if report.timeline != "device":
        return
    copying = {path: phase.copy_s for path, phase in (report.gpu or GpuUse()).phases.items()}
    copying |= {path: seconds for path, seconds in own_seconds(report.phases).items() if leaf_of(path) == "transfer"}
    seconds, steps = sum(copying.values()), max(report.steps.timed, 1)
    if not matters(report, seconds, steps):
        return
    path = max(copying, key=copying.__getitem__)
    lines = (line for line in report.lines if line.phase == path and line.copy_s)
    worst = max(lines, key=lambda line: line.copy_s or 0.0, default=None)
    # Lightning's own copies do not block.
    is_blocking = worst is not None and "non_blocking=True" not in (worst.source or "").replace(" ", "")
    is_pinned = report.settings.pin_memory
    evidence = (
        f"No kernel runs for {cost(report, seconds)}, during copies to the GPU {_at(worst, path)}: "
        f"{duration(seconds / steps)} a step, {'without' if is_blocking else 'with'} non_blocking=True"
        + ("." if is_pinned is None else f", from a loader with pin_memory={is_pinned}.")
    )
    pinning = "pin the batch's memory" if is_pinned is None else "set pin_memory=True on the DataLoader"
    fixes = [pinning] * (not is_pinned) + ["copy with non_blocking=True"] * is_blocking
    advice = ", and ".join(fixes) or (
        "send fewer bytes, such as uint8 images that the GPU converts, or copy the next batch on a second stream"
    )
    changes = [Change("pin_memory", True)] if is_pinned is False else []
    advice = f"{advice[0].upper()}{advice[1:]}."
    yield Finding("transfer_bound", path, None, seconds, evidence, advice, worst.place if worst else None, changes)
