"""Anomaly detection was left on in a plain loop after a hunt for a NaN.

phase: any
setting: [detect_anomaly, anomaly detection]
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class ResidualNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(192), nn.Linear(192, 192), nn.GELU()) for _ in range(12))
        self.head = nn.Linear(192, 10)

    def forward(self, hidden):
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden)


def main():
    torch.manual_seed(0)
    torch.autograd.set_detect_anomaly(True)  # the cause
    samples = TensorDataset(torch.randn(7680, 192), torch.randint(10, (7680,)))
    model = ResidualNet()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for features, labels in DataLoader(samples, batch_size=64):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(features), labels)
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main()
