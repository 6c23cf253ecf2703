"""Sampling in training_step copies the filled part of a replay buffer, so each step is slower than the last.

phase: [data, rollout, forward, any]
"""

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

STEPS, ENVS, WIDTH = 330, 128, 256


class ReplayBuffer:
    def __init__(self, capacity):
        self.transitions = np.ones((capacity, 2, WIDTH), dtype=np.float32)
        self.size = 0

    def add(self, before, after):
        end = self.size + len(before)
        self.transitions[self.size : end] = np.stack([before, after], axis=1)
        self.size = end

    def sample(self, rng, count):
        filled = self.transitions[: self.size].copy()  # the cause
        batch = torch.from_numpy(filled[rng.integers(self.size, size=count)])
        return batch[:, 0], batch[:, 1]


class WorldModel(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.dynamics = nn.Sequential(
            nn.Linear(WIDTH, 512), nn.Tanh(), nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, WIDTH)
        )
        self.rng = np.random.default_rng(0)
        self.buffer = ReplayBuffer(STEPS * ENVS)
        self.state = np.zeros((ENVS, WIDTH), dtype=np.float32)

    def training_step(self, batch, batch_idx):
        following = 0.9 * self.state + self.rng.random(self.state.shape, dtype=np.float32) - 0.5
        self.buffer.add(self.state, following)
        self.state = following
        before, after = self.buffer.sample(self.rng, 128)
        return nn.functional.mse_loss(self.dynamics(before), after)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


if __name__ == "__main__":
    L.seed_everything(0)
    trainer = L.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(WorldModel(), DataLoader(range(STEPS)))
