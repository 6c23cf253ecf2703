"""What the suite and other stack samplers add to a 10 ms step. Run it as `overhead.py --samplers`.

A shared machine drifts by far more than 1%. So a variant and a bare fit each train in a process of their own, on the
same CPU, and take turns of five steps. Each round starts fresh processes.
"""

import contextlib
import io
import multiprocessing
import os
import shutil
import signal
import statistics
import subprocess
import tempfile
import time
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import CSVLogger

from lightning_prof import ProfilerSuite
from lightning_prof.engine import background
from lightning_prof.sampler.thread import Sampler
from lightning_prof.sampler.ticks import Schedule

STEP_S = 0.010
SETTLED = "suite, from 40 s on"
TURN = 5
LAPS = 35
WARMUP_LAPS = 5
QUICK_STEPS = 1500  # they do no work, and take the suite past the early steps on which it reads memory most often
LAPS_A_BLOCK = 10  # 50 steps, with one write to the logger


class TakingTurns(pl.LightningModule):
    def __init__(self, layers, mine, following, quick_steps=0):
        super().__init__()
        self.layer = torch.nn.Linear(256, 256)
        torch.nn.init.eye_(self.layer.weight)  # other weights would shrink the values to denormals, which are slow
        self.layers, self.mine, self.following = layers, mine, following
        self.quick_steps, self.turns, self.began = quick_steps, [], None

    def on_train_start(self):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # this thread's alone; the samplers' have started

    def training_step(self, batch, batch_idx):
        if batch_idx < self.quick_steps:
            return self.layer.bias.sum()
        if batch_idx % TURN == 0:
            if self.began is not None:
                self.turns.append(time.perf_counter() - self.began)
                self.following.release()
            self.mine.acquire()
            self.began = time.perf_counter()
        for _ in range(self.layers):
            batch = self.layer(batch)
        return batch.sum()

    def on_train_end(self):
        self.following.release()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)


@contextlib.contextmanager
def held_at(age_s):
    """Keep the sampler and the background thread at the rates that they have when a run is that old."""
    hurry = Sampler.hurry

    def hold(sampler):
        hurry(sampler)
        real = sampler._schedule
        gap_s = min(max(real.shortest_gap_s, age_s / real.samples_at_full_rate), real.longest_gap_s)
        sampler._schedule = Schedule(gap_s, 1, gap_s, time.perf_counter())

    quick_rounds = (0, 1.0) if age_s else background._QUICK_ROUNDS
    with mock.patch.object(Sampler, "hurry", hold), mock.patch.object(background, "_QUICK_ROUNDS", quick_rounds):
        yield


@contextlib.contextmanager
def py_spy():
    """At its default of 100 samples a second, for each of which it pauses the process."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["py-spy", "record", f"--pid={os.getpid()}", f"--output={folder}/flames.svg"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as spy:
            if not spy.stdout.readline():  # it says when it has begun
                raise RuntimeError("py-spy could not attach to the process")
            yield
            spy.send_signal(signal.SIGINT)
            spy.communicate()


def variants():
    """By name: the Trainer's options, and a context to train in."""
    nothing = contextlib.nullcontext
    found = {
        "bare": lambda: ({}, nothing()),
        "bare again (the method's noise)": lambda: ({}, nothing()),
        "SimpleProfiler": lambda: ({"profiler": "simple"}, nothing()),
        "suite, sample_stacks=False": lambda: ({"callbacks": [ProfilerSuite(sample_stacks=False)]}, nothing()),
        "suite, first 3 s": lambda: ({"callbacks": [ProfilerSuite()]}, held_at(0)),
        SETTLED: lambda: ({"callbacks": [ProfilerSuite()]}, held_at(40)),
    }
    if shutil.which("py-spy"):
        found["py-spy"] = lambda: ({}, py_spy())
    if find_spec("pyinstrument"):
        found["pyinstrument"] = lambda: ({}, import_module("pyinstrument").Profiler())
    return found


def train(make, module, laps):
    options, context = make()
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    batches = torch.utils.data.DataLoader(
        [torch.ones(128, 256)] * (module.quick_steps + laps * TURN + 1), batch_size=None
    )
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()), context:
        trainer = pl.Trainer(accelerator="cpu", max_epochs=1, logger=CSVLogger(folder), **options, **quiet)
        trainer.fit(module, batches)
    return module.turns


def layers_for_a_step():
    layers, cpus = 8, os.sched_getaffinity(0)
    for _ in range(3):
        token = multiprocessing.Semaphore(1)
        turn_s = statistics.median(train(variants()["bare"], TakingTurns(layers, token, token), 20))
        layers = round(layers * STEP_S * TURN / turn_s)
        os.sched_setaffinity(0, cpus)
    return layers


def one_round(names, layers):
    """The seconds of each turn, by variant."""
    forking = multiprocessing.get_context("fork")
    tokens, results = [forking.Semaphore(index == 0) for index in range(len(names))], forking.SimpleQueue()

    def work(index, name):
        module = TakingTurns(layers, tokens[index], tokens[(index + 1) % len(names)], QUICK_STEPS * (SETTLED in names))
        results.put((name, train(variants()[name], module, LAPS)[WARMUP_LAPS:]))

    processes = [forking.Process(target=work, args=entry) for entry in enumerate(names)]
    for process in processes:
        process.start()
    turns = dict(results.get() for _ in processes)
    for process in processes:
        process.join()
    return turns


def added_share(turns, bare):
    """The median over blocks of laps, so that logging counts and a rare hiccup of the machine does not."""
    blocks = [slice(start, start + LAPS_A_BLOCK) for start in range(0, len(bare), LAPS_A_BLOCK)]
    return statistics.median(sum(turns[block]) / sum(bare[block]) for block in blocks) - 1


def print_sampler_overhead(rounds):
    layers, shares, bare = layers_for_a_step(), {name: [] for name in variants() if name != "bare"}, []
    for number in range(rounds):
        for name, values in shares.items():
            turns = one_round(["bare", name] if number % 2 else [name, "bare"], layers)
            values.append(added_share(turns[name], turns["bare"]))
            bare += turns["bare"]
            layers = round(layers * (STEP_S * TURN / statistics.median(turns["bare"])) ** 0.5)  # the machine drifts
    print(f"\nbare step: {1000 * statistics.median(bare) / TURN:.1f} ms\n{'added to a step':36}{'mean':>8}{'error':>8}")
    for name, values in shares.items():
        print(f"{name:36}{statistics.mean(values):8.2%}{statistics.stdev(values) / rounds**0.5:8.2%}")
