"""Names what holds the memory that grows, and clears growth that will stop in time."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from lightning_prof._units import size
from lightning_prof.analysis import thresholds
from lightning_prof.collectors.memory.inventory import Inventory, Track, innermost, tracks_of
from lightning_prof.collectors.memory.places import line_that_adds, line_that_builds
from lightning_prof.collectors.memory.workers import Added
from lightning_prof.report.memory import Holder, Memory

HOLDERS_SHOWN = 6
KERNELS_KEPT = 1024  # by oneDNN, which has at least one for each shape of input
_STEPS_FOR_EACH_NEW_SHAPE = 4
_MOSTLY_UNVIEWED = 0.9
_TRANSFORMERS_OUTPUTS = ("EvalLoopContainer", "all_preds")  # by their class, or by their variable
_FIGURE_BYTES = 1e6  # roughly what a figure takes beside its data and pixels; it is never reported


def _unbounded(track: Track) -> float:
    if track.kind == "figures":
        return track.added(lambda owner: owner.bytes + _FIGURE_BYTES * owner.items if owner.items > 2 else 0)
    return track.added(lambda owner: owner.bytes - owner.capped_bytes)


def _filling(track: Track) -> float:
    return track.added(lambda owner: owner.capped_bytes)


def _graph_keepers(track: Track) -> list[Track]:
    inner = [found for part in track.parts() if part.last.graph_nodes for found in _graph_keepers(part)]
    return inner or ([track] if track.is_nameable and track.keeps_graphs() and not track.last.capped_bytes else [])


def _holder(track: Track, step: int, is_capped: bool) -> Holder:
    held, inventory = track.last, track.inventory
    holder = Holder(track.label(), int(held.bytes), round(held.tensors), keeps_graphs=track.keeps_graphs())
    if holder.keeps_graphs:
        holder.bytes += int(held.graph_bytes)
    holder.kind, holder.step = track.kind, inventory.step if inventory.step < step else None
    if track.kind in ("attribute", "global", "local") and held.unviewed_bytes > _MOSTLY_UNVIEWED * held.bytes:
        holder.kind = "views"
    holder.full_bytes = int(held.bytes + held.room_bytes) if is_capped else None
    if holder.name.startswith(_TRANSFORMERS_OUTPUTS):
        holder.name, holder.kind = "the outputs of Trainer.evaluate", "logits"
    elif track.kind == "figures":
        holder.count, holder.tensors, holder.place = held.items, 0, inventory.figures_opened_at
    else:
        is_function = held.of_class is not None and held.of_class.is_cached_function
        holder.count = held.items if is_function else None
        files = inventory.files | track.files
        if track.kind == "cycle":
            holder.place = line_that_builds(track.variables, files, mentioning="cycle")
        else:
            holder.place = line_that_adds(track.variables, files, is_function or track.kind == "metric")
    return holder


def explain_growth(memory: Memory, by_epochs: Memory, inventories: Sequence[Inventory]) -> None:
    """The last of the `inventories` is of the present.

    Growth that comes once an epoch is measured best `by_epochs`. An allocator can grow like that for a few epochs too,
    so it counts only if it has an owner.
    """
    if by_epochs.growth_bytes_per_step:
        _find_owners(by_epochs, inventories)
    if by_epochs.growing:
        for name in ("growth_bytes_per_step", "growth_measure", "steps_until_limit", "growing"):
            setattr(memory, name, getattr(by_epochs, name))
    elif memory.growth_bytes_per_step:
        _find_owners(memory, inventories)


def _find_owners(memory: Memory, inventories: Sequence[Inventory]) -> None:
    rate, now = memory.growth_bytes_per_step or 0.0, inventories[-1].step
    leaking: list[Track] = []
    filling: list[Track] = []
    for track in tracks_of(inventories):
        if 2 * track.inventory.step >= now:  # what was gone early does not explain growth that went on
            notable = thresholds.LEAST_SHARE_OF_A_LEAK * rate * track.steps
            leaking += innermost(track, _unbounded, notable) + _graph_keepers(track)
            filling += innermost(track, _filling, notable)
    room = sum(track.last.room_bytes for track in filling)
    overflowing = filling if room > rate * (memory.steps_until_limit or 0) else []
    named = {track.label(): (track, True) for track in overflowing} | {
        track.label(): (track, False) for track in leaking
    }
    largest = sorted(named.values(), key=lambda entry: -entry[0].last.bytes)[:HOLDERS_SHOWN]
    memory.growing = [_holder(track, now, is_capped) for track, is_capped in largest]
    if memory.growing:
        return
    if sum(_filling(track) / max(track.steps, 1) for track in filling) > rate / 2:
        name = max(filling, key=_filling).label()
        note = f"Memory grows because {name} is filling to its maximum length, which will take {size(room)} more."
        _clear_growth(memory, note)
        return
    emptied = _emptied(rate, inventories)
    if emptied is not None:
        _clear_growth(memory, f"Memory grew because {emptied} filled. It has been emptied since.")


def explain_filling(memory: Memory, bytes_per_step: float, inventory: Inventory) -> None:
    """An array that was made at its full size takes memory as it is written to. That matters if it will not fit."""
    room = memory.host_free_bytes or 0
    if inventory.total(on_gpu=False) - (memory.host_peak_bytes or 0) <= room:
        return
    memory.growth_bytes_per_step, memory.growth_measure = bytes_per_step, "rss"
    memory.steps_until_limit = int(room / bytes_per_step)
    for holder in largest_holders(inventory, on_gpu=False):
        memory.growing.append(replace(holder, kind="preallocated", full_bytes=holder.bytes, tensors=0))


def explain_heap(memory: Memory, kept_bytes: int) -> None:
    """An allocator's free memory comes and goes. It is a threat once it outweighs all else that the process holds."""
    if 2 * kept_bytes > (memory.host_peak_bytes or 0) - (memory.worker_bytes or 0):
        memory.growing = [Holder("freed memory that the C allocator keeps", kept_bytes, kind="allocator")]
    elif kept_bytes:
        note = f"Memory grew because the C allocator kept {size(kept_bytes)} that had been freed."
        _clear_growth(memory, f"{note} If that goes on in a long run, set MALLOC_MMAP_THRESHOLD_=65536.")


def explain_new_shapes(memory: Memory, sizes: int, steps: int) -> None:
    """On a CPU, torch keeps a kernel for each shape that it meets. That ends once shapes recur or the cache is full."""
    are_still_new = 1 < sizes < KERNELS_KEPT and steps <= _STEPS_FOR_EACH_NEW_SHAPE * sizes
    if not are_still_new:
        return
    steps_until_full = (KERNELS_KEPT - sizes) * steps / sizes
    if (memory.steps_until_limit or 0) > steps_until_full:
        note = (
            f"Memory grows by {size(memory.growth_bytes_per_step)} per step, with no owner, while the batches keep "
            "changing shape. oneDNN keeps a kernel for each shape, up to ONEDNN_PRIMITIVE_CACHE_CAPACITY. Only a "
            "longer run can tell that from a leak."
        )
        _clear_growth(memory, note)


def _clear_growth(memory: Memory, note: str) -> None:
    memory.notes.append(note)
    memory.growth_bytes_per_step, memory.growth_measure, memory.steps_until_limit = 0.0, None, None


def _emptied(rate: float, inventories: Sequence[Inventory]) -> str | None:
    """What grew at the pace of memory, and then let go, as a list of outputs does at the end of an epoch."""
    half = rate * (inventories[-2].step - inventories[0].step) / 2
    for track in tracks_of(inventories[:-1]):
        now = inventories[-1].footprints.get(track.root)
        if now is not None and track.last.bytes - now.bytes > half > 0:
            for found in innermost(track, lambda part: part.added(lambda owner: owner.bytes), half):
                return found.label()
    return None


def explain_workers(memory: Memory, growth: Added | None, copied: Added, inventories: Sequence[Inventory]) -> None:
    """Every forked worker copies some pages. A copy that has stopped growing counts only if its source is found."""
    if growth is not None:
        memory.worker_growth_bytes_per_step = growth.bytes_per_step
        if growth.shared_bytes is None:
            memory.in_workers = [Holder("the workers", growth.bytes, kind="workers")]
        else:
            memory.in_workers = [_copies(growth), *_copied(inventories[-1:], growth.bytes / growth.workers / 4)]
    elif copied.workers:
        source = _copied(inventories[-1:], max(copied.bytes / copied.workers / 2, thresholds.LEAST_LEAK_BYTES))
        if source:
            memory.in_workers = [_copies(copied), *source]


def _copies(added: Added) -> Holder:
    return Holder("the workers", added.bytes, full_bytes=added.bytes + (added.shared_bytes or 0), kind="worker_copies")


def _copied(inventories: Sequence[Inventory], least_bytes: float) -> list[Holder]:
    """The largest collection of Python objects in the first root that has enough of them. Datasets come early."""

    def amount(track: Track) -> float:
        return track.last.object_bytes

    for root in tracks_of(inventories):
        found = innermost(root, amount, least_bytes)
        if found:
            track = max(found, key=amount)
            place = line_that_builds(track.variables, track.inventory.files | track.files)
            return [Holder(track.label(), int(amount(track)), kind="python_objects", place=place)]
    return []


def owner_of_build_up(inventories: Sequence[Inventory], added_bytes: float) -> Holder | None:
    """What has grown the most, with the graphs that it keeps. A cache that fills has not piled anything up."""

    def amount(track: Track) -> float:
        return track.added(lambda owner: owner.bytes - owner.capped_bytes + owner.graph_bytes)

    least = thresholds.LEAST_SHARE_OF_A_LEAK * added_bytes
    found = _innermost_of_all(inventories, amount, least)
    largest = max(found, key=amount, default=None)
    if largest is None or (largest.kind == "cache" and not largest.keeps_graphs()):
        return None
    return _holder(largest, largest.inventory.step, False)


def keepers(inventories: Sequence[Inventory], kept_bytes: int) -> list[str]:
    """The names of what holds much of `kept_bytes`. A buffer that was made at its full size fills without growing."""

    def amount(track: Track) -> float:
        inner = sum(map(amount, track.parts()))
        return track.last.bytes if track.kind == "cache" else max(track.last.bytes - track.readings[0].bytes, inner)

    found = _innermost_of_all(inventories, amount, kept_bytes / 4)
    return [track.label() for track in sorted(found, key=amount, reverse=True)[:2]]


def largest_holders(inventory: Inventory, on_gpu: bool) -> list[Holder]:
    """What holds the most of the memory that ran out."""

    def amount(track: Track) -> float:
        return track.last.gpu_bytes if on_gpu else track.last.bytes - track.last.gpu_bytes

    least = inventory.total(on_gpu) / 100
    found = _innermost_of_all([inventory], amount, least)
    largest = sorted(found, key=amount, reverse=True)[:HOLDERS_SHOWN]
    return [replace(_holder(track, inventory.step, False), bytes=int(amount(track))) for track in largest]


def _innermost_of_all(inventories: Sequence[Inventory], amount: Callable[[Track], float], least: float) -> list[Track]:
    """The innermost owners, under every root, that reach the least amount."""
    return [track for root in tracks_of(inventories) for track in innermost(root, amount, least)]
