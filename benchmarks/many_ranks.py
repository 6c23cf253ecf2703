"""How long the reports of a very large job take to merge, and how large the result is.

The ranks are synthetic: each gets a copy of one real run's report, with its times scaled a little, and one is slow.
"""

import argparse
import io
import random
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import torch

from lightning_prof import Report, profile
from lightning_prof.render.console.report import print_report
from lightning_prof.report.schema import to_json
from lightning_prof.report.times import StepWork

STEPS = 400
SLOW_RANK = 777


def real_report(folder):
    model = torch.nn.TransformerEncoderLayer(64, 4, 256)
    optimizer = torch.optim.AdamW(model.parameters())
    with redirect_stdout(io.StringIO()), profile(model, optimizer, dirpath=folder) as run:
        for batch in run.steps(torch.randn(STEPS, 16, 8, 64)):
            model(batch).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return run.report


def of_rank(report, rank):
    forward_s = report.phases["gradient/forward"].steady_s
    # On a fast machine, the forward pass alone would be too short for a finding.
    extra_s = max(forward_s, 1.0) if rank == SLOW_RANK else random.uniform(-0.01, 0.01) * forward_s
    phases = dict(report.phases)
    for path in ("gradient", "gradient/forward"):
        phases[path] = replace(phases[path], steady_s=phases[path].steady_s + extra_s)
    work = [StepWork(step, report.steps.mean_s + extra_s / STEPS) for step in range(STEPS - 200, STEPS)]
    return replace(report, rank=rank, phases=phases, recent_work=work)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=16_384)
    ranks = parser.parse_args().ranks
    with tempfile.TemporaryDirectory() as folder:
        report = real_report(f"{folder}/real")
        report.system.world_size = ranks
        written = sum(
            Path(folder, f"report-rank{rank}.json").write_bytes(to_json(of_rank(report, rank))) for rank in range(ranks)
        )
        began = time.perf_counter()
        merged = Report.load(folder)
        seconds = time.perf_counter() - began
    with redirect_stdout(io.StringIO()) as printed:
        print_report(merged, None)
    print(printed.getvalue())
    print(f"{ranks:,} reports of {written / ranks / 1e3:.0f} kB were read and merged in {seconds:.1f} s.")
    print(f"The result is {len(to_json(merged)) / 1e6:.2f} MB, and prints {printed.getvalue().count(chr(10))} lines.")


if __name__ == "__main__":
    main()
