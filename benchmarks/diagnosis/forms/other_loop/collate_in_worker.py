"""A plain loop's collate function, which runs in a worker, builds a tensor from a list of NumPy arrays.

phase: data
"""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader


def collate(samples):
    crops = [wave[:4096] for wave, _ in samples]
    waves = torch.tensor(crops, dtype=torch.float32)  # the cause
    speakers = torch.tensor([speaker for _, speaker in samples])
    return waves, speakers


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    recordings = np.random.default_rng(0).standard_normal((100, 10_000), dtype=np.float32)
    samples = [(recordings[index % 100], index % 10) for index in range(4480)]
    loader = DataLoader(samples, batch_size=32, collate_fn=collate, num_workers=1)
    model = nn.Sequential(nn.Linear(4096, 256), nn.ReLU(), nn.Linear(256, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for waves, speakers in loader:
        loss = nn.functional.cross_entropy(model(waves), speakers)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main()
