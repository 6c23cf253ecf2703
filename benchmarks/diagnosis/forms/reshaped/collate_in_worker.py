"""A collator object, which runs in a worker, gives a list of NumPy arrays to torch.FloatTensor.

phase: data
"""

import lightning.pytorch as pl
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader


class CropCollator:
    def __init__(self, length):
        self.length = length

    def __call__(self, samples):
        crops, speakers = [], []
        for wave, speaker in samples:
            crops.append(wave[: self.length])
            speakers.append(speaker)
        return (
            torch.FloatTensor(crops),  # the cause
            torch.LongTensor(speakers),
        )


class SpeakerModel(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4096, 256), nn.ReLU(), nn.Linear(256, 10))

    def training_step(self, batch, batch_idx):
        waves, speakers = batch
        return nn.functional.cross_entropy(self.net(waves), speakers)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    recordings = np.random.default_rng(0).standard_normal((100, 10_000), dtype=np.float32)
    samples = [(recordings[index % 100], index % 10) for index in range(4480)]
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(SpeakerModel(), DataLoader(samples, batch_size=32, collate_fn=CropCollator(4096), num_workers=1))
