"""When the loader is first built, a comprehension counts each record's name in a long list of excluded names.

phase: [startup, data]
"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset


class Molecules(L.LightningDataModule):
    def __init__(self, size=27_000):
        super().__init__()
        self.names = [f"compound-{i:06d}" for i in range(size)]
        self.reserved = [self.names[i] for i in torch.randperm(size)[:11_000].tolist()]
        self.data = TensorDataset(torch.rand(size, 128), torch.randn(size, 1))

    def train_dataloader(self):
        keep = [  # the cause
            index  # the cause
            for index, name in enumerate(self.names)  # the cause
            if self.reserved.count(name) == 0  # the cause
        ]  # the cause
        return DataLoader(Subset(self.data, keep), batch_size=128, shuffle=True)


class Solubility(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(128, 640),
            nn.SiLU(),
            nn.Linear(640, 640),
            nn.SiLU(),
            nn.Linear(640, 1),
        )

    def training_step(self, batch, batch_idx):
        x, y = batch
        return nn.functional.mse_loss(self.net(x), y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


if __name__ == "__main__":
    L.seed_everything(0)
    trainer = L.Trainer(max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(Solubility(), datamodule=Molecules())
