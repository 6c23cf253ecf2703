"""How often `compare` raises a false alarm, and how often it catches a 15% slowdown, on real repeated runs.

    python benchmarks/gate.py        # run it alone

Each trial makes a base run, its twin, and a run in which every step waits for another 15% of its own duration.
"""

import argparse
import contextlib
import io
import logging
import random
import tempfile
import time
import warnings
from collections import Counter

import lightning.pytorch as pl
import torch

from lightning_prof import ProfilerSuite, compare
from lightning_prof.engine.output import Output


class Model(pl.LightningModule):
    def __init__(self, slowdown):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU(), torch.nn.Linear(256, 256))
        self.slowdown = slowdown
        self.resumed = None

    def training_step(self, batch, batch_idx):
        return self.net(batch).square().mean()

    def on_train_batch_end(self, *_):
        now = time.perf_counter()
        until = now + self.slowdown * (now - (self.resumed or now))
        while time.perf_counter() < until:
            pass
        self.resumed = time.perf_counter()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def run(slowdown, steps):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        suite = ProfilerSuite(dirpath=folder, warmup_steps=10)
        batches = torch.utils.data.DataLoader([torch.randn(64, 256)] * steps, batch_size=None)
        pl.Trainer(accelerator="cpu", max_epochs=1, callbacks=[suite], **quiet).fit(Model(slowdown), batches)
    return suite.report


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--steps", type=int, default=100, help="in a run")
    parser.add_argument("--runs", type=int, default=15, help="reports a side, interleaved")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    Output._save_page = lambda *_: None  # the pages would take longer than the runs, and no one reads them
    slowdowns = {"base": 0.0, "twin": 0.0, "15% slower": 0.15}
    verdicts = {(runs, side): Counter() for runs in sorted({1, arguments.runs}) for side in list(slowdowns)[1:]}
    for trial in range(arguments.trials):
        reports, rng = {side: [] for side in slowdowns}, random.Random(trial)
        for _ in range(arguments.runs):
            for side in rng.sample(list(slowdowns), len(slowdowns)):
                reports[side].append(run(slowdowns[side], arguments.steps))
        for (runs, side), counts in verdicts.items():
            counts[compare(reports["base"][:runs], reports[side][:runs], fail_above=5).verdict] += 1
    print(f"a run: {arguments.steps} steps, {reports['base'][0].wall_s:.1f} s")
    print(f"{'reports a side':16}{'against':12}{'not slower':>12}{'too noisy':>11}{'slower':>8}")
    for (runs, side), counts in verdicts.items():
        print(f"{runs:<16}{side:12}{counts['not_slower']:12}{counts['too_noisy']:11}{counts['slower']:8}")


if __name__ == "__main__":
    main()
