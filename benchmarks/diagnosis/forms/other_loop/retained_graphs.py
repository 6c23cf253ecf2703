"""A running total in training_step is not detached, so it keeps activations from every step.

phase: memory
"""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 4000))
        self.total_entropy = 0

    def training_step(self, batch, batch_idx):
        features, labels = batch
        log_probabilities = self.net(features).log_softmax(dim=1)
        self.total_entropy -= (log_probabilities.exp() * log_probabilities).sum()  # the cause
        return nn.functional.nll_loss(log_probabilities, labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    torch.manual_seed(0)
    model = Classifier()
    samples = TensorDataset(torch.randn(11_520, 256), torch.randint(4000, (11_520,)))
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(model, DataLoader(samples, batch_size=64, shuffle=True))
    print(f"mean entropy: {model.total_entropy.item() / len(samples):.3f}")
