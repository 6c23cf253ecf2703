"""Each step of a plain loop computes the AUROC of every prediction so far, so steps grow slower.

phase: [forward, logging, hooks]
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import BinaryAUROC
from tqdm import tqdm


def main():
    torch.manual_seed(0)
    samples = TensorDataset(torch.randn(8000, 256), torch.randint(2, (8000, 20)))
    model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 20))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    auroc = BinaryAUROC()
    progress = tqdm(DataLoader(samples, batch_size=32))
    for features, tags in progress:
        logits = model(features)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, tags.float())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        auroc.update(logits.detach().sigmoid(), tags)
        progress.set_postfix(auroc=auroc.compute().item())  # the cause


if __name__ == "__main__":
    main()
