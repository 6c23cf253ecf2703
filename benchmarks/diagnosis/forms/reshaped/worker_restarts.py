"""Each short epoch starts new workers, whose datasets connect to the database again on their first read.

phase: data
setting: persistent_workers
"""

import time
from functools import cached_property

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset


class Rows(Dataset):
    def __init__(self):
        self.table = TensorDataset(torch.randn(384, 256), torch.randn(384, 1))

    @cached_property
    def connection(self):
        """Stands in for the handshake with a database."""
        time.sleep(0.2)  # the cause
        return self.table

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        return self.connection[index]


class Database(pl.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(  # the cause
            Rows(),  # the cause
            batch_size=32,  # the cause
            num_workers=2,  # the cause
        )  # the cause


class Regressor(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1))

    def training_step(self, batch, batch_idx):
        features, targets = batch
        return nn.functional.mse_loss(self.net(features), targets)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    trainer = pl.Trainer(accelerator="cpu", max_epochs=12, logger=False, enable_checkpointing=False)
    trainer.fit(Regressor(), datamodule=Database())
