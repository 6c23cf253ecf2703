"""What the tuner and a trial tell each other."""

import os
from dataclasses import dataclass, field
from typing import Literal

from lightning_prof.report.lines import Place
from lightning_prof.report.schema import Report

Value = bool | int | str | None
Settings = dict[str, Value]


@dataclass(frozen=True)
class EditSite:
    """The line of the user's code that made something, or switched it on."""

    place: Place
    source: str = ""
    library: str | None = None  # the library that did so for this line, such as transformers


@dataclass
class Order:
    """With no `steps`, the trial is the probe: it trains for about `seconds`, and looks for findings."""

    settings: Settings = field(default_factory=dict)
    steps: int | None = None
    warmup_steps: int = 3
    seconds: float | None = None  # with `steps`, the time for the timed steps after which the trial is given up
    sites: dict[str, EditSite] = field(default_factory=dict)  # as the probe found them
    pins_randomness: bool = False
    tuner_pid: int = field(default_factory=os.getpid)


@dataclass
class Fingerprint:
    """Enough of a trial's training to tell whether another's was the same."""

    weights: str = ""  # a hash of every parameter and buffer
    some_weights: list[float] = field(default_factory=list)
    batches: list[int] = field(default_factory=list)  # a hash of some values of each
    updates: int = 0


@dataclass
class Measurement:
    report: Report
    ending: Literal["stopped", "script_ended", "given_up"] = "stopped"
    fingerprint: Fingerprint = field(default_factory=Fingerprint)
    warmed_up_s: float = 0.0  # from the run's set-up to its first timed step
    epoch_starts: list[int] = field(default_factory=list)  # the first step of each epoch but the first
    sites: dict[str, EditSite] = field(default_factory=dict)
    in_force: Settings = field(default_factory=dict)  # the settings that the report lacks, where they apply

    @property
    def has_trainer(self) -> bool:
        return self.report.system.loop == "trainer"


@dataclass
class TrialFailure:
    outcome: Literal["failed", "out_of_memory", "timed_out"]
    reason: str
