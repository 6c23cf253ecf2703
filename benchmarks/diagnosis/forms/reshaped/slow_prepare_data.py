"""A dataset's constructor maps a tokenizer over the corpus before fit, with a linear search for every word.

phase: startup
"""

import random

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Tokenizer:
    def __init__(self, vocabulary):
        self.vocabulary = vocabulary

    def __call__(self, word):
        return self.vocabulary.index(word)  # the cause


class Corpus(Dataset):
    def __init__(self, text, tokenizer):
        self.windows = torch.tensor(list(map(tokenizer, text))).view(-1, 8)

    def __len__(self):
        return len(self.windows)

    def __getitem__(self, index):
        return self.windows[index]


class NextWord(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Embedding(4000, 64), nn.Flatten(), nn.Tanh(), nn.Linear(7 * 64, 4000))

    def training_step(self, tokens, batch_idx):
        return nn.functional.cross_entropy(self.net(tokens[:, :-1]), tokens[:, -1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    torch.manual_seed(0)
    vocabulary = [f"word{number}" for number in range(4000)]
    text = random.Random(0).choices(vocabulary, k=96_000)
    corpus = Corpus(text, Tokenizer(vocabulary))
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(NextWord(), DataLoader(corpus, batch_size=64, shuffle=True))
