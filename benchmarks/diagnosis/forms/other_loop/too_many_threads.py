"""A Trainer runs with sixteen torch threads for each CPU, as when a container sees all the cores of its host.

phase: any
setting: [torch_threads, num_threads]
"""

import os

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        blocks = [nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU()) for _ in range(8)]
        self.net = nn.Sequential(*blocks, nn.Linear(256, 10))

    def training_step(self, batch, batch_idx):
        features, labels = batch
        return nn.functional.cross_entropy(self.net(features), labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    torch.set_num_threads(16 * os.cpu_count())  # the cause
    torch.manual_seed(0)
    samples = TensorDataset(torch.randn(8960, 256), torch.randint(10, (8960,)))
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(Classifier(), DataLoader(samples, batch_size=128, shuffle=True))
