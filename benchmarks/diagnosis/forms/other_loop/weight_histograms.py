"""A plain loop writes a histogram of every parameter to TensorBoard after every batch.

phase: [logging, hooks]
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.tensorboard import SummaryWriter


def main():
    torch.manual_seed(0)
    inputs = torch.randn(3072, 128)
    loader = DataLoader(TensorDataset(inputs, inputs[:, :1].sin()), batch_size=64, shuffle=True)
    model = nn.Sequential(nn.Linear(128, 768), nn.GELU(), nn.Linear(768, 768), nn.GELU(), nn.Linear(768, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    writer = SummaryWriter("logs")
    step = 0
    for _ in range(2):
        for x, y in loader:
            loss = nn.functional.mse_loss(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step % 50 == 0:
                writer.add_scalar("train_loss", loss.item(), step)
            for name, weight in model.named_parameters():
                writer.add_histogram(name, weight, step)  # the cause
    writer.close()


if __name__ == "__main__":
    main()
