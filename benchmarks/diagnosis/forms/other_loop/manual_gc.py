"""A plain loop runs a full garbage collection after every fifth step.

phase: [hooks, logging]
"""

import gc

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def main():
    torch.manual_seed(0)
    samples = TensorDataset(torch.randn(4800, 1024))
    model = nn.Sequential(nn.Linear(1024, 2048), nn.ReLU(), nn.Linear(2048, 1024))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, (features,) in enumerate(DataLoader(samples, batch_size=64)):
        loss = nn.functional.mse_loss(model(features), features)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 5 == 4:
            gc.collect()  # the cause


if __name__ == "__main__":
    main()
