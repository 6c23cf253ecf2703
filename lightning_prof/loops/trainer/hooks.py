"""Which phase each of the Trainer's hooks belongs to."""

from typing import Any

from lightning_prof._origins import is_a
from lightning_prof._phases import STAGE_PHASE, TRANSFER_HOOKS, top_of
from lightning_prof.engine.config import Options
from lightning_prof.recording.marks import Mark, automatic_phase, clean_name
from lightning_prof.recording.tree import Node

_STRATEGY_HOOKS = {
    "training_step": "gradient/forward",
    "backward": "gradient/backward",
    "validation_step": "validation/forward",
    "test_step": "test/forward",
    "predict_step": "predict/forward",
}
_MODULE_HOOKS = {
    "optimizer_step": "gradient/optimizer",
    "optimizer_zero_grad": "gradient/zero_grad",
    "lr_scheduler_step": "gradient/scheduler",
}
_PART_OF_ANOTHER_PHASE = ("on_save_checkpoint", "state_dict", "transfer_batch_to_device")
_LIGHTNING_DEFAULTS = (".callbacks.callback", ".core.hooks", ".core.module", ".core.datamodule")


class _Transfer(Mark):
    """A batch transfer, which has one action name in every loop."""

    __slots__ = ("_in_validation",)

    def __init__(self, stage: str, child: str = "") -> None:
        super().__init__(clean_name(f"{STAGE_PHASE[stage]}/transfer/{child}"), automatic=True)
        self._in_validation = clean_name(f"validation/transfer/{child}")

    def name_inside(self, node: Node) -> str:
        return self._in_validation if top_of(node.path) == "validation" else self.name


def phase_of_hook(trainer: Any, stage: str, kind: str, owner: str, hook: str) -> Mark | None:
    """The phase of the action `[kind]owner.hook`; None for a hook that is empty, or part of another phase."""
    if kind == "Strategy":
        if hook == "batch_to_device":
            return _Transfer(stage)
        return automatic_phase(_STRATEGY_HOOKS[hook]) if hook in _STRATEGY_HOOKS else None
    if kind == "Callback":
        theirs = [callback for callback in trainer.callbacks if not isinstance(callback, Options)]
        owners = [callback for callback in theirs if callback.state_key == owner]
    else:
        owners = [trainer.datamodule if kind == "LightningDataModule" else trainer.lightning_module]
    owners = [candidate for candidate in owners if overrides(candidate, hook)]
    if kind == "LightningModule" and hook in _MODULE_HOOKS:
        return automatic_phase(_MODULE_HOOKS[hook])
    if hook == "configure_gradient_clipping":
        return automatic_phase("gradient/clip") if owners or trainer.gradient_clip_val else None
    if not owners or hook in _PART_OF_ANOTHER_PHASE:
        return None
    if hook in TRANSFER_HOOKS:
        return _Transfer(stage, hook)
    if is_a(owners[0], "ProgressBar"):
        return automatic_phase("logging/progress_bar")
    return automatic_phase(f"hooks/{type(owners[0]).__name__}.{hook}")


def overrides(owner: object, hook: str) -> bool:
    module = getattr(getattr(owner, hook, None), "__module__", None) or ""
    return not (module.startswith(("lightning.", "pytorch_lightning.")) and module.endswith(_LIGHTNING_DEFAULTS))


def steps_fetch_their_own_batches(trainer: Any) -> bool:
    """Whether the step method takes `dataloader_iter`."""
    return is_a(trainer._active_loop._data_fetcher, "_DataLoaderIterDataFetcher")
