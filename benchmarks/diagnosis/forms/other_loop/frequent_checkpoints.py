"""A plain loop saves a large frozen table with the model every fifth step.

phase: checkpoint
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(50_000, 256).requires_grad_(False)
        self.net = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1))

    def forward(self, items):
        return self.net(self.items(items))


def main():
    torch.manual_seed(0)
    samples = TensorDataset(torch.randint(50_000, (9600,)), torch.rand(9600, 1))
    model = Ranker()
    optimizer = torch.optim.SGD(model.net.parameters(), lr=0.01)
    for step, (items, ratings) in enumerate(DataLoader(samples, batch_size=64), 1):
        loss = nn.functional.mse_loss(model(items), ratings)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 5 == 0:  # the cause
            state = {"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state, "last.pt")  # the cause


if __name__ == "__main__":
    main()
