"""Each step reads a property that computes the AUROC of two lists that are never cleared, so steps grow slower.

phase: [forward, logging]
"""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.functional.classification import binary_auroc


class Predictions:
    def __init__(self):
        self.scores = []
        self.tags = []

    def add(self, scores, tags):
        self.scores.append(scores)
        self.tags.append(tags)

    @property
    def auroc(self):
        return binary_auroc(torch.cat(self.scores), torch.cat(self.tags), validate_args=False)  # the cause


class Tagger(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 20))
        self.predictions = Predictions()

    def training_step(self, batch, batch_idx):
        features, tags = batch
        logits = self.net(features)
        self.predictions.add(logits.detach().sigmoid(), tags)
        self.log("auroc", self.predictions.auroc, prog_bar=True)  # the cause
        return nn.functional.binary_cross_entropy_with_logits(logits, tags.float())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    torch.manual_seed(0)
    samples = TensorDataset(torch.randn(8000, 256), torch.randint(2, (8000, 20)))
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(Tagger(), DataLoader(samples, batch_size=32))
