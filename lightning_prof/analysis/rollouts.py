"""A run's rollouts in the terms of reinforcement learning."""

import re
from collections import defaultdict
from dataclasses import dataclass

from lightning_prof._phases import ACTOR_WAIT, GENERATE, ORACLE_PATTERN, REWARD, top_of
from lightning_prof.report.rollouts import Count, Rollouts
from lightning_prof.report.schema import Report
from lightning_prof.report.shares import own_seconds

# The first pattern that a rollout phase's path matches says which part it is.
PARTS = {
    "reward": rf"^{REWARD}(/|$)",
    "generate": rf"^{GENERATE}(/|$)",
    "log_probs": r"^rollout/log_probs$",
    "weight_sync": r"^rollout/weight_sync$",
    "wait": rf"^{ACTOR_WAIT}$",
    "oracle": ORACLE_PATTERN,
    "reset": r"reset|make",
    "policy": r"(forward|policy|act|actor|action|infer\w*|model|to_tensor)$",
    "env": r"env|step|sim",
}


def rollout_parts(report: Report) -> dict[str, dict[str, float]]:
    """The steady self time of each rollout phase, by its part. A phase that is none of the `PARTS` is one itself."""
    parts: dict[str, dict[str, float]] = defaultdict(dict)
    for path, own in own_seconds(report.phases).items():
        if top_of(path) == "rollout":
            parts[_part_of(path)][path] = own
    return parts


def _part_of(path: str) -> str:
    for part, pattern in PARTS.items():
        if re.search(pattern, path.lower()):
            return part
    return path


@dataclass
class RolloutFigures:
    """Attribute names are keys of the W&B summary."""

    env_steps_per_rollout_s: float | None
    env_steps_per_s: float | None
    episodes: float | None
    updates_per_env_step: float | None
    policy_batch: float | None
    shares: dict[str, float]  # of the rollouts' time, by part
    generated_tokens_per_s: float | None = None  # while it generates

    @classmethod
    def of(cls, report: Report) -> "RolloutFigures":
        rollouts = report.rollouts or Rollouts()
        steps = report.counts.get("env_steps", Count())
        rollout_s = report.phases["rollout"].seconds if "rollout" in report.phases else 0.0
        parts = {part: sum(paths.values()) for part, paths in rollout_parts(report).items()}
        steady_s = sum(parts.values())
        tokens = report.counts.get("generated_tokens", Count()).total
        generating_s = report.phases[GENERATE].seconds if GENERATE in report.phases else 0.0
        return cls(
            env_steps_per_rollout_s=steps.total / rollout_s if steps.total and rollout_s else None,
            env_steps_per_s=steps.per_s,
            episodes=report.counts["episodes"].total if "episodes" in report.counts else None,
            updates_per_env_step=rollouts.updates / steps.total if steps.total and report.rollouts else None,
            policy_batch=rollouts.policy_batch,
            generated_tokens_per_s=tokens / generating_s if tokens and generating_s else None,
            shares={part: parts[part] / steady_s for part in PARTS if part in parts and steady_s > 0},
        )
