"""The recorder, driven directly: cost a step, memory, report size and percentiles at 100,000 and 1,000,000 steps.

python benchmarks/long_run.py
"""

import pickle
import time

import numpy as np

from lightning_prof._errors import Guard
from lightning_prof.collectors.times import summarize
from lightning_prof.recording.ledger import Span
from lightning_prof.recording.marks import Mark, this_thread
from lightning_prof.recording.recorder import Recorder
from lightning_prof.report.schema import to_json

PARTS = [Mark(f"gradient/{name}", automatic=True) for name in ("data", "transfer", "forward", "backward", "optimizer")]
DURATIONS = np.random.default_rng(0).lognormal(-4, 0.5, 1_000_000)
CHUNK, TRIES = 1000, 25


class Run:
    def __init__(self):
        self.now, self.steps = 0.0, 0
        self.recorder = Recorder(lambda: self.now, Guard())

    def advance(self, count):
        """Take so many steps, and return the microseconds for each."""
        began, recorder = time.perf_counter(), self.recorder
        this_thread.recorder = recorder
        for step, seconds in enumerate(DURATIONS[self.steps : self.steps + count].tolist(), self.steps):
            for part in PARTS:
                with part:
                    self.now += seconds / len(PARTS)
            recorder.cut(Span(step, step, step // 100, completes_epoch=step % 100 == 99, samples=32))
        self.steps += count
        return (time.perf_counter() - began) / count * 1e6


def main():
    runs = [Run(), Run()]
    for run, length in zip(runs, (100_000, 1_000_000), strict=True):
        run.advance(length - TRIES * CHUNK)
    costs = np.min([[run.advance(CHUNK) for run in runs] for _ in range(TRIES)], axis=0)  # in turn, as speed drifts
    print(f"{'steps':>10}{'µs a step':>11}{'state, kB':>11}{'report, kB':>12}{'worst percentile error':>24}")
    for run, cost in zip(runs, costs, strict=True):
        report = summarize(run.recorder, None, running=True)
        measured = np.array([report.steps.p50_s, report.steps.p90_s, report.steps.p99_s])
        error = np.abs(measured / np.percentile(DURATIONS[: run.steps], [50, 90, 99]) - 1).max()
        state = len(pickle.dumps(run.recorder.ledger)) / 1000
        print(f"{run.steps:10,}{cost:11.1f}{state:11.0f}{len(to_json(report)) / 1000:12.0f}{error:24.2%}")


if __name__ == "__main__":
    main()
