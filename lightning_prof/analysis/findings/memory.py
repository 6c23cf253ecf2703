"""Threats to the run: a leak, or a limit that is near."""

from collections.abc import Iterator

from lightning_prof._units import amount, counted, size, step_name
from lightning_prof.analysis.findings.floors import LEAST_HEADROOM, LEAST_LEAK_BYTES, NEAR_LIMIT_STEPS
from lightning_prof.report.schema import Report
from lightning_prof.report.sections import Finding, Holder, Memory

_ADVICE = {
    "activations": "Lower the batch size and accumulate gradients, or use activation checkpointing or mixed precision.",
    "optimizer state": "Use a lighter optimizer (fused, 8-bit), train fewer parameters (LoRA), or shard with FSDP.",
    "parameters and gradients": "Use lower precision, train fewer parameters (LoRA), or shard with FSDP.",
    "loader workers": "Use fewer workers or a lower prefetch_factor, and keep the dataset in arrays, not Python lists.",
    "what was held before training": "Load less data at once, for example by memory-mapping it.",
}


def holder_text(holder: Holder) -> str:
    text = f"{holder.name}: {counted(holder.tensors, 'tensor') + ', ' if holder.tensors else ''}{size(holder.bytes)}"
    text += f", and {size(holder.full_bytes)} when full" if holder.full_bytes else ""
    return text + (", with the autograd graphs of earlier steps" if holder.keeps_graphs else "")


def _leak_advice(holder: Holder) -> str:
    if holder.full_bytes:
        return f"Lower the maxlen in {holder.name}, or store its items in a smaller type, such as uint8."
    if holder.keeps_graphs:
        return f"Call .detach() or .item() on what goes into {holder.name}."
    return f"Clear {holder.name} or cap its length, and store .detach() or .item() of what it needs."


def _of_each_rank(report: Report) -> list[tuple[int | None, Memory]]:
    if len(report.ranks) > 1:
        return [(rank.rank, rank.memory) for rank in report.ranks if rank.memory]
    return [(None, report.memory)] if report.memory else []


def memory_leak(report: Report) -> Iterator[Finding]:
    leaks = [entry for entry in _of_each_rank(report) if (entry[1].growth_bytes_per_step or 0) > 0]
    if not leaks:
        return
    rank, memory = min(leaks, key=lambda entry: entry[1].steps_until_limit or 0)
    growth, steps_left = memory.growth_bytes_per_step or 0.0, memory.steps_until_limit or 0
    if growth * report.steps.count < LEAST_LEAK_BYTES and steps_left > NEAR_LIMIT_STEPS:
        return
    evidence = (
        f"{'GPU' if memory.growth_measure == 'cuda_allocated' else 'Host'} memory grows by {size(growth)} a step, "
        f"{size(growth * report.steps.count)} so far, and reaches the limit in about {amount(steps_left)} more steps."
    )
    if memory.growing:
        evidence += f" {'; '.join(map(holder_text, memory.growing[:3]))}."
        advice = _leak_advice(memory.growing[0])
    else:
        advice = "No attribute of the module or a callback holds it. Look at globals, caches and the dataset."
    yield Finding("memory_leak", None, rank, None, evidence, advice)


def _largest_part(memory: Memory, on_host: bool) -> tuple[str, int]:
    parts = {"loader workers": memory.worker_bytes if on_host else 0}
    if on_host and memory.measure != "rss":
        parts["what was held before training"] = (memory.host_peak_bytes or 0) - (memory.worker_bytes or 0)
    else:
        parts["activations"] = memory.activation_bytes
        parts["optimizer state"] = memory.optimizer_bytes
        parts["parameters and gradients"] = (memory.parameter_bytes or 0) + (memory.gradient_bytes or 0)
        parts["what was held before training"] = memory.baseline_bytes
    return max(((name, held or 0) for name, held in parts.items()), key=lambda part: part[1])


def memory_pressure(report: Report) -> Iterator[Finding]:
    if report.error is not None and report.error.out_of_memory:
        yield _out_of_memory(report)
        return
    near = []
    for rank, memory in _of_each_rank(report):
        if memory.measure == "cuda_allocated" and memory.capacity_bytes and memory.headroom_bytes is not None:
            near.append((memory.headroom_bytes / memory.capacity_bytes, False, rank, memory))
        if memory.host_capacity_bytes and memory.host_peak_bytes:
            needed = memory.host_peak_bytes - (memory.file_backed_bytes or 0)
            near.append((1 - needed / memory.host_capacity_bytes, True, rank, memory))
    if not near:
        return
    free, on_host, rank, memory = min(near, key=lambda entry: entry[0])
    if free < LEAST_HEADROOM:
        peak, limit = (
            (memory.host_peak_bytes, memory.host_capacity_bytes)
            if on_host
            else (memory.peak_bytes, memory.capacity_bytes)
        )
        part, held = _largest_part(memory, on_host)
        evidence = (
            f"{'Host' if on_host else 'GPU'} memory peaked at {size(peak)} of {size(limit)}, with {max(free, 0):.0%} "
            f"to spare. The largest part is {part}, {size(held)}."
        )
        yield Finding("memory_pressure", None, rank, None, evidence, _ADVICE[part])


def _out_of_memory(report: Report) -> Finding:
    error, memory = report.error, report.memory or Memory()
    assert error is not None
    evidence = f"Memory ran out in {error.phase or 'set-up'}"
    evidence += "." if error.step is None else f" at step {step_name(error.step, error.logger_step)}."
    if memory.holders:
        evidence += f" The largest holders: {'; '.join(map(holder_text, memory.holders[:4]))}."
    first = memory.holders[0].name if memory.holders else ""
    if "." in first:
        advice = f"Keep less in {first}. {_ADVICE['activations']}"
    else:
        advice = _ADVICE.get(
            first, _ADVICE["parameters and gradients" if first in ("parameters", "gradients") else "activations"]
        )
    return Finding("memory_pressure", error.phase, None, None, evidence, advice)
