"""Two workers stream samples from a generator that waits for a remote store on each one, and cannot keep up.

phase: data
"""

import time

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info


def download(keys):
    """Stands in for an object store with a round trip of 3 ms."""
    for key in keys:
        time.sleep(0.003)  # the cause
        yield key, bytearray([key % 256]) * 768


class Thumbnails(IterableDataset):
    def __iter__(self):
        keys = range(2880)
        worker = get_worker_info()
        if worker is not None:
            keys = keys[worker.id :: worker.num_workers]
        for key, content in download(keys):  # the cause
            yield torch.frombuffer(content, dtype=torch.uint8) / 255, key % 10


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(768, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))

    def training_step(self, batch, batch_idx):
        images, labels = batch
        return nn.functional.cross_entropy(self.net(images), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(Classifier(), DataLoader(Thumbnails(), batch_size=16, num_workers=2))
