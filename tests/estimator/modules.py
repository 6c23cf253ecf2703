"""Small LightningModules for the estimator's tests."""

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WIDTH = 256
WEIGHT_BYTES = 4 * WIDTH * WIDTH


class Stepper(LightningModule):
    """One square layer with no bias, and whatever step a test gives it."""

    def __init__(self, step=None, network=None, optimizer=torch.optim.AdamW):
        super().__init__()
        self.network = nn.Linear(WIDTH, WIDTH, bias=False) if network is None else network
        self.step = step or (lambda module, batch: module.network(batch).sum())
        self.optimizer = optimizer

    def training_step(self, batch):
        return self.step(self, batch)

    def configure_optimizers(self):
        return self.optimizer(self.parameters())


def stack(depth, width=WIDTH):
    blocks = (nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in range(depth))
    return nn.Sequential(*blocks)


def rows(count=8):
    return torch.ones(count, WIDTH)


class Wide(LightningModule):
    def __init__(self, width: int = 64, depth: int = 2):
        super().__init__()
        print("building the model")
        self.network = nn.Sequential(nn.Linear(WIDTH, width), stack(depth, width))

    def training_step(self, batch):
        return self.network(batch[0]).sum()


class SelfFed(Wide):
    def train_dataloader(self):
        return DataLoader(TensorDataset(rows(16)), batch_size=2)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


class Combining(SelfFed):
    def train_dataloader(self):
        return CombinedLoader({"left": super().train_dataloader(), "right": super().train_dataloader()})

    def training_step(self, batch):
        return super().training_step(batch["left"]) + super().training_step(batch["right"])


class Rows(LightningDataModule):
    def __init__(self, batch_size: int = 4, count: int = 16):
        super().__init__()
        self.batch_size, self.count = batch_size, count

    def setup(self, stage):
        self.rows = TensorDataset(rows(self.count))

    def train_dataloader(self):
        return DataLoader(self.rows, batch_size=self.batch_size)


class TimeFirst(SelfFed):
    def train_dataloader(self):
        return DataLoader([rows(50)] * 16, batch_size=2, collate_fn=lambda rows: [nn.utils.rnn.pad_sequence(rows)])
