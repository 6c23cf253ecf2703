"""Hooks on Hugging Face's ways to save and to generate, and how often its Trainer saves and evaluates."""

import sys
from collections.abc import Iterable
from typing import Any

from lightning_prof._phases import GENERATE, REWARD
from lightning_prof.hooks.events import phase_hook
from lightning_prof.hooks.installer import hooks_on

_SAVING_FUNCTIONS = (
    "transformers.trainer:Trainer._save_checkpoint",
    "transformers.modeling_utils:PreTrainedModel.save_pretrained",
    "accelerate.accelerator:Accelerator.save_state",
    "safetensors.torch:serialize_file",  # `save_file` calls it, under whatever name that was imported
)
SAVING_HOOKS = tuple(phase_hook(target, "checkpoint") for target in _SAVING_FUNCTIONS)

GENERATION = hooks_on(
    "transformers.generation.utils:GenerationMixin.generate",
    reports=f"the phase `{GENERATE}`, and the completions",
    lost="generation is not counted",
)
_TRL_STAGES = {"reports": "the stages of TRL's rollouts", "lost": "they count as forward"}
TRL_STAGE_BEGINS = hooks_on("trl.extras.profiling:ProfilingContext.__enter__", **_TRL_STAGES)
TRL_STAGE_ENDS = hooks_on("trl.extras.profiling:ProfilingContext.__exit__", **_TRL_STAGES)


def trl_phase(stage: str, inside: str) -> str | None:
    """The phase of a stage such as `GRPOTrainer.vLLM.generate` that begins `inside` a phase. None if it has none."""
    name = stage.partition(".")[2]
    if inside == REWARD:
        return f"{REWARD}/{name.replace('/', ' ')}"
    if name == "_prepare_inputs":
        return "rollout"
    if name == "_calculate_rewards":
        return REWARD
    if name == "sync_weights":
        return "rollout/weight_sync"
    if name.endswith((".generate", ".generate_batch")):
        return GENERATE
    # The same method also makes the update's own forward pass.
    if name.startswith("_get_per_token_logps") and inside == "rollout":
        return "rollout/log_probs"
    return None


def trainer_classes() -> list[type]:
    """Empty unless the script has imported it."""
    trainer = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    return [] if trainer is None else [trainer]


def saving_and_validation_intervals(objects: Iterable[Any]) -> tuple[str | None, str | None]:
    """The arguments that say how often the running Trainer among `objects`, if any, saves and evaluates."""
    for trainer in objects:
        if issubclass(type(trainer), tuple(trainer_classes())) and getattr(trainer, "is_in_train", False):
            return _interval(trainer.args, "save"), _interval(trainer.args, "eval")
    return None, None


def _interval(arguments: Any, action: str) -> str | None:
    strategy = getattr(getattr(arguments, f"{action}_strategy", None), "value", "no")
    if strategy == "no":
        return None
    if strategy == "steps":
        return f"{action}_steps={getattr(arguments, f'{action}_steps')}"
    return f"{action}_strategy={strategy!r}"
