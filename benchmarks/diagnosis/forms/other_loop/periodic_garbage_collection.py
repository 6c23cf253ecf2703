"""A plain loop forces a full garbage collection every tenth batch.

phase: [hooks, logging]
"""

import gc

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def main():
    torch.manual_seed(0)
    loader = DataLoader(TensorDataset(torch.rand(3200, 784)), 64, shuffle=True)
    encoder = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 32))
    decoder = nn.Sequential(nn.Linear(32, 512), nn.ReLU(), nn.Linear(512, 784))
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=1e-3)
    for epoch in range(3):
        for batch_idx, (x,) in enumerate(loader):
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(decoder(encoder(x)), x)
            loss.backward()
            optimizer.step()
            if batch_idx % 10 == 0:
                gc.collect()  # the cause
                torch.cuda.empty_cache()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
