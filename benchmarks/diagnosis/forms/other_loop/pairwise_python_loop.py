"""A plain loop's contrastive loss builds its mask of positive pairs one tensor element at a time.

phase: forward
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def contrastive_loss(embeddings, labels):
    positives = torch.zeros(len(labels), len(labels))
    for i in range(len(labels)):
        for j in range(len(labels)):  # the cause
            positives[i, j] = labels[i] == labels[j]  # the cause
    scores = (embeddings @ embeddings.T / 0.1).log_softmax(dim=1)
    return -(scores * positives).sum() / positives.sum()


def main():
    torch.manual_seed(0)
    samples = TensorDataset(torch.randn(8000, 256), torch.randint(10, (8000,)))
    model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 64))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for features, labels in DataLoader(samples, batch_size=40):
        embeddings = nn.functional.normalize(model(features))
        loss = contrastive_loss(embeddings, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main()
