"""A helper gives torch sixteen threads for each CPU, from an environment variable that is set at the top.

phase: any
setting: [torch_threads, num_threads]
"""

import os

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

os.environ["TRAIN_THREADS"] = str(16 * os.cpu_count())  # the cause


def configure_torch(seed):
    torch.manual_seed(seed)
    if "TRAIN_THREADS" in os.environ:
        torch.set_num_threads(int(os.environ["TRAIN_THREADS"]))  # the cause


def main():
    configure_torch(seed=0)
    blocks = [nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU()) for _ in range(8)]
    model = nn.Sequential(*blocks, nn.Linear(256, 10))
    optimizer = torch.optim.Adam(model.parameters())
    samples = TensorDataset(torch.randn(8960, 256), torch.randint(10, (8960,)))
    for features, labels in DataLoader(samples, batch_size=128, shuffle=True):
        loss = nn.functional.cross_entropy(model(features), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main()
