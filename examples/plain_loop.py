"""A training loop with no Trainer, and a slow dataset for the profiler to find."""

import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_prof import profile


class SlowDigits(Dataset):
    def __len__(self):
        return 1024

    def __getitem__(self, index):
        time.sleep(0.0005)  # as reading a file would
        return torch.randn(784), index % 10


model = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 10))
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
loader = DataLoader(SlowDigits(), batch_size=32, shuffle=True)
held_out = [(torch.randn(256, 784), torch.randint(10, (256,)))] * 4

with profile(model, optimizer, dirpath="runs/plain_loop") as run:
    for _ in run.iterations(range(3)):
        for images, labels in run.steps(loader):
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            for images, labels in run.steps(held_out):
                nn.functional.cross_entropy(model(images), labels)

print([finding.kind for finding in run.report.findings])
