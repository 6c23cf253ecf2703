"""tracemalloc was left on around a Trainer's fit, and records a traceback for every Python object.

phase: any
setting: tracemalloc
"""

import tracemalloc

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        blocks = [nn.Sequential(nn.Linear(128, 128), nn.LayerNorm(128), nn.ReLU()) for _ in range(12)]
        self.net = nn.Sequential(*blocks, nn.Linear(128, 10))

    def training_step(self, batch, batch_idx):
        features, labels = batch
        return nn.functional.cross_entropy(self.net(features), labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    torch.manual_seed(0)
    model = Classifier()
    samples = TensorDataset(torch.randn(7040, 128), torch.randint(10, (7040,)))
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False)
    tracemalloc.start(25)  # the cause
    trainer.fit(model, DataLoader(samples, batch_size=64, shuffle=True))
