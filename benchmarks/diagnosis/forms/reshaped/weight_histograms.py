"""Before every optimizer step, a callback writes a histogram of every parameter with a writer of its own.

phase: [logging, hooks]
"""

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.tensorboard import SummaryWriter


class WatchWeights(L.Callback):
    def setup(self, trainer, pl_module, stage):
        self.writer = SummaryWriter("weights")

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        for name, weight in pl_module.state_dict().items():
            self.writer.add_histogram(  # the cause
                tag=name,  # the cause
                values=weight.numpy(),  # the cause
                global_step=trainer.global_step,  # the cause
            )  # the cause

    def teardown(self, trainer, pl_module, stage):
        self.writer.close()


class Regressor(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(128, 768), nn.GELU(), nn.Linear(768, 768), nn.GELU(), nn.Linear(768, 1))

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = nn.functional.mse_loss(self.net(x), y)
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


if __name__ == "__main__":
    L.seed_everything(0)
    x = torch.randn(3072, 128)
    loader = DataLoader(TensorDataset(x, x[:, :1].sin()), batch_size=64, shuffle=True)
    logger = TensorBoardLogger("logs")
    trainer = L.Trainer(max_epochs=2, logger=logger, callbacks=[WatchWeights()], enable_checkpointing=False)
    trainer.fit(Regressor(), loader)
