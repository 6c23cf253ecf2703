"""The arguments that decide how often a Trainer saves and validates, as a user would write them."""

from datetime import timedelta
from typing import Any

_OF_A_CHECKPOINT = ("every_n_train_steps", "train_time_interval", "every_n_epochs")


def checkpoint_intervals(trainer: Any) -> list[str]:
    intervals = []
    for callback in trainer.checkpoint_callbacks:
        for name in _OF_A_CHECKPOINT:
            value = getattr(callback, f"_{name}", None)
            if value:
                intervals.append(f"{name}={value}")
    return list(dict.fromkeys(intervals))


def validation_interval(trainer: Any) -> str | None:
    if not trainer.enable_validation:
        return None
    seconds = getattr(trainer, "_val_check_time_interval", None)  # recent versions take a time too
    if seconds:
        return f"val_check_interval={timedelta(seconds=seconds)}"
    interval = trainer.val_check_interval
    if isinstance(interval, float) and interval == 1:  # a float is a share of an epoch, and an int counts batches
        return f"check_val_every_n_epoch={trainer.check_val_every_n_epoch}"
    return f"val_check_interval={interval}"
