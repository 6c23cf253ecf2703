"""Each step gives self.log_dict a comprehension with one key for each of 60 targets.

phase: [forward, logging]
"""

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class MultiTask(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 60))

    def training_step(self, batch, batch_idx):
        features, targets = batch
        errors = (self.net(features) - targets).square().mean(dim=0)
        self.report(errors.detach())
        return errors.mean()

    def report(self, errors):
        self.log_dict(  # the cause
            {f"error/{target}": error for target, error in enumerate(errors)},  # the cause
            on_step=True,  # the cause
            on_epoch=True,  # the cause
        )  # the cause

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    torch.manual_seed(0)
    samples = TensorDataset(torch.randn(4480, 64), torch.randn(4480, 60))
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, logger=CSVLogger("logs"), enable_checkpointing=False)
    trainer.fit(MultiTask(), DataLoader(samples, batch_size=32))
