"""A catalogue's method scans a whole DataFrame, in a chain over several lines, to find each sample's label.

phase: data
"""

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Catalogue:
    def __init__(self, size):
        self.metadata = pd.DataFrame({"recording": np.arange(size), "label": np.arange(size) % 10})

    def label_of(self, recording):
        return (  # the cause
            self.metadata.loc[lambda table: table["recording"].eq(recording)]  # the cause
            .get("label")  # the cause
            .item()  # the cause
        )  # the cause


class Recordings(Dataset):
    def __init__(self):
        self.signals = torch.randn(6400, 512)
        self.catalogue = Catalogue(200_000)

    def __len__(self):
        return len(self.signals)

    def __getitem__(self, index):
        return self.signals[index], self.catalogue.label_of(index)


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))

    def training_step(self, batch, batch_idx):
        signals, labels = batch
        return nn.functional.cross_entropy(self.net(signals), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    torch.manual_seed(0)
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(Classifier(), DataLoader(Recordings(), batch_size=32, shuffle=True))
