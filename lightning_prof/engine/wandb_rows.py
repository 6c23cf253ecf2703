"""Writes to a W&B run without moving its step on, since W&B drops a row whose `step=` has fallen behind."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from lightning_prof._origins import is_a


@dataclass
class WandbRows:
    """Adds the metrics to the row that is written next. `logger` is the WandbLogger that it stands for, if any."""

    run: Any
    logger: Any = None

    @property
    def is_open(self) -> bool:
        return not getattr(self.run, "_is_finished", False)

    def log_metrics(self, metrics: dict[str, Any], step: int | None) -> None:
        if self.logger is not None:
            prefix = self.logger._prefix and self.logger._prefix + self.logger.LOGGER_JOIN_CHAR
            metrics = {f"{prefix}{key}": value for key, value in metrics.items()}
            if step is not None and not self.logger._wandb_init.get("sync_tensorboard"):
                metrics["trainer/global_step"] = step
        if self.is_open:
            self.run.log(metrics, commit=False)


def with_wandb_rows(loggers: Iterable[Any]) -> list[Any]:
    return [WandbRows(logger.experiment, logger) if is_a(logger, "WandbLogger") else logger for logger in loggers]


def open_wandb_rows(loggers: Iterable[Any]) -> list[WandbRows]:
    return [logger for logger in loggers if isinstance(logger, WandbRows) and logger.is_open]
