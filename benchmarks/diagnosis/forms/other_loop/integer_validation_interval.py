"""Validation is indented one level too far in a plain loop, so it runs after every batch, not every epoch.

phase: validation
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def make_loader(size, shuffle):
    images = torch.randn(size, 3, 32, 32)
    masks = (images.mean(1) > 0).long()
    return DataLoader(TensorDataset(images, masks), batch_size=16, shuffle=shuffle)


def validate(model, loader):
    model.eval()
    losses = []
    with torch.inference_mode():
        for images, masks in loader:
            losses.append(nn.functional.cross_entropy(model(images), masks).item())
    model.train()
    return sum(losses) / len(losses)


def main():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 24, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(24, 24, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(24, 2, 1),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    train_loader, val_loader = make_loader(640, True), make_loader(96, False)
    for epoch in range(2):
        for images, masks in train_loader:
            loss = nn.functional.cross_entropy(model(images), masks)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            val_loss = validate(model, val_loader)  # the cause
        print(f"epoch {epoch}: validation loss {val_loss:.3f}")


if __name__ == "__main__":
    main()
