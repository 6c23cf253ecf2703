"""Every twentieth step stalls while the module's own hook has a helper draw the weights with pyplot.

phase: [hooks, logging]
"""

import lightning.pytorch as pl
import matplotlib.pyplot as plt
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def save_heatmap(matrix, path):
    plt.figure(figsize=(8, 8))
    plt.imshow(matrix)  # the cause
    plt.savefig(path, dpi=120)  # the cause
    plt.close()


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx % 20 == 19:
            save_heatmap(self.net[0].weight.detach().numpy(), f"weights_{batch_idx}.png")  # the cause

    def training_step(self, batch, batch_idx):
        features, labels = batch
        return nn.functional.cross_entropy(self.net(features), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    torch.manual_seed(0)
    plt.switch_backend("agg")
    samples = TensorDataset(torch.randn(8320, 512), torch.randint(10, (8320,)))
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(Classifier(), DataLoader(samples, batch_size=32))
