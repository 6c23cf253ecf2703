"""The Report's sections on counters, rollouts and generation."""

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


@dataclass
class Generation:
    """What a language model generated outside evaluation. In a merged report, these are the first rank's."""

    calls: int = 0
    """How many times `generate` was called."""
    completions: int = 0
    """How many sequences it returned."""
    mean_tokens: float = 0.0
    """Their mean number of new tokens, without the padding after a sequence's end."""
    longest_tokens: int = 0
    """The new tokens of the longest."""
    ended_share: float = 0.0
    """The share of the computed tokens that were for sequences which had already ended, from 0 to 1."""
    cache_off_by: str | None = None
    """What turned the key-value cache off in any call: `use_cache` or `gradient_checkpointing`. Otherwise null."""
