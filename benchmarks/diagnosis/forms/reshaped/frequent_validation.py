"""A config dict gives the validation interval as a fraction of the epoch, which comes to every tenth step.

phase: validation
setting: [val_check_interval, limit_val_batches]
"""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

CONFIG = {
    "data": {"train_size": 9600, "val_size": 2560},
    "trainer": {
        "accelerator": "cpu",
        "max_epochs": 1,
        "val_check_interval": 0.07,  # the cause
        "logger": False,
        "enable_checkpointing": False,
    },
}


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))

    def training_step(self, batch, batch_idx):
        features, labels = batch
        return nn.functional.cross_entropy(self.net(features), labels)

    def validation_step(self, batch, batch_idx):
        features, labels = batch
        self.log("val_loss", nn.functional.cross_entropy(self.net(features), labels))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def loader(size):
    return DataLoader(TensorDataset(torch.randn(size, 512), torch.randint(10, (size,))), batch_size=64)


if __name__ == "__main__":
    torch.manual_seed(0)
    trainer = pl.Trainer(**CONFIG["trainer"])
    trainer.fit(Classifier(), loader(CONFIG["data"]["train_size"]), loader(CONFIG["data"]["val_size"]))
