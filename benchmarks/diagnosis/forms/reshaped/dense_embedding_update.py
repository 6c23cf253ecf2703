"""A large table is a bare parameter read by F.embedding, so the optimizer updates every row at each step.

phase: optimizer
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BUCKETS = 200_000


class ClickModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(BUCKETS, 32))  # the cause
        self.head = nn.Sequential(nn.Linear(12 * 32, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 1))

    def forward(self, features):
        rows = F.embedding(features, self.table)  # the cause
        return self.head(rows.flatten(1))


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # the cause


def main():
    torch.manual_seed(0)
    features = torch.randint(BUCKETS, (10_240, 12))
    clicks = torch.randint(2, (10_240, 1)).float()
    loader = DataLoader(TensorDataset(features, clicks), batch_size=256, shuffle=True)
    model = ClickModel()
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.01)  # the cause
    for epoch in range(4):
        for x, y in loader:
            loss = F.binary_cross_entropy_with_logits(model(x), y)
            update(optimizer, loss)
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
