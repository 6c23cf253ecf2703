"""A plain loop's epochs are short, and each starts new workers that must connect to the database again.

phase: data
setting: persistent_workers
"""

import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def connect(worker_id):
    """Stands in for the handshake with a database."""
    time.sleep(0.2)  # the cause


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    rows = TensorDataset(torch.randn(384, 256), torch.randn(384, 1))
    loader = DataLoader(rows, batch_size=32, num_workers=2, worker_init_fn=connect)  # the cause
    model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(12):
        for features, targets in loader:
            loss = nn.functional.mse_loss(model(features), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
