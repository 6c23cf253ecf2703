"""A plain loop's dataset scans a whole DataFrame to find each sample's label.

phase: data
"""

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Recordings(Dataset):
    def __init__(self):
        self.signals = torch.randn(6400, 512)
        self.metadata = pd.DataFrame({"recording": np.arange(200_000), "label": np.arange(200_000) % 10})

    def __len__(self):
        return len(self.signals)

    def __getitem__(self, index):
        signal = self.signals[index]
        label = self.metadata[self.metadata["recording"] == index]["label"].iloc[0]  # the cause
        return signal, int(label)


def train_epoch(model, loader, optimizer):
    model.train()
    for signals, labels in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(signals), labels)
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))
    loader = DataLoader(Recordings(), batch_size=32, shuffle=True)
    train_epoch(model, loader, torch.optim.SGD(model.parameters(), lr=0.01))
