"""Times the parts of a Trainer's work that no profiler action covers."""

from collections.abc import Callable
from typing import Any

from lightning_prof._patches import Decorator, Patches, between
from lightning_prof._phases import STAGE_PHASE
from lightning_prof.engine.metrics import time_loggers
from lightning_prof.hooks.distributed import as_rank_wait
from lightning_prof.recording.marks import automatic_phase
from lightning_prof.recording.timeline import Timeline

_COLLECTIVES = ("barrier", "broadcast", "all_gather", "reduce_boolean_decision")


def wrap_trainer(trainer: Any, stage: str, timeline: Timeline, patches: Patches) -> None:
    wrap = patches.wrap
    time_loggers(trainer.loggers, patches)
    wrap(trainer, "save_checkpoint", automatic_phase("checkpoint"))  # Lightning 2.2 has no action for it
    if trainer.world_size > 1:
        for name in _COLLECTIVES:  # not every strategy makes them through torch.distributed
            wrap(trainer.strategy, name, as_rank_wait)
    if stage == "fit":
        _wrap_fit(trainer, timeline, patches)
    else:
        wrap(trainer._active_loop, "on_run_end", between(timeline.end_step))
        if stage != "predict":
            wrap(trainer._results, "_get_cache", _timing_reductions(f"{STAGE_PHASE[stage]}/metrics"))


def _wrap_fit(trainer: Any, timeline: Timeline, patches: Patches) -> None:
    wrap, fit_loop, epoch_loop = patches.wrap, trainer.fit_loop, trainer.fit_loop.epoch_loop
    wrap(epoch_loop._results, "_get_cache", _timing_reductions("logging/metrics"))
    wrap(epoch_loop.val_loop._results, "_get_cache", _timing_reductions("validation/metrics"))
    wrap(fit_loop, "on_advance_start", between(lambda: timeline.begin_epoch(trainer.current_epoch)))
    wrap(fit_loop, "on_advance_end", between(after=lambda: timeline.end_epoch(epoch_loop._num_ready_batches_reached())))
    wrap(epoch_loop, "on_run_start", automatic_phase("gradient/data/start"))
    if trainer.reload_dataloaders_every_n_epochs:
        wrap(fit_loop, "setup_data", automatic_phase("gradient/data/reload"))
    wrap(epoch_loop.val_loop, "reset", automatic_phase("validation/data/start"))
    wrap(epoch_loop.val_loop, "run", automatic_phase("validation"))
    wrap(epoch_loop.val_loop, "run", between(timeline.end_step))
    if not trainer.lightning_module.automatic_optimization:
        wrap(trainer.strategy, "backward", automatic_phase("gradient/backward"))
        wrap(trainer.precision_plugin, "clip_gradients", automatic_phase("gradient/clip"))
        for optimizer in trainer.strategy._lightning_optimizers:
            wrap(optimizer, "zero_grad", automatic_phase("gradient/zero_grad"))


def _timing_reductions(path: str) -> Decorator:
    """Times `compute` of what `self.log` holds, which runs in whichever hook first reads an epoch's metrics."""

    def decorate(read: Callable[..., Any]) -> Callable[..., Any]:
        timed = automatic_phase(path)(read)

        def wrapped(metric: Any, on_step: bool) -> Any:
            computes = not on_step and metric.meta.on_epoch and metric._computed is None
            return (timed if computes else read)(metric, on_step)

        return wrapped

    return decorate
