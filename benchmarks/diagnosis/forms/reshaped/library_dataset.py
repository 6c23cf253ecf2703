"""A data module joins shards of a library's dataset, which looks up a weight for every token in Python on each read.

phase: data
line: torchmetrics/functional/text/helper_embedding_metric.py
"""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader
from torchmetrics.functional.text.helper_embedding_metric import TokenizedDataset


class Documents(pl.LightningDataModule):
    def setup(self, stage):
        self.shards = []
        for tokens in torch.randint(2000, (1280, 1024)).chunk(4):
            self.shards.append(TokenizedDataset(tokens, torch.ones_like(tokens), idf=True))

    def train_dataloader(self):
        return DataLoader(ConcatDataset(self.shards), batch_size=64, shuffle=True)


class BagOfWords(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.embedding = nn.EmbeddingBag(2000, 16, mode="sum")
        self.head = nn.Sequential(nn.Linear(16, 512), nn.ReLU(), nn.Linear(512, 2000))

    def training_step(self, batch, batch_idx):
        tokens, weights = batch["input_ids"], batch["input_ids_idf"]
        documents = self.embedding(tokens[:, 1:], per_sample_weights=weights[:, 1:] / tokens.shape[1])
        return nn.functional.cross_entropy(self.head(documents), tokens[:, 0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    torch.manual_seed(0)
    trainer = pl.Trainer(accelerator="cpu", max_epochs=8, logger=False, enable_checkpointing=False)
    trainer.fit(BagOfWords(), datamodule=Documents())
