"""How long a Trainer's run is, and which checkpoint it was resumed from."""

import math
import os
from typing import Any

from lightning_prof._origins import is_a
from lightning_prof.collectors.progress import Length, Origin


def length_of_evaluation(loop: Any, steps_done: int) -> Length:
    return Length(_whole(sum(loop.max_batches) - steps_done))


def length_of_fit(trainer: Any, steps_done: int, updates_done: int) -> Length:
    """The steps and the updates that are done are those of this run."""
    batches = trainer.num_training_batches
    in_this_epoch = trainer.fit_loop.epoch_loop.batch_progress.current.completed
    steps_left = math.inf
    if trainer.max_epochs not in (None, -1):
        steps_left = (trainer.max_epochs - trainer.current_epoch) * batches - in_this_epoch
    if trainer.max_steps != -1:
        updates_left = trainer.max_steps - trainer.global_step
        if trainer.lightning_module.automatic_optimization:
            steps_left = min(
                steps_left, _batches_for(updates_left, trainer.accumulate_grad_batches, batches, in_this_epoch)
            )
        elif updates_done:  # each optimizer's step counts towards `max_steps`
            steps_left = min(steps_left, math.ceil(updates_left * steps_done / updates_done))
    timer = next((callback for callback in trainer.callbacks if is_a(callback, "Timer")), None)
    seconds_left = None if timer is None else timer.time_remaining()
    return Length(_whole(steps_left), _whole(batches), _validation_batches(trainer), seconds_left)


def _batches_for(updates: int, accumulation: int, batches: float, in_this_epoch: int) -> float:
    """An epoch's last update may have fewer batches than the others."""
    updates += in_this_epoch // accumulation
    if 0 < batches < math.inf:
        epochs, updates = divmod(updates, math.ceil(batches / accumulation))
        return epochs * batches + updates * accumulation - in_this_epoch
    return updates * accumulation - in_this_epoch


def _validation_batches(trainer: Any) -> float:
    if not trainer.enable_validation or not trainer.val_check_batch:
        return 0.0
    batches = sum(trainer.num_val_batches) / (trainer.val_check_batch * (trainer.check_val_every_n_epoch or 1))
    return float(batches) if math.isfinite(batches) else 0.0


def _whole(count: float) -> int | None:
    return max(int(count), 0) if math.isfinite(count) else None


def origin_of(trainer: Any, updates_done: int) -> Origin:
    """Lightning saves in the root folder when SLURM is about to requeue a job."""
    resumed_in = _location(os.path.dirname(trainer.ckpt_path)) if trainer.ckpt_path else None
    folders = [trainer.default_root_dir, *(getattr(saver, "dirpath", None) for saver in trainer.checkpoint_callbacks)]
    locations = [_location(os.fspath(folder)) for folder in folders if folder]
    return Origin(resumed_in, locations, trainer.global_step - updates_done)


def _location(folder: str) -> str:
    return folder.rstrip("/") if "://" in folder else os.path.realpath(folder)
