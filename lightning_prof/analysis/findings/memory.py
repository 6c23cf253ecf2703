"""Threats to the run: a leak, or a limit that is near."""

from collections.abc import Iterator

from lightning_prof._units import amount, counted, size, step_name
from lightning_prof.analysis import thresholds
from lightning_prof.analysis.account.costs import Account
from lightning_prof.analysis.account.slowdown import work_grew
from lightning_prof.report.findings import Change, Finding
from lightning_prof.report.memory import Holder, Memory
from lightning_prof.report.schema import Report

_ADVICE = {
    "activations": "Lower the batch size and accumulate gradients, or use activation checkpointing or mixed precision.",
    "optimizer state": "Use a lighter optimizer (fused, 8-bit), train fewer parameters (LoRA), or shard with FSDP.",
    "parameters and gradients": "Use lower precision, train fewer parameters (LoRA), or shard with FSDP.",
    "loader workers": "Use fewer workers or a lower prefetch_factor, and keep the dataset in arrays, not Python lists.",
    "what was held before training": "Load less data at once, for example by memory-mapping it.",
}
_MODEL_PARTS = ("parameters", "buffers", "gradients", "optimizer state", "activations and the rest")
# By the holder's kind.
_LEAK_ADVICE = {
    "metric": "Call {name}.reset() after each compute(), such as at the end of an epoch, or use a metric whose state "
    "has a fixed size.",
    "figures": "Call plt.close(figure) on each figure once it is saved or logged.",
    "predictions": "Pass return_predictions=False to predict(), which then returns nothing, and save each batch with a "
    'BasePredictionWriter(write_interval="batch").',
    "cache": "If {name} is a cache or a buffer that stops growing before the limit, nothing is wrong. Otherwise, cap "
    "its size.",
    "allocator": "Small tensors or arrays that outlive a step keep the large blocks around them from being used again. "
    "Keep Python numbers in their place, or set MALLOC_MMAP_THRESHOLD_=65536, which can slow steps down.",
    "workers": "This may be a cache that is still filling, of which each worker has its own. If it will not stop "
    "before the limit, cap what the dataset, its transforms or the environment keep, or use fewer workers.",
    "worker_copies": "Keep {name} in NumPy arrays or tensors, not in Python lists or dicts; strings need a fixed-width "
    "dtype, not object. Reading a Python object writes its reference count, so each worker copies its page.",
}


def holder_text(holder: Holder) -> str:
    count = counted(holder.tensors, "tensor") + ", " if holder.tensors else ""
    if holder.count:
        count = counted(holder.count, "figure" if holder.kind == "figures" else "result") + ", "
    text = f"{holder.name}: {count}{'at least ' if holder.kind == 'figures' else ''}{size(holder.bytes)}"
    text += "" if holder.step is None else f" after {counted(holder.step, 'step')}"
    text += f", and {size(holder.full_bytes)} when full" if holder.full_bytes else ""
    return text + (", with the autograd graphs of earlier steps" if holder.keeps_graphs else "")


def _leak_advice(holder: Holder) -> str:
    if holder.full_bytes:
        limit = "maxsize of" if holder.count else "maxlen in"
        return f"Lower the {limit} {holder.name}, or store its items in a smaller type, such as uint8."
    detach = f"Call .detach() or .item() on what goes into {holder.name}."
    if holder.kind in ("metric", "figures", "predictions"):
        return _LEAK_ADVICE[holder.kind].format(name=holder.name) + (f" {detach}" if holder.keeps_graphs else "")
    if holder.keeps_graphs:
        return f"{detach} If that comes from validation, run the validation under torch.no_grad()."
    if holder.kind in ("cache", "allocator"):
        return _LEAK_ADVICE[holder.kind].format(name=holder.name)
    return f"Clear {holder.name} or cap its length, and keep only the numbers that you need."


def _changes(holder: Holder) -> list[Change]:
    return [Change("return_predictions", False)] if holder.kind == "predictions" else []


def _of_each_rank(report: Report) -> list[tuple[int | None, Memory]]:
    if len(report.ranks) > 1:
        return [(rank.rank, rank.memory) for rank in report.ranks if rank.memory]
    return [(None, report.memory)] if report.memory else []


def _is_leak(report: Report, memory: Memory) -> bool:
    growth = memory.growth_bytes_per_step or 0.0
    if growth <= 0:
        return False
    has_owner = any(holder.kind != "allocator" for holder in memory.growing)
    if not has_owner and work_grew(report):
        return False  # it is activations, which grow with the batches
    is_near_the_limit = (memory.steps_until_limit or 0) <= thresholds.NEAR_LIMIT_STEPS
    return is_near_the_limit or growth * report.steps.count >= thresholds.LEAST_LEAK_BYTES


def _bytes_in_workers(memory: Memory) -> int:
    return memory.in_workers[0].bytes if memory.in_workers else 0


def memory_leak(account: Account) -> Iterator[Finding]:
    """Of several ranks, it speaks of the one that is worst off."""
    report = account.report
    leaks = [(rank, memory) for rank, memory in _of_each_rank(report) if _is_leak(report, memory)]
    if leaks:
        rank, memory = min(leaks, key=lambda entry: entry[1].steps_until_limit or 0)
        yield _leak(rank, memory, report.steps.count)
    for rank, memory in sorted(_of_each_rank(report), key=lambda entry: -_bytes_in_workers(entry[1])):
        if _bytes_in_workers(memory) >= thresholds.LEAST_LEAK_BYTES:
            yield _leak_in_workers(rank, memory)
            break


def _leak(rank: int | None, memory: Memory, steps: int) -> Finding:
    growth = memory.growth_bytes_per_step or 0.0
    first = memory.growing[0] if memory.growing else None
    may_stop = first is not None and first.kind == "cache" and not (first.full_bytes or first.keeps_graphs)
    evidence = (
        f"{'GPU' if memory.growth_measure == 'cuda_allocated' else 'Host'} memory grows by {size(growth)} a step, "
        f"{size(growth * steps)} so far, and {'would reach' if may_stop else 'reaches'} the limit in "
        f"about {amount(memory.steps_until_limit or 0)} more steps."
    )
    if first is None:
        advice = (
            "No attribute, global or local variable that was read holds it. Look at what libraries and native code "
            "keep: it may be a cache that is still filling."
        )
        return Finding("memory_leak", None, rank, None, evidence, advice)
    holders = "; ".join(map(holder_text, memory.growing[:3]))
    evidence += f" {'It may be a cache that is still filling. ' if may_stop else ''}{_as_sentence(holders, first)}."
    return Finding("memory_leak", None, rank, None, evidence, _leak_advice(first), first.place, _changes(first))


def _as_sentence(text: str, first: Holder) -> str:
    """A name from the code keeps its case."""
    return text[0].upper() + text[1:] if first.kind in ("figures", "predictions", "allocator") else text


def _leak_in_workers(rank: int | None, memory: Memory) -> Finding:
    (workers, *sources), growth = memory.in_workers, memory.worker_growth_bytes_per_step
    room = (memory.host_capacity_bytes or 0) - (memory.host_peak_bytes or 0) + (memory.file_backed_bytes or 0)
    if workers.kind == "worker_copies":
        evidence = f"Forked workers have copied {size(workers.bytes)} that they shared with the training process"
        evidence += f", and copy {size(growth)} more a step" if growth else ""
    else:
        evidence = f"The workers' memory grows by {size(growth)} a step, {size(workers.bytes)} so far"
    # A copy ends once nothing is shared any more.
    if growth and (workers.full_bytes is None or workers.full_bytes - workers.bytes > room):
        evidence += f", which would reach the limit in about {amount(max(room, 0) // growth)} more steps"
    evidence += "." + "".join(f" {source.name} holds {size(source.bytes)} of Python objects." for source in sources)
    source = sources[0] if sources else Holder("the dataset", 0)
    advice = _LEAK_ADVICE.get(workers.kind, "").format(name=source.name)
    return Finding("memory_leak", None, rank, None, evidence, advice, source.place)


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


def memory_pressure(account: Account) -> Iterator[Finding]:
    report = account.report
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
    if free < thresholds.LEAST_HEADROOM:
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
    first = memory.holders[0] if memory.holders else Holder("activations and the rest", 0)
    if first.name in _MODEL_PARTS:
        part = "parameters and gradients" if first.name in ("parameters", "gradients") else first.name
        advice = _ADVICE.get(part, _ADVICE["activations"])
    elif first.kind in ("metric", "figures", "predictions"):
        advice = _leak_advice(first)
    else:
        advice = f"Keep less in {first.name}. {_ADVICE['activations']}"
    return Finding("memory_pressure", error.phase, None, None, evidence, advice, first.place, _changes(first))
