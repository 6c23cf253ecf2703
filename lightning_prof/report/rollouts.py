"""The Report's sections on counters and on rollouts."""

from dataclasses import dataclass

from lightning_prof.report.lines import Place


@dataclass
class Count:
    """One counter. In a merged report, both figures are summed over the ranks."""

    total: int | float = 0
    """The sum of all that was counted."""
    per_s: float | None = None
    """`total` divided by the report's `wall_s`."""


@dataclass
class Rollouts:
    """Figures of a run that collects its own data, beyond those in its phases and counters."""

    updates: int = 0
    """How many optimizer steps the run took."""
    rounds: int | None = None
    """How many rounds of collecting there were, with training between them."""
    policy_calls: int | None = None
    """How many times the policy was called. It is null if the policy was not seen, as under `torch.compile`."""
    policy_batch: float | None = None
    """The mean batch size of those calls."""
    policy_place: Place | None = None
    """The line that calls the policy."""
