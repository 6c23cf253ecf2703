"""A decorator that reports peak memory keeps tracemalloc on for the whole of training.

phase: any
setting: tracemalloc
"""

from contextlib import contextmanager
from tracemalloc import get_traced_memory, start, stop

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


@contextmanager
def report_peak_memory(frames=25):
    start(frames)  # the cause
    try:
        yield
    finally:
        _, peak = get_traced_memory()
        stop()
        print(f"peak memory: {peak / 1e6:.1f} MB")


@report_peak_memory()  # the cause
def train(model, optimizer, loader):
    for features, labels in loader:
        loss = nn.functional.cross_entropy(model(features), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def main():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(128, 128), nn.LayerNorm(128), nn.ReLU()) for _ in range(12)]
    model = nn.Sequential(*blocks, nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters())
    samples = TensorDataset(torch.randn(7040, 128), torch.randint(10, (7040,)))
    train(model, optimizer, DataLoader(samples, batch_size=64, shuffle=True))


if __name__ == "__main__":
    main()
