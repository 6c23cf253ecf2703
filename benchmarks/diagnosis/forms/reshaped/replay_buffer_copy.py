"""A property copies the filled part of a replay buffer with np.array, so each step is slower than the last.

phase: [data, rollout, any]
"""

import numpy as np
import torch
from torch import nn

STEPS, ENVS, WIDTH = 330, 128, 256


class ReplayBuffer:
    def __init__(self, capacity):
        self.transitions = np.ones((capacity, 2, WIDTH), dtype=np.float32)
        self.size = 0

    @property
    def filled(self):
        return np.array(self.transitions[: self.size], dtype=np.float32)  # the cause

    def add(self, before, after):
        end = self.size + len(before)
        self.transitions[self.size : end] = np.stack([before, after], axis=1)
        self.size = end

    def sample(self, rng, count):
        batch = torch.from_numpy(rng.choice(self.filled, size=count))
        return batch[:, 0], batch[:, 1]


def main():
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    buffer = ReplayBuffer(STEPS * ENVS)
    dynamics = nn.Sequential(
        nn.Linear(WIDTH, 512),
        nn.Tanh(),
        nn.Linear(512, 512),
        nn.Tanh(),
        nn.Linear(512, WIDTH),
    )
    optimizer = torch.optim.Adam(dynamics.parameters(), lr=1e-3)
    state = np.zeros((ENVS, WIDTH), dtype=np.float32)
    for step in range(STEPS):
        following = 0.9 * state + rng.random(state.shape, dtype=np.float32) - 0.5
        buffer.add(state, following)
        state = following
        before, after = buffer.sample(rng, 128)
        loss = nn.functional.mse_loss(dynamics(before), after)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
