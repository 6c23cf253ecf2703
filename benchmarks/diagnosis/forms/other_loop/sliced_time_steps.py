"""A LightningModule slices out each time step, which makes backward fill a whole-sequence gradient per step.

phase: backward
"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class LeakyIntegrator(L.LightningModule):
    def __init__(self, width=256):
        super().__init__()
        self.project = nn.Linear(16, width)
        self.head = nn.Linear(width, 10)

    def forward(self, x):
        currents = self.project(x)
        state = currents.new_zeros(len(x), currents.size(2))
        for t in range(x.size(1)):
            current = currents[:, t]  # the cause
            state = torch.tanh(0.9 * state + current)
        return self.head(state)

    def training_step(self, batch, batch_idx):
        x, y = batch
        return nn.functional.cross_entropy(self(x), y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


if __name__ == "__main__":
    L.seed_everything(0)
    data = TensorDataset(torch.randn(1536, 128, 16), torch.randint(10, (1536,)))
    trainer = L.Trainer(accelerator="cpu", max_epochs=2, logger=False, enable_checkpointing=False)
    trainer.fit(LeakyIntegrator(), DataLoader(data, batch_size=32, shuffle=True))
