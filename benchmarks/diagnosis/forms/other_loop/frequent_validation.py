"""A plain loop evaluates the whole validation set every tenth step.

phase: validation
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def loader(size):
    return DataLoader(TensorDataset(torch.randn(size, 512), torch.randint(10, (size,))), batch_size=64)


@torch.no_grad()
def evaluate(model, batches):
    model.eval()
    total = 0.0
    for features, labels in batches:
        total += nn.functional.cross_entropy(model(features), labels).item()
    model.train()
    return total / len(batches)


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    train_loader, val_loader = loader(9600), loader(2560)
    for step, (features, labels) in enumerate(train_loader, 1):
        loss = nn.functional.cross_entropy(model(features), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:  # the cause
            val_loss = evaluate(model, val_loader)  # the cause
            print(f"step {step}: validation loss {val_loss:.3f}")


if __name__ == "__main__":
    main()
