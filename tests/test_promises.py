"""A fault at any call into a collector changes no weight, loses no report and leaves nothing wrapped."""

import gc
import random
import sys
import threading
from collections import Counter
from zlib import crc32

import psutil
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

import lightning_prof
from lightning_prof import CallGraph, NVTXWindow, ProfilerSuite, Report, TraceCapture
from lightning_prof.collectors.base import Collector, Dispatcher
from tests.plain.test_profile import torch_state
from tests.toys import Rows, Toy, assert_sound, profiler_warnings, trainer, weights

pytestmark = [pytest.mark.slow, pytest.mark.real_sampler, pytest.mark.usefixtures("clock")]
EVENTS = [name for name, value in vars(Collector).items() if callable(value) and name != "give_up"]
OPTIONS = {"count_flops": True, "measure_phases": True, "snapshot": True, "methods": {"loss": "loss"}}


class Noisy(Toy):
    def __init__(self):
        super().__init__()
        self.layer = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())

    def forward(self, batch):
        return self.loss(batch * random.random())

    def training_step(self, batch, batch_idx):
        return self(batch)


def captures():
    return [TraceCapture(start_step=3, num_steps=2), NVTXWindow(start_step=4), CallGraph(start_step=9, num_steps=2)]


def batches():
    return DataLoader(Rows(24), 4, shuffle=True)


def in_a_trainer(module, profiled, each_step):
    module.on_train_batch_end = lambda *_: each_step()
    callbacks = [ProfilerSuite(dirpath="out", **OPTIONS), *captures()] if profiled else []
    fitter = trainer(*callbacks, max_epochs=2, limit_val_batches=0, logger=CSVLogger("logs"), log_every_n_steps=4)
    fitter.fit(module, batches())
    del module.on_train_batch_end
    return [module, fitter, fitter.strategy, fitter.fit_loop, fitter.fit_loop.epoch_loop, fitter.logger]


def in_a_plain_loop(module, profiled, each_step):
    optimizer, logger = module.configure_optimizers(), CSVLogger("logs")
    options = {"callbacks": captures(), "loggers": [logger], "log_every_n_steps": 4, "dirpath": "out", **OPTIONS}
    with lightning_prof.profile(module, optimizer, **options) if profiled else torch.enable_grad():
        for _ in range(2):
            for batch in batches():
                optimizer.zero_grad()
                module(batch).backward()
                optimizer.step()
                each_step()
    return [module, optimizer, logger]


def process_state():
    hooks = sys.getprofile(), list(gc.callbacks), torch.autograd.profiler._enable_profiler
    modes = torch._C._len_torch_dispatch_stack(), torch._C._autograd._profiler_enabled(), torch.is_grad_enabled()
    return torch_state(), hooks, modes, psutil.Process().num_fds()


@pytest.mark.parametrize("loop", [in_a_trainer, in_a_plain_loop])
def test_a_fault_at_each_call_into_each_collector(loop, monkeypatch):
    """Each call fails before its work in one kind of loop, and after it in the other."""
    connect, rng, calls, dispatchers = Dispatcher.connect, random.Random(0), Counter(), []
    fault = None

    def faulty(collector, event):
        method, key = getattr(collector, event), (type(collector).__name__, event)

        def wrapped(*args):
            if threading.current_thread() is not threading.main_thread():
                return method(*args)
            calls[key] += 1
            is_due = fault is not None and fault[:2] == (key, calls[key])
            result = None if is_due and fault[2] == "before" else method(*args)
            if is_due:
                raise RuntimeError("a planted fault")
            return result

        return wrapped

    def connect_faulty(dispatcher, collectors):
        for collector in collectors:
            vars(collector).update({event: faulty(collector, event) for event in EVENTS})
        dispatchers[:] = [dispatcher]
        connect(dispatcher, collectors)

    def fit(profiled=True):
        calls.clear()
        random.seed(0)
        # The background's calls are made from here too, so that they come in every run.
        owners = loop(module := Noisy(), profiled, lambda: profiled and dispatchers[0].notify("in_background"))
        wrapped = [name for owner in owners for name in vars(owner) if callable(getattr(type(owner), name, None))]
        return weights(module).tolist(), random.random(), torch.rand(1).item(), wrapped

    monkeypatch.setattr(Dispatcher, "connect", connect_faulty)
    bare = fit(profiled=False)
    assert (fit(), Report.load("out").warnings) == (bare, [])
    before, all_calls, problems = process_state(), dict(calls), []
    assert len(all_calls) > 60
    for key, count in all_calls.items():
        is_before = (crc32(repr(key).encode()) % 2 == 0) == (loop is in_a_trainer)
        # A `stop` that never ran could release nothing.
        fault = (key, rng.randint(1, count), "before" if is_before and key[1] != "stop" else "after")
        with profiler_warnings() as messages:
            result = fit()
        report = Report.load("out")
        assert_sound(report)
        is_one_warning = len(messages) == 1 and "a planted fault" in messages[0]
        outcome = (result == bare, process_state() == before, report.status, report.steps.count, is_one_warning)
        if outcome != (True, True, "finished", 12, True):
            problems.append((fault, outcome, messages))
    assert problems == [], "\n".join(map(str, problems))
