"""What a plain loop's libraries do without torch's calls: how they save, and how often. None is imported here."""

import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from lightning_prof.loops.plain.model import live_objects

_FABRICS = (("lightning.fabric.fabric", "Fabric"), ("lightning_fabric.fabric", "Fabric"))
_TRAINER = ("transformers.trainer", "Trainer")
_SAVERS = {
    _TRAINER: "_save_checkpoint",
    ("transformers.modeling_utils", "PreTrainedModel"): "save_pretrained",
    ("accelerate.accelerator", "Accelerator"): "save_state",
    ("safetensors.torch", None): "serialize_file",  # `save_file` calls it, under whatever name that was imported
}


def _loaded(module: str, class_name: str | None) -> Any:
    home = sys.modules.get(module)
    return getattr(home, class_name, None) if class_name else home


def _instances(*classes: tuple[str, str]) -> list[Any]:
    kinds = list(filter(None, (_loaded(*one) for one in classes)))
    return live_objects(*kinds) if kinds else []


def live_fabrics() -> list[Any]:
    return _instances(*_FABRICS)


def saving_functions() -> Iterator[tuple[type | ModuleType, str]]:
    """Each as the class or module that holds it, and its name there."""
    return ((home, name) for where, name in _SAVERS.items() if hasattr(home := _loaded(*where), name))


def transformers_intervals() -> tuple[str | None, str | None]:
    """The arguments that say how often the running transformers Trainer, if any, saves and evaluates."""
    arguments = next((one.args for one in _instances(_TRAINER) if getattr(one, "is_in_train", False)), None)
    return _interval(arguments, "save"), _interval(arguments, "eval")


def _interval(arguments: Any, action: str) -> str | None:
    strategy = getattr(getattr(arguments, f"{action}_strategy", None), "value", "no")
    if strategy == "steps":
        return f"{action}_steps={getattr(arguments, f'{action}_steps')}"
    return None if strategy == "no" else f"{action}_strategy={strategy!r}"
