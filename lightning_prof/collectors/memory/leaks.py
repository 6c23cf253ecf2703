"""Names what holds the memory that grows, and clears growth that will stop in time."""

from typing import NamedTuple

from lightning_prof._units import size
from lightning_prof.collectors.memory.owners import GRAPH_NODES_AN_ATTRIBUTE, TensorOwner
from lightning_prof.report.sections import Holder, Memory

HOLDERS_SHOWN = 6


class Inventory(NamedTuple):
    step: int
    owners: dict[str, TensorOwner]

    def of(self, name: str) -> TensorOwner:
        return self.owners.get(name, TensorOwner())


def explain_growth(memory: Memory, early: Inventory, later: Inventory | None, now: Inventory) -> None:
    rate, steps = memory.growth_bytes_per_step or 0.0, now.step - early.step
    notable = rate * steps / 10
    filling = {name: held.capped_bytes - early.of(name).capped_bytes for name, held in now.owners.items()}
    room = sum(now.of(name).room_bytes for name, added in filling.items() if added > notable)
    overflows = room > rate * (memory.steps_until_limit or 0)
    for name, held in now.owners.items():
        before = early.of(name)
        graphs = held.graph_nodes - 2 * before.graph_nodes > min(steps / 2, GRAPH_NODES_AN_ATTRIBUTE / 4)
        holder = Holder(name, int(held.bytes), round(held.tensors), keeps_graphs=graphs)
        if held.bytes - before.bytes - filling[name] > notable or (graphs and not held.capped_bytes):
            memory.growing.append(holder)
        elif overflows and filling[name] > notable:
            holder.full_bytes = int(held.bytes + held.room_bytes)
            memory.growing.append(holder)
    memory.growing = sorted(memory.growing, key=lambda one: -one.bytes)[:HOLDERS_SHOWN]
    if memory.growing:
        return
    if sum(filling.values()) > rate * steps / 2:
        note = f"Memory grows because a deque is filling to its maxlen, which will take {size(room)} more."
    elif later is not None and (emptied := _emptied(rate, early, later, now)):
        note = f"Memory grew because {emptied} filled. It has been emptied since."
    else:
        return
    memory.notes.append(note)
    memory.growth_bytes_per_step, memory.growth_measure, memory.steps_until_limit = 0.0, None, None


def _emptied(rate: float, early: Inventory, later: Inventory, now: Inventory) -> str | None:
    """What grew at the pace of memory, and then let go, as a list of outputs does at the end of an epoch."""
    for name, held in later.owners.items():
        if held.bytes - early.of(name).bytes > rate * (later.step - early.step) / 2 > now.of(name).bytes:
            return name
    return None
