"""A meter object sums a metric that is not detached, so it keeps activations from every step.

phase: memory
"""

from collections import defaultdict

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Meter:
    def __init__(self):
        self.totals = defaultdict(float)

    def update(self, **metrics):
        for name, value in metrics.items():
            self.totals[name] = self.totals[name] + value  # the cause


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 4000))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    samples = TensorDataset(torch.randn(11_520, 256), torch.randint(4000, (11_520,)))
    meter = Meter()
    for features, labels in DataLoader(samples, batch_size=64, shuffle=True):
        log_probabilities = model(features).log_softmax(dim=1)
        loss = nn.functional.nll_loss(log_probabilities, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        meter.update(entropy=-(log_probabilities.exp() * log_probabilities).sum())  # the cause
    print(f"mean entropy: {meter.totals['entropy'].item() / len(samples):.3f}")


if __name__ == "__main__":
    main()
