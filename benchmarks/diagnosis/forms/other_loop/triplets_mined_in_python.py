"""A plain loop looks for hard negatives by comparing tensor elements in Python.

phase: forward
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def hardest_negatives(distances, labels):
    chosen = []
    for i, row in enumerate(distances):
        others = [j for j in range(len(row)) if labels[j] != labels[i]]  # the cause
        chosen.append(min(others, key=row.__getitem__))  # the cause
    return torch.tensor(chosen)


def main():
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(2304, 256), torch.randint(50, (2304,)))
    loader = DataLoader(data, batch_size=64, shuffle=True)
    model = nn.Sequential(nn.Linear(256, 768), nn.ReLU(), nn.Linear(768, 768), nn.ReLU(), nn.Linear(768, 64))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for epoch in range(3):
        for x, labels in loader:
            anchors = model(x)
            positives = model(x + 0.3 * torch.randn_like(x))
            distances = torch.cdist(anchors.detach(), positives.detach())
            negatives = positives[hardest_negatives(distances, labels)]
            loss = nn.functional.triplet_margin_loss(anchors, positives, negatives)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
