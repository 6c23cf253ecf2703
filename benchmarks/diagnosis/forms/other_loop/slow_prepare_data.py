"""Before a plain loop starts, the corpus is encoded with a linear search of the vocabulary for every word.

phase: startup
"""

import random

import torch
from torch import nn
from torch.utils.data import DataLoader


def prepare_data():
    vocabulary = [f"word{number}" for number in range(4000)]
    text = random.Random(0).choices(vocabulary, k=96_000)
    tokens = [vocabulary.index(word) for word in text]  # the cause
    torch.save(torch.tensor(tokens).view(-1, 8), "tokens.pt")


def main():
    torch.manual_seed(0)
    prepare_data()
    loader = DataLoader(torch.load("tokens.pt"), batch_size=64, shuffle=True)
    model = nn.Sequential(nn.Embedding(4000, 64), nn.Flatten(), nn.Tanh(), nn.Linear(7 * 64, 4000))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for tokens in loader:
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]), tokens[:, -1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main()
