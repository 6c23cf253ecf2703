"""A plain loop's loader worker scans a whole table to find the rows of each sample.

phase: data
"""

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Stays(Dataset):
    def __init__(self, patients=1280, hours=24):
        rng = np.random.default_rng(0)
        self.ids = [f"patient-{i:05d}" for i in range(patients)]
        self.table = pd.DataFrame({"patient": np.repeat(self.ids, hours)})
        self.vitals = rng.random((len(self.table), 16), dtype=np.float32)
        self.outcomes = rng.integers(2, size=patients)

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        rows = self.table.index[self.table["patient"] == self.ids[index]]  # the cause
        return self.vitals[rows], self.outcomes[index]


class Readmission(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(16, 96, batch_first=True)
        self.head = nn.Linear(96, 2)

    def forward(self, vitals):
        _, state = self.gru(vitals)
        return self.head(state[0])


def main():
    torch.manual_seed(0)
    # One core is left for the worker.
    torch.set_num_threads(1)
    loader = DataLoader(Stays(), batch_size=16, shuffle=True, num_workers=1, persistent_workers=True)
    model = Readmission()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for epoch in range(2):
        for vitals, outcomes in loader:
            loss = nn.functional.cross_entropy(model(vitals), outcomes)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
