"""The dataset that feeds a Trainer shuffles every index of the replay buffer to draw one batch.

phase: data
"""

import lightning.pytorch as pl
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset


class ReplayBuffer:
    def __init__(self, size):
        self.states = torch.randn(size + 1, 8)
        self.actions = torch.randint(4, (size, 1))
        self.rewards = torch.randn(size, 1)

    def sample(self, count):
        rows = np.random.choice(len(self.actions), count, replace=False)  # the cause
        return self.states[rows], self.actions[rows], self.rewards[rows], self.states[rows + 1]


class Experience(IterableDataset):
    def __init__(self, buffer):
        self.buffer = buffer

    def __iter__(self):
        while True:
            yield self.buffer.sample(64)


class QLearner(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.values = nn.Sequential(nn.Linear(8, 768), nn.ReLU(), nn.Linear(768, 768), nn.ReLU(), nn.Linear(768, 4))

    def training_step(self, batch, batch_idx):
        states, actions, rewards, next_states = batch
        with torch.no_grad():
            targets = rewards + 0.9 * self.values(next_states).amax(dim=1, keepdim=True)
        return nn.functional.smooth_l1_loss(self.values(states).gather(1, actions), targets)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-4)


if __name__ == "__main__":
    torch.manual_seed(0)
    np.random.seed(0)
    loader = DataLoader(Experience(ReplayBuffer(1_000_000)), batch_size=None)
    trainer = pl.Trainer(accelerator="cpu", max_steps=150, logger=False, enable_checkpointing=False)
    trainer.fit(QLearner(), loader)
