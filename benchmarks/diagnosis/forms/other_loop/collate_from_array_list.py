"""A plain loop's collate function builds its tensor from a list of arrays, one number at a time.

phase: data
"""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader


def collate(samples):
    length = max(len(wave) for wave, _ in samples)
    waves = [np.pad(wave, (0, length - len(wave))) for wave, _ in samples]
    batch = torch.tensor(waves)  # the cause
    labels = torch.tensor([label for _, label in samples])
    return batch.unsqueeze(1), labels


def main():
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    lengths = rng.integers(7000, 8000, size=1280)
    clips = [(rng.random(n, dtype=np.float32), int(n) % 12) for n in lengths]
    loader = DataLoader(clips, batch_size=32, shuffle=True, collate_fn=collate)
    model = nn.Sequential(
        nn.Conv1d(1, 32, 80, stride=40),
        nn.ReLU(),
        nn.Conv1d(32, 64, 5, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        nn.Linear(64, 12),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for epoch in range(3):
        for waves, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(waves), labels)
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
