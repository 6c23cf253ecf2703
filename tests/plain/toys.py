"""A plain loop's parts, which spend time on the injected clock."""

import torch

from tests.toys import spend


class _SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, value):
        return value.clone()

    @staticmethod
    def backward(context, gradient):
        spend(8)
        return gradient


class Net(torch.nn.Module):
    """Forward takes 4 ms and backward 8."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, batch):
        spend(4)
        return _SlowBackward.apply(self.layer(batch)).square().mean()


class SlowSGD(torch.optim.SGD):
    def step(self, closure=None):
        spend(16)
        return super().step(closure)


STEP_MS = 29


def parts():
    model = Net()
    return model, SlowSGD(model.parameters(), lr=0.1)


def train(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch).backward()
    optimizer.step()


def plain_ms(steps, **changes):
    """What `own_ms` is after so many steps."""
    each = {"data": 1, "forward": 4, "backward": 8, "optimizer": 16}
    times = {f"gradient/{name}": changes.get(name, time * steps) for name, time in each.items()}
    return {path: time for path, time in times.items() if time}


def validation_ms(batches):
    return {"validation/data": batches, "validation/forward": 4 * batches}
