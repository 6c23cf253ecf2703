"""A lambda collates through a helper that gives torch.as_tensor a list of arrays, read one number at a time.

phase: data
"""

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate


def pad_and_stack(waves):
    length = max(map(len, waves))
    return torch.as_tensor(  # the cause
        [np.pad(wave, (0, length - len(wave))) for wave in waves],  # the cause
        dtype=torch.float32,  # the cause
    ).unsqueeze(1)  # the cause


class KeywordSpotter(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv1d(1, 32, 80, stride=40),
            nn.ReLU(),
            nn.Conv1d(32, 64, 5, stride=2),
            nn.ReLU(),
            nn.AdaptiveAvgPool1d(1),
            nn.Flatten(),
            nn.Linear(64, 12),
        )

    def training_step(self, batch, batch_idx):
        waves, labels = batch
        return nn.functional.cross_entropy(self.net(waves), labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


if __name__ == "__main__":
    L.seed_everything(0)
    rng = np.random.default_rng(0)
    lengths = rng.integers(7000, 8000, size=1280)
    clips = [(rng.random(n, dtype=np.float32), int(n) % 12) for n in lengths]
    loader = DataLoader(
        clips,
        batch_size=32,
        shuffle=True,
        collate_fn=lambda samples: (
            pad_and_stack([wave for wave, _ in samples]),
            default_collate([label for _, label in samples]),
        ),
    )
    trainer = L.Trainer(max_epochs=3, logger=False, enable_checkpointing=False)
    trainer.fit(KeywordSpotter(), loader)
