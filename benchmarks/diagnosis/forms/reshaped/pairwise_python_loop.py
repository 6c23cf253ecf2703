"""A loss module builds its mask of positive pairs in nested comprehensions, one tensor element at a time.

phase: forward
"""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class ContrastiveLoss(nn.Module):
    def forward(self, embeddings, labels):
        indices = range(len(labels))
        positives = torch.stack([torch.stack([labels[i] == labels[j] for j in indices]) for i in indices])  # the cause
        scores = (embeddings @ embeddings.T / 0.1).log_softmax(dim=1)
        return -(scores * positives).sum() / positives.sum()


class Encoder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 64))
        self.criterion = ContrastiveLoss()

    def training_step(self, batch, batch_idx):
        features, labels = batch
        embeddings = nn.functional.normalize(self.net(features))
        return self.criterion(embeddings, labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    torch.manual_seed(0)
    samples = TensorDataset(torch.randn(8000, 256), torch.randint(10, (8000,)))
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(Encoder(), DataLoader(samples, batch_size=40))
