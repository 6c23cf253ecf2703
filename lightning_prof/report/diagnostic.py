"""The fields of a report that serve the profiler itself: single rules' evidence, and messages between processes.

Their keys are released, so they stay. The reference lists them apart, and any of them may be null.
"""

from itertools import chain
from typing import Any

from lightning_prof.report.lines import Line
from lightning_prof.report.progress import Progress
from lightning_prof.report.ranks import AllRanks, Hang
from lightning_prof.report.rollouts import Rollouts
from lightning_prof.report.schema import Report
from lightning_prof.report.system import Settings
from lightning_prof.report.times import Iterations, SlowStep

DIAGNOSTIC_FIELDS: dict[type, tuple[str, ...]] = {
    Report: ("blocks", "recent_work", "samples", "cpu", "process", "answer", "sources"),
    Settings: (
        "async_checkpoints",
        "dataset",
        "val_dataset",
        "debugging",
        "largest_hparam",
        "hparams_place",
        "checkpoint_intervals",
        "validation_interval",
        "unfused_optimizer",
        "dense_embedding",
    ),
    Hang: ("activity", "expected"),
    SlowStep: ("more_work",),
    Line: ("loop", "growth_s"),
    Iterations: ("blocks",),
    AllRanks: ("working", "ended"),
    Rollouts: ("policy_place",),
    Progress: ("resumed_in", "folders"),
}
_NAMES = frozenset(chain.from_iterable(DIAGNOSTIC_FIELDS.values()))


def drop_null_diagnostics(members: dict[str, Any]) -> None:
    """Remove them from one object of a file that is being read, so that they take their defaults."""
    for name in members.keys() & _NAMES:
        if members[name] is None:
            del members[name]
