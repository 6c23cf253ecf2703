"""Each step of a plain loop writes a scalar and updates a running mean for each of 60 targets.

phase: [logging, hooks]
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.tensorboard import SummaryWriter
from torchmetrics import MeanMetric


def main():
    torch.manual_seed(0)
    samples = TensorDataset(torch.randn(4480, 64), torch.randn(4480, 60))
    model = nn.Sequential(nn.Linear(64, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 60))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    writer = SummaryWriter("logs")
    means = [MeanMetric() for _ in range(60)]
    for step, (features, targets) in enumerate(DataLoader(samples, batch_size=32)):
        errors = (model(features) - targets).square().mean(dim=0)
        optimizer.zero_grad()
        errors.mean().backward()
        optimizer.step()
        for target, error in enumerate(errors.detach()):
            writer.add_scalar(f"error/{target}_step", error, step)  # the cause
            means[target].update(error)  # the cause
    for target, mean in enumerate(means):
        writer.add_scalar(f"error/{target}_epoch", mean.compute(), 0)
    writer.close()


if __name__ == "__main__":
    main()
