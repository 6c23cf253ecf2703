"""Short phrases about a run's memory."""

from lightning_prof._phases import leaf_of, parent_of
from lightning_prof._units import amount, size
from lightning_prof.report.memory import Memory, is_on_a_device
from lightning_prof.report.schema import Report

_KEPT_WORTH_A_PART = 0.1  # of the peak. Libraries' caches take some in any run
_PHASES_WITH_MEMORY = ("rollout", "validation", "test", "predict")
_STEP_PARTS_WITH_MEMORY = ("forward", "backward", "optimizer")


def memory_parts(memory: Memory) -> dict[str, int]:
    """What the peak is made of, without the parts that are empty."""
    parts = {
        "parameters": memory.parameter_bytes,
        "buffers": memory.buffer_bytes,
        "gradients": memory.gradient_bytes,
        "optimizer": memory.optimizer_bytes,
        "activations and the rest": memory.activation_bytes,
    }
    kept = memory.kept_bytes or 0
    if memory.kept_in:
        parts[f"kept in {' and '.join(memory.kept_in[:2])}"] = kept
    elif kept > _KEPT_WORTH_A_PART * (memory.peak_bytes or 0):
        parts["kept between steps"] = kept
    elif kept:
        parts["activations and the rest"] = (memory.activation_bytes or 0) + kept
    if memory.measure == "rss":
        parts["libraries and data"] = memory.baseline_bytes
        parts["workers"] = memory.worker_bytes
    else:
        parts["other tensors"] = memory.baseline_bytes
    return {name: held for name, held in parts.items() if held and held > 0}


def memory_facts(report: Report) -> dict[str, list[str]]:
    """Short phrases about memory, under their labels."""
    memory = report.memory
    if memory is None or memory.peak_bytes is None:
        return {}
    by_phase = "Peaks" if is_on_a_device(memory.measure) else "Tensors"
    facts = {
        "Memory": _memory_use(report, memory),
        "Made of": [f"{name} {size(held)}" for name, held in memory_parts(memory).items()],
        by_phase: _memory_by_phase(memory),
        "Batch": _memory_by_batch(memory),
    }
    return {name: items for name, items in facts.items() if items}


def _memory_use(report: Report, memory: Memory) -> list[str]:
    on_gpu = is_on_a_device(memory.measure)
    facts = []
    if len(report.ranks) > 1:
        facts.append(f"rank {report.rank}")
    facts.append(peak_in_words(memory))
    spare_bytes = memory.headroom_bytes
    if not on_gpu and memory.host_free_bytes is not None:
        spare_bytes = min(memory.host_free_bytes, spare_bytes or 0)
    facts.append(f"{size(spare_bytes)} to spare")
    if on_gpu:
        facts.append(f"{size(memory.reserved_bytes)} reserved")
        facts.append(f"host {size(memory.host_peak_bytes)}")
    return facts + memory_growth(memory)


def peak_in_words(memory: Memory) -> str:
    where = "on the GPU" if is_on_a_device(memory.measure) else "(RSS)"
    return f"peak {size(memory.peak_bytes)} of {size(memory.capacity_bytes)} {where}"


def memory_growth(memory: Memory) -> list[str]:
    facts = []
    if memory.growth_bytes_per_step:
        facts.append(f"grows {size(memory.growth_bytes_per_step)} per step")
    if memory.worker_growth_bytes_per_step:
        facts.append(f"workers grow {size(memory.worker_growth_bytes_per_step)} per step")
    return facts


def _memory_by_phase(memory: Memory) -> list[str]:
    facts = []
    for path, held in memory.phases.items():
        is_step_part = parent_of(path) == "gradient" and leaf_of(path) in _STEP_PARTS_WITH_MEMORY
        if is_step_part or path in _PHASES_WITH_MEMORY:
            facts.append(f"{leaf_of(path)} {size(held)}")
    return facts


def _memory_by_batch(memory: Memory) -> list[str]:
    facts = []
    if memory.inference_peak_bytes:
        facts.append(f"inference at 1: {size(memory.inference_peak_bytes)}")
    if memory.training_peak_bytes:
        facts.append(f"training at {memory.batch_size}: {size(memory.training_peak_bytes)}")
    if memory.max_batch_size is not None:
        facts.append(f"about {amount(memory.max_batch_size)} should fit (an estimate)")
    return facts
