"""A generator takes each time step with narrow, which makes backward fill a whole-sequence gradient per step.

phase: backward
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def time_steps(sequence):
    for t in range(sequence.size(1)):
        yield sequence.narrow(1, t, 1).squeeze(1)  # the cause


class LeakyIntegrator(nn.Module):
    def __init__(self, width=256):
        super().__init__()
        self.project = nn.Linear(16, width)
        self.head = nn.Linear(width, 10)

    def forward(self, x):
        currents = self.project(x)
        state = currents.new_zeros(len(x), currents.size(2))
        for current in time_steps(currents):
            state = torch.tanh(0.9 * state + current)
        return self.head(state)


def main():
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(1536, 128, 16), torch.randint(10, (1536,)))
    loader = DataLoader(data, batch_size=32, shuffle=True)
    model = LeakyIntegrator()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for epoch in range(2):
        for x, y in loader:
            loss = nn.functional.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
