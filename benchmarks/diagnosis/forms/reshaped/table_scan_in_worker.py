"""A loader worker fetches a batch at once, but scans a whole table with DataFrame.query for each sample in it.

phase: data
"""

import lightning as L
import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


def rows_of(table, patient):
    return table.query("patient == @patient").index  # the cause


class Stays(Dataset):
    def __init__(self, patients=1280, hours=24):
        rng = np.random.default_rng(0)
        self.ids = [f"patient-{i:05d}" for i in range(patients)]
        self.table = pd.DataFrame({"patient": np.repeat(self.ids, hours)})
        self.vitals = rng.random((len(self.table), 16), dtype=np.float32)
        self.outcomes = rng.integers(2, size=patients)

    def __len__(self):
        return len(self.ids)

    def __getitems__(self, indices):
        return [(self.vitals[rows_of(self.table, self.ids[index])], self.outcomes[index]) for index in indices]


class Readmission(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(16, 96, batch_first=True)
        self.head = nn.Linear(96, 2)

    def training_step(self, batch, batch_idx):
        vitals, outcomes = batch
        _, state = self.gru(vitals)
        return nn.functional.cross_entropy(self.head(state[0]), outcomes)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


if __name__ == "__main__":
    L.seed_everything(0)
    # One core is left for the worker.
    torch.set_num_threads(1)
    loader = DataLoader(Stays(), batch_size=16, shuffle=True, num_workers=1, persistent_workers=True)
    trainer = L.Trainer(max_epochs=2, logger=False, enable_checkpointing=False)
    trainer.fit(Readmission(), loader)
