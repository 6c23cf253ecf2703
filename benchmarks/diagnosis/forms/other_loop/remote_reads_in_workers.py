"""A plain loop's two workers wait for a remote store on every sample, and cannot keep up.

phase: data
"""

import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Bucket:
    """Stands in for an object store with a round trip of 3 ms."""

    def read(self, key):
        time.sleep(0.003)  # the cause
        return bytearray([key % 256]) * 768


class Thumbnails(Dataset):
    def __init__(self):
        self.bucket = Bucket()

    def __len__(self):
        return 2880

    def __getitem__(self, index):
        content = self.bucket.read(index)  # the cause
        return torch.frombuffer(content, dtype=torch.uint8) / 255, index % 10


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = nn.Sequential(nn.Linear(768, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = DataLoader(Thumbnails(), batch_size=16, num_workers=2)
    for images, labels in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main()
