"""A dataclass's default of 1 in place of 1.0 reaches the Trainer, so validation runs after every batch.

phase: validation
setting: val_check_interval
"""

from dataclasses import dataclass

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


@dataclass
class Schedule:
    epochs: int = 2
    epochs_between_validations: float = 1  # the cause


class Segmenter(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(3, 24, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(24, 24, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(24, 2, 1),
        )

    def training_step(self, batch, batch_idx):
        images, masks = batch
        return nn.functional.cross_entropy(self.net(images), masks)

    def validation_step(self, batch, batch_idx):
        images, masks = batch
        self.log("val_loss", nn.functional.cross_entropy(self.net(images), masks))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def make_loader(size, shuffle):
    images = torch.randn(size, 3, 32, 32)
    masks = (images.mean(1) > 0).long()
    return DataLoader(TensorDataset(images, masks), batch_size=16, shuffle=shuffle)


if __name__ == "__main__":
    L.seed_everything(0)
    schedule = Schedule()
    trainer = L.Trainer(
        max_epochs=schedule.epochs,
        val_check_interval=schedule.epochs_between_validations,  # the cause
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Segmenter(), make_loader(640, True), make_loader(96, False))
