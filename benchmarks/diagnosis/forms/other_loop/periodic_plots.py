"""Every twentieth step of a plain loop stalls while it draws the weights.

phase: [hooks, logging]
"""

import torch
from matplotlib.figure import Figure
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def main():
    torch.manual_seed(0)
    samples = TensorDataset(torch.randn(8320, 512), torch.randint(10, (8320,)))
    model = nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, (features, labels) in enumerate(DataLoader(samples, batch_size=32)):
        loss = nn.functional.cross_entropy(model(features), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 19:
            figure = Figure(figsize=(8, 8))
            figure.subplots().imshow(model[0].weight.detach().numpy())  # the cause
            figure.savefig(f"weights_{step}.png", dpi=120)  # the cause


if __name__ == "__main__":
    main()
