"""The script's own callback saves a large frozen table with the model every fifth step.

phase: [checkpoint, hooks]
"""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Backup(pl.Callback):
    def __init__(self, interval):
        self.interval = interval

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if trainer.global_step % self.interval == 0:  # the cause
            trainer.save_checkpoint("checkpoints/backup.ckpt")  # the cause


class Ranker(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(50_000, 256).requires_grad_(False)
        self.net = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1))

    def training_step(self, batch, batch_idx):
        items, ratings = batch
        return nn.functional.mse_loss(self.net(self.items(items)), ratings)

    def configure_optimizers(self):
        return torch.optim.SGD(self.net.parameters(), lr=0.01)


if __name__ == "__main__":
    torch.manual_seed(0)
    ratings = TensorDataset(torch.randint(50_000, (9600,)), torch.rand(9600, 1))
    backup = Backup(interval=5)  # the cause
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False, callbacks=[backup])
    trainer.fit(Ranker(), DataLoader(ratings, batch_size=64))
