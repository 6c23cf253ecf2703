"""Before a plain loop starts, every record is looked up in a long list of excluded names.

phase: startup
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset


def main(size=27_000):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 640), nn.SiLU(), nn.Linear(640, 640), nn.SiLU(), nn.Linear(640, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    names = [f"compound-{i:06d}" for i in range(size)]
    reserved = [names[i] for i in torch.randperm(size)[:11_000].tolist()]
    data = TensorDataset(torch.rand(size, 128), torch.randn(size, 1))
    keep = []
    for index, name in enumerate(names):
        if name not in reserved:  # the cause
            keep.append(index)
    for x, y in DataLoader(Subset(data, keep), batch_size=128, shuffle=True):
        loss = nn.functional.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main()
