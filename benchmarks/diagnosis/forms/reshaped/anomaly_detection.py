"""A callback left over from a hunt for a NaN turns anomaly detection on when training starts.

phase: any
setting: [detect_anomaly, anomaly detection]
"""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class FindNaNs(pl.Callback):
    def on_train_start(self, trainer, module):
        torch.autograd.set_detect_anomaly(True)  # the cause


class ResidualNet(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(192), nn.Linear(192, 192), nn.GELU()) for _ in range(12))
        self.head = nn.Linear(192, 10)

    def training_step(self, batch, batch_idx):
        hidden, labels = batch
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return nn.functional.cross_entropy(self.head(hidden), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    torch.manual_seed(0)
    samples = TensorDataset(torch.randn(7680, 192), torch.randint(10, (7680,)))
    callbacks = [FindNaNs()]  # the cause
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False, callbacks=callbacks)
    trainer.fit(ResidualNet(), DataLoader(samples, batch_size=64))
