"""A plain loop reads a library's dataset, which looks up a weight for every token in Python on each read.

phase: data
line: torchmetrics/functional/text/helper_embedding_metric.py
"""

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.functional.text.helper_embedding_metric import TokenizedDataset


class BagOfWords(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.EmbeddingBag(2000, 16, mode="sum")
        self.head = nn.Sequential(nn.Linear(16, 512), nn.ReLU(), nn.Linear(512, 2000))

    def forward(self, tokens, weights):
        return self.head(self.embedding(tokens, per_sample_weights=weights))


def main():
    torch.manual_seed(0)
    corpus = torch.randint(2000, (1280, 1024))
    loader = DataLoader(TokenizedDataset(corpus, torch.ones_like(corpus), idf=True), batch_size=64, shuffle=True)
    model = BagOfWords()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(8):
        for batch in loader:
            tokens, weights = batch["input_ids"], batch["input_ids_idf"]
            logits = model(tokens[:, 1:], weights[:, 1:] / tokens.shape[1])
            loss = nn.functional.cross_entropy(logits, tokens[:, 0])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


if __name__ == "__main__":
    main()
