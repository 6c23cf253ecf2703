"""Makes any module train on one fixed batch, so that a benchmark times the step and not the loader."""

import copy
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_prof._errors import InputError


class _Repeats:
    def __init__(self, batch: Any, count: int) -> None:
        self._batch, self._count = batch, count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        for _ in range(self._count):  # new containers each time, since a step may pop from its batch
            yield apply_to_collection(copy.copy(self._batch), Tensor, lambda tensor: tensor, allow_frozen=True)


class FixedBatch(Callback):
    """Replaces the training data by its own first batch, `steps` times an epoch."""

    def __init__(self, *, steps: int = 14) -> None:
        if steps < 1:
            raise InputError(f"FixedBatch(steps={steps}): steps must be 1 or more.")
        self.steps = steps

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        source = trainer.fit_loop._data_source
        loaders = source.dataloader()
        combined = loaders if type(loaders).__name__ == "CombinedLoader" else CombinedLoader(loaders, "max_size_cycle")
        batch, _, _ = next(iter(combined))
        combined.reset()
        source.instance, source.name = _Repeats(batch, self.steps), ""
