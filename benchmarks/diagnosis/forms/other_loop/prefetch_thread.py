"""The thread that feeds a Trainer cannot keep up, because it filters every image at full size before shrinking it.

phase: data
"""

import queue
import threading

import lightning.pytorch as pl
import numpy as np
import torch
from PIL import Image, ImageFilter
from torch import nn
from torch.utils.data import DataLoader, IterableDataset


def produce(batches, photos):
    for _ in range(160):
        images = []
        for photo in photos:
            smooth = photo.filter(ImageFilter.MedianFilter(3))  # the cause
            images.append(np.asarray(smooth.reduce(4)))
        batches.put(torch.from_numpy(np.stack(images)).flatten(1) / 255)
    batches.put(None)


class PrefetchedPhotos(IterableDataset):
    def __init__(self, pixels):
        self.photos = [Image.fromarray(photo) for photo in pixels]

    def __iter__(self):
        batches = queue.Queue(maxsize=4)
        threading.Thread(target=produce, args=(batches, self.photos), daemon=True).start()
        while (images := batches.get()) is not None:
            yield images


class Autoencoder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 784))

    def training_step(self, images, batch_idx):
        return nn.functional.mse_loss(self.net(images), images)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    pixels = np.random.default_rng(0).integers(256, size=(16, 112, 112), dtype=np.uint8)
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(Autoencoder(), DataLoader(PrefetchedPhotos(pixels), batch_size=None))
