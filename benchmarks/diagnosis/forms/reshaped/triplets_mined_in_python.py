"""A method looks for hard negatives in nested loops that read tensor elements with item.

phase: forward
"""

import math

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Embedder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(256, 768), nn.ReLU(), nn.Linear(768, 768), nn.ReLU(), nn.Linear(768, 64))

    @torch.no_grad()
    def mine(self, anchors, positives, labels):
        distances = torch.cdist(anchors, positives)
        chosen = []
        for i in range(len(labels)):
            nearest, least = i, math.inf
            for j in range(len(labels)):  # the cause
                if labels[j].item() == labels[i].item():  # the cause
                    continue
                distance = distances[i, j].item()  # the cause
                if distance < least:  # the cause
                    nearest, least = j, distance
            chosen.append(nearest)
        return chosen

    def training_step(self, batch, batch_idx):
        x, labels = batch
        anchors = self.net(x)
        positives = self.net(x + 0.3 * torch.randn_like(x))
        negatives = positives[self.mine(anchors, positives, labels)]
        return nn.functional.triplet_margin_loss(anchors, positives, negatives)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


if __name__ == "__main__":
    L.seed_everything(0)
    data = TensorDataset(torch.randn(2304, 256), torch.randint(50, (2304,)))
    trainer = L.Trainer(max_epochs=3, logger=False, enable_checkpointing=False)
    trainer.fit(Embedder(), DataLoader(data, batch_size=64, shuffle=True))
