"""An ordinary training script, with one slow line. Run it as `lightning-prof run examples/train.py`."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

data = TensorDataset(torch.randn(16_384, 256), torch.randint(10, (16_384,)))
loader = DataLoader(data, batch_size=256, shuffle=True)
model = nn.Sequential(nn.Linear(256, 2048), nn.ReLU(), nn.Linear(2048, 10))
optimizer = torch.optim.AdamW(model.parameters(), fused=True)

for epoch in range(8):
    loss_by_class = torch.zeros(10)
    for inputs, labels in loader:
        logits = model(inputs)
        cross_entropy(logits, labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        for row, label in zip(logits.detach(), labels, strict=True):
            loss_by_class[label] += cross_entropy(row, label)
    print(f"epoch {epoch}: class {loss_by_class.argmax()} has the highest loss")
