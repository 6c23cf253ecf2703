"""Why the GPU waits, from the summary of a trace."""

from collections.abc import Iterator

from lightning_prof._phases import leaf_of
from lightning_prof._units import counted, duration, size
from lightning_prof.analysis.findings.floors import LEAST_SHARE
from lightning_prof.analysis.traces import names
from lightning_prof.report.captures import Gap, Gpu, Sync
from lightning_prof.report.findings import Change, Finding


def find_in_trace(gpu: Gpu) -> list[Finding]:
    """The costliest first. No time counts towards two of them."""
    rules = (_gpu_idle, _host_sync, _transfer_bound, _collective_bound)
    return sorted((finding for rule in rules for finding in rule(gpu)), key=lambda one: -(one.seconds_lost or 0.0))


def _matters(gpu: Gpu, seconds: float) -> bool:
    return seconds >= LEAST_SHARE * gpu.span_s


def _cost(gpu: Gpu, seconds: float) -> str:
    return f"{duration(seconds)} ({seconds / gpu.span_s:.0%} of the trace)"


def _caller(sync: Sync) -> str:
    return f"{sync.name} in {sync.phase}" + (f", inside {sync.mark}" if sync.mark else "")


def _mostly(gap: Gap) -> str:
    activity = next(iter(gap.activities))
    return f"There, the largest part is {'' if activity == names.NO_OPERATOR else 'in '}{activity}."


def _gpu_idle(gpu: Gpu) -> Iterator[Finding]:
    """The idle time that no sync explains has one of five causes. The largest is named."""
    fetches = [gap for gap in gpu.gaps if leaf_of(gap.phase) == "data"]
    others = [gap for gap in gpu.gaps if leaf_of(gap.phase) != "data"]
    causes = {
        "data": [(gap.launching_s + gap.host_work_s, gap) for gap in fetches],
        "launches": [(gap.launching_s, gap) for gap in others],
        "host": [(gap.host_work_s, gap) for gap in others],
        "runtime": [(gap.runtime_s, gap) for gap in gpu.gaps],
        "queued": [(gap.queued_s, gap) for gap in gpu.gaps],
    }
    seconds = {cause: sum(time for time, _ in parts) for cause, parts in causes.items()}
    if not _matters(gpu, lost := sum(seconds.values())):
        return
    cause = max(seconds, key=seconds.__getitem__)
    in_phase, gap = max(causes[cause], key=lambda part: part[0])
    of_which = f"The GPU is idle for {_cost(gpu, gpu.idle_share * gpu.span_s)}. For {duration(seconds[cause])} of that"
    most = f"{duration(in_phase)} in {gap.phase}"
    evidence, advice = {
        "data": (
            f"{of_which}, the host is fetching a batch.",
            "Make a sample cheaper to load, or raise the DataLoader's num_workers. Workers change the order of random "
            "augmentations, and each has its own copy of the dataset.",
        ),
        "launches": (
            f"{of_which}, it finishes each kernel before the host has launched the next: {most}.",
            "Launch fewer, larger kernels, with torch.compile, CUDA graphs or a larger batch, which changes what is "
            "learned. Tracing slows each launch, so expect to gain less.",
        ),
        "host": (
            f"{of_which}, the host launches nothing for a millisecond or more: {most}. {_mostly(gap)}",
            "Make that work cheaper or rarer, or move it to a loader worker."
            + ("" if gap.place else " A trace made with with_stack=True names the function."),
        ),
        "runtime": (
            f"{of_which}, the host is in slow calls to the GPU's runtime: {most}. {_mostly(gap)}",
            "The first steps load kernels and fill the memory pool, so trace later ones. If allocations go on, keep "
            "tensor shapes alike between steps, and do not call empty_cache().",
        ),
        "queued": (
            f"{of_which}, its next work had already been launched, so a faster host would not help.",
            f"The trace has {counted(gpu.graph_launches, 'replay')} of CUDA graphs, whose kernels torch.profiler can "
            "miss. Check in Nsight Systems, or with the graphs off, that the GPU is really idle."
            if gpu.graph_launches
            else "Check in Nsight Systems whether another process shares the GPU, or a stream waits for another "
            "device. If the kernels are tiny, fuse them with torch.compile.",
        ),
    }[cause]
    phase, place = (None, None) if cause == "queued" else (gap.phase, gap.place)
    yield Finding("gpu_idle", phase, None, lost, evidence, advice, place)


def _host_sync(gpu: Gpu) -> Iterator[Finding]:
    """A host that waits for a busy GPU, and then keeps it busy, is healthy."""
    syncs = [sync for sync in gpu.syncs if not sync.is_transfer]
    lost, stalled = sum(sync.idle_after_s for sync in syncs), sum(sync.idle_during_s for sync in syncs)
    if not lost or not _matters(gpu, lost + stalled):
        return
    worst = max(syncs, key=lambda sync: sync.idle_after_s + sync.idle_during_s)
    evidence = (
        f"The host waits for the GPU {counted(sum(sync.calls for sync in syncs), 'time')}, for "
        f"{duration(sum(sync.host_s for sync in syncs))}. That empties the queue, and the GPU is then idle for "
        f"{_cost(gpu, lost)}."
        + (f" For {duration(stalled)} of the waits, neither host nor GPU does anything." if stalled > lost else "")
        + f" The costliest is {_caller(worst)}: {counted(worst.calls, 'call')}, {duration(worst.host_s)}."
    )
    advice = (
        "Keep values on the GPU, and read them once in many steps. .item(), .cpu(), .tolist(), a print, a boolean mask "
        "and torch.tensor(..., device=...) each wait."
    )
    yield Finding("host_sync", worst.phase, None, lost, evidence, advice, worst.place)


def _transfer_bound(gpu: Gpu) -> Iterator[Finding]:
    blocking = [sync for sync in gpu.syncs if sync.is_transfer]
    idle = sum(sync.idle_after_s for sync in blocking)
    if not _matters(gpu, lost := gpu.exposed_transfer_s + idle):
        return
    uploads = [copies for copies in gpu.copies if names.UPLOAD.search(copies.name)]
    pageable = [copies for copies in uploads if names.PAGEABLE.search(copies.name)]
    is_pageable = 2 * sum(copies.device_s for copies in pageable) > sum(copies.device_s for copies in uploads)
    worst = max(blocking, key=lambda sync: sync.host_s, default=None)
    copied = sum(copies.bytes or 0 for copies in uploads)
    evidence = (
        f"No kernel runs for {_cost(gpu, lost)}, during or after copies to the GPU: "
        f"{sum(copies.calls for copies in uploads):,} in all{f', of {size(copied)}' if copied else ''}"
        + (f", and {sum(copies.calls for copies in pageable):,} from pageable memory." if pageable else ".")
        + (f" The host waits {duration(worst.host_s)} for {_caller(worst)}." if worst else "")
    )
    if is_pageable:
        advice = "Set pin_memory=True on the DataLoader, and copy with non_blocking=True."
    elif worst:
        advice = (
            "Copy from pinned memory with non_blocking=True, and leave the source unchanged until the copy is done."
        )
    else:
        advice = (
            "Send fewer bytes, such as uint8 images that the GPU converts, or copy the next batch on a second stream."
        )
    changes = [Change("pin_memory", True)] if is_pageable else []
    phase, place = (worst.phase, worst.place) if worst else (None, None)
    yield Finding("transfer_bound", phase, None, lost, evidence, advice, place, changes)


def _collective_bound(gpu: Gpu) -> Iterator[Finding]:
    if _matters(gpu, lost := gpu.exposed_communication_s):
        evidence = (
            f"Collectives run for {duration(gpu.communication_s)}, and for {_cost(gpu, lost)} no other kernel runs "
            "beside them. That includes waiting for slower ranks."
        )
        advice = (
            "Read the other ranks' traces: one with little communication is the one that the rest wait for. If all are "
            "alike, communicate less often, with gradient accumulation under no_sync(), which enlarges the batch."
        )
        yield Finding("collective_bound", None, None, lost, evidence, advice)
