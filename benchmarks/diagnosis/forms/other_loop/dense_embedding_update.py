"""A Trainer's optimizer updates every row of a large embedding though a batch uses very few.

phase: optimizer
"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BUCKETS = 200_000


class ClickModel(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Embedding(BUCKETS, 32),  # the cause
            nn.Flatten(),
            nn.Linear(12 * 32, 512),
            nn.ReLU(),
            nn.Linear(512, 256),
            nn.ReLU(),
            nn.Linear(256, 1),
        )

    def training_step(self, batch, batch_idx):
        x, y = batch
        return nn.functional.binary_cross_entropy_with_logits(self.net(x), y)

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters(), lr=0.01)  # the cause


if __name__ == "__main__":
    L.seed_everything(0)
    features = torch.randint(BUCKETS, (10_240, 12))
    clicks = torch.randint(2, (10_240, 1)).float()
    loader = DataLoader(TensorDataset(features, clicks), batch_size=256, shuffle=True)
    trainer = L.Trainer(accelerator="cpu", max_epochs=4, logger=False, enable_checkpointing=False)
    trainer.fit(ClickModel(), loader)
