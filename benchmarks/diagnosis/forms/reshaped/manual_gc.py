"""Every fifth training_step calls a helper that runs a full garbage collection.

phase: forward
"""

from gc import collect

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def free_memory():
    collect(generation=2)  # the cause
    if torch.cuda.is_available():
        torch.cuda.empty_cache()


class Autoencoder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1024, 2048), nn.ReLU(), nn.Linear(2048, 1024))

    def training_step(self, batch, batch_idx):
        (features,) = batch
        loss = nn.functional.mse_loss(self.net(features), features)
        if batch_idx % 5 == 4:
            free_memory()  # the cause
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    torch.manual_seed(0)
    samples = TensorDataset(torch.randn(4800, 1024))
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(Autoencoder(), DataLoader(samples, batch_size=64))
