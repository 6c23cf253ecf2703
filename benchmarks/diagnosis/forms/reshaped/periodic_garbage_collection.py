"""A general callback runs a list of chores every tenth batch, and one of them is a full garbage collection.

phase: hooks
"""

import gc

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Periodically(L.Callback):
    def __init__(self, interval, chores):
        self.interval = interval
        self.chores = chores

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if batch_idx % self.interval == 0:
            for chore in self.chores:
                chore()  # the cause


class Autoencoder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 32))
        self.decoder = nn.Sequential(nn.Linear(32, 512), nn.ReLU(), nn.Linear(512, 784))

    def training_step(self, batch, batch_idx):
        (x,) = batch
        return nn.functional.mse_loss(self.decoder(self.encoder(x)), x)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


if __name__ == "__main__":
    L.seed_everything(0)
    loader = DataLoader(TensorDataset(torch.rand(3200, 784)), 64, shuffle=True)
    free_memory = Periodically(10, [gc.collect, torch.cuda.empty_cache])  # the cause
    trainer = L.Trainer(max_epochs=3, callbacks=[free_memory], logger=False, enable_checkpointing=False)
    trainer.fit(Autoencoder(), loader)
