"""A small job to plant a cause in, and how to tell that a finding names it."""

import inspect

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_prof import ProfilerSuite
from tests.toys import trainer


class Job(pl.LightningModule):
    def __init__(self, extra=None, width=8):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, width), nn.Linear(width, width))
        self.extra = extra

    def training_step(self, batch):
        loss = self.net(batch).square().mean()
        if self.extra is not None:
            self.extra(self)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)


def rows(count):
    return DataLoader([torch.ones(64, 8)] * count, batch_size=None)


def fit(module, data, *callbacks, suite=None, **options):
    suite = suite or ProfilerSuite()
    trainer(suite, *callbacks, **options).fit(module, data)
    assert suite.report.warnings == []
    return suite.report


def marked_line(thing):
    lines, first = inspect.getsourcelines(thing)
    return next(number for number, line in enumerate(lines, first) if "# the cause" in line)


def the_finding(report, kind, thing):
    assert [(one.kind, one.place and one.place.line) for one in report.findings][:1] == [(kind, marked_line(thing))]
    assert [one.place for one in report.findings].count(report.findings[0].place) == 1
    return report.findings[0]
