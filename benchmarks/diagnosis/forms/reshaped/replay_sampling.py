"""A generator permutes every index of the replay buffer with torch.randperm to draw one batch.

phase: [data, forward]
"""

from itertools import islice

import torch
from torch import nn


class ReplayBuffer:
    def __init__(self, size):
        self.states = torch.randn(size + 1, 8)
        self.actions = torch.randint(4, (size, 1))
        self.rewards = torch.randn(size, 1)

    def batches(self, count):
        while True:
            order = torch.randperm(len(self.actions))  # the cause
            rows = order[:count]
            yield self.states[rows], self.actions[rows], self.rewards[rows], self.states[rows + 1]


def main():
    torch.manual_seed(0)
    buffer = ReplayBuffer(1_000_000)
    values = nn.Sequential(nn.Linear(8, 768), nn.ReLU(), nn.Linear(768, 768), nn.ReLU(), nn.Linear(768, 4))
    optimizer = torch.optim.Adam(values.parameters(), lr=1e-4)
    for states, actions, rewards, next_states in islice(buffer.batches(64), 150):
        with torch.no_grad():
            targets = rewards + 0.9 * values(next_states).amax(dim=1, keepdim=True)
        loss = nn.functional.smooth_l1_loss(values(states).gather(1, actions), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main()
