"""Sums samples, in memory that does not grow with the run's length."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from lightning_prof.hardware.threads import State
from lightning_prof.sampler.sites import Site
from lightning_prof.sampler.thread import Where

MAX_STACKS = 3000


class Key(NamedTuple):
    phase: str
    where: Where
    site: Site


@dataclass(slots=True)
class Tally:
    seconds: float = 0.0
    step_seconds: float = 0.0  # each sample's seconds times the step's number, which gives a trend
    offset_seconds: float = 0.0  # each sample's seconds times how far into its phase it came, which gives an order
    held_up_seconds: float = 0.0  # the part that came in long pauses, when the sampler could not run
    samples: int = 0
    # These count the samples whose state was probed.
    probed: int = 0
    python: int = 0
    waiting: int = 0

    def add(self, seconds: float, step: int, offset_s: float, state: State | None, was_held_up: bool = False) -> None:
        self.seconds += seconds
        self.step_seconds += seconds * step
        self.offset_seconds += seconds * offset_s
        self.samples += 1
        if was_held_up:
            self.held_up_seconds += seconds
        if state is not None:
            self.probed += 1
        if state == "python":
            self.python += 1
        elif state == "waiting":
            self.waiting += 1

    def scaled(self, factor: float) -> "Tally":
        sums = ("seconds", "step_seconds", "offset_seconds", "held_up_seconds")
        return replace(self, **{name: getattr(self, name) * factor for name in sums})

    @property
    def python_s(self) -> float | None:
        return self.seconds * self.python / self.probed if self.probed else None

    @property
    def waiting_s(self) -> float | None:
        return self.seconds * self.waiting / self.probed if self.probed else None

    def growth_s(self, first_step: int, last_step: int) -> float | None:
        """How much longer it takes in the last step than in the first, by a least-squares line."""
        steps, middle = last_step - first_step + 1, (first_step + last_step) / 2
        return 12 * (self.step_seconds - self.seconds * middle) / steps**2 if steps > 1 else None


def total(tallies: Iterable[Tally]) -> Tally:
    result = Tally()
    for tally in tallies:
        result.seconds += tally.seconds
        result.step_seconds += tally.step_seconds
        result.offset_seconds += tally.offset_seconds
        result.held_up_seconds += tally.held_up_seconds
        result.samples += tally.samples
        result.probed += tally.probed
        result.python += tally.python
        result.waiting += tally.waiting
    return result


def tally_for(tallies: dict[Key, Tally], key: Key) -> Tally:
    """Past the limit a new stack keeps only its line, and past twice the limit only its phase."""
    if key not in tallies and len(tallies) >= MAX_STACKS:
        site = key.site
        key = key._replace(site=site._replace(frames=(site.place,) if site.place else ()))
        if key not in tallies and len(tallies) >= 2 * MAX_STACKS:
            key = key._replace(site=Site(site.kind))
    if key not in tallies:
        tallies[key] = Tally()
    return tallies[key]
