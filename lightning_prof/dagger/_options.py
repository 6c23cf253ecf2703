"""Checks the loop's options, and turns `beta` into a schedule."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from lightning_prof._errors import InputError


def require(name: str, value: object, holds: bool, expected: str) -> None:
    if not holds:
        raise InputError(f"{name} must be {expected}; got {value!r}.")


def require_counts(minimum: int, **counts: object) -> None:
    for name, count in counts.items():
        is_whole = isinstance(count, int) and not isinstance(count, bool)
        require(name, count, is_whole and count >= minimum, f"a whole number, {minimum} or more")  # type: ignore[operator]


def require_within(low: float, high: float, **numbers: object) -> None:
    expected = f"a number, {low} or more" if high == math.inf else f"a number from {low} to {high}"
    for name, number in numbers.items():
        require(name, number, isinstance(number, int | float) and low <= number <= high, expected)


def checked_levels(env_ids: Sequence[str]) -> list[str]:
    levels = [env_ids] if isinstance(env_ids, str) or not isinstance(env_ids, Iterable) else list(env_ids)
    require("env_ids", env_ids, bool(levels) and all(isinstance(one, str) for one in levels), "one or more level names")
    require("env_ids", env_ids, len(set(levels)) == len(levels), "free of repeats")
    return levels


@dataclass(frozen=True)
class BetaSchedule:
    """The chance that the oracle, and not the learner, acts in an iteration of classic DAgger."""

    beta: str | Callable[[int], float]
    iterations: int
    decay: float

    def __post_init__(self) -> None:
        known = callable(self.beta) or self.beta in ("linear", "exponential")
        require("beta", self.beta, known, "'linear', 'exponential' or a function of the iteration")
        require_counts(1, beta_iterations=self.iterations)
        require_within(0, 1, beta_decay=self.decay)

    def __call__(self, iteration: int) -> float:
        if callable(self.beta):
            value = float(self.beta(iteration))
            require_within(0, 1, **{f"beta({iteration})": value})
            return value
        return max(0.0, 1 - iteration / self.iterations) if self.beta == "linear" else self.decay**iteration
