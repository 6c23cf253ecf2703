"""What the record of one step's operators adds to a run, for Llamas of several depths."""

import argparse
import contextlib
import io
import statistics
import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import lightning_prof


def seconds_outside_timed_steps(model, is_recorded):
    """Warm-up holds the recorded step, and the profiler's own work holds the reading of it."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    batches = [{"input_ids": torch.zeros(2, 16, dtype=torch.long)}] * 5
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        lightning_prof.profile(model, optimizer, record_operators=is_recorded, dirpath=folder) as run,
    ):
        for batch in run.steps(batches):
            model(**batch, labels=batch["input_ids"]).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    phases = run.report.phases
    return phases["warmup"].total_s + phases["hooks/lightning_prof"].total_s, run.report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    print("| layers | operators | a step | the record adds |\n|--:|--:|--:|--:|")
    for layers in (2, 13, 48, 128):
        sizes = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **sizes))
        added = []
        for _ in range(rounds):
            without_s, _ = seconds_outside_timed_steps(model, False)
            with_s, report = seconds_outside_timed_steps(model, True)
            added.append(with_s - without_s)
        count = f"{report.operators.count:,}" if report.operators else "too many"
        print(f"| {layers} | {count} | {report.steps.p50_s * 1000:.0f} ms | {statistics.median(added):.2f} s |")


if __name__ == "__main__":
    main()
