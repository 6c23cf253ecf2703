"""Judges `lightning-prof tune` against a full search, by editing each case as it says and timing the whole script."""

import argparse
import ast
import itertools
import json
import multiprocessing
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace

from cases import FITTED, HERE, SCRIPT, fresh_folder, load_cases

from lightning_prof.tune.settings import NAMES, NUMERIC

WORKERS = {"num_workers": [0, 1, 2, 4, 8, 16]}
THREADS = {"torch_threads": [1, 2]}
# The cases that a setting can cure or ease, with the values that the full search combines.
GRIDS = {
    "allocation_tracing": {"tracemalloc": [False], "num_workers": [0, 1, 2], **THREADS},
    "anomaly_detection": {"detect_anomaly": [False], "num_workers": [0, 1, 2], **THREADS},
    "too_many_threads": {"torch_threads": [1, 2, 4], "num_workers": [0, 1, 2]},
    "worker_restarts": {"num_workers": [0, 1, 2, 4], "persistent_workers": [False, True], **THREADS},
    "remote_reads_in_workers": WORKERS | THREADS,
    "collate_in_worker": {"num_workers": [0, 1, 2, 4], **THREADS},
}


class Edit(ast.NodeTransformer):
    """Makes changes in the source. Where `lines` has a setting's line, only a call on that line is changed."""

    def __init__(self, changes, lines):
        self.changes, self.lines = changes, lines

    def applies(self, setting, node):
        return setting in self.changes and self.lines.get(setting, node.lineno) == node.lineno

    def visit_Call(self, node):
        self.generic_visit(node)
        name = ast.unparse(node.func)
        if name == "tracemalloc.start" and self.applies("tracemalloc", node):
            return ast.Constant(None)
        if name == "torch.set_num_threads" and self.applies("torch_threads", node):
            node.args = [ast.Constant(self.changes["torch_threads"])]
        options = {
            "DataLoader": ("num_workers", "persistent_workers", "prefetch_factor"),
            "Trainer": ("detect_anomaly", "log_every_n_steps", "enable_progress_bar"),
        }
        for setting in options.get(name.rpartition(".")[2], ()):
            if self.applies(setting, node):
                others = [keyword for keyword in node.keywords if keyword.arg != setting]
                node.keywords = [*others, ast.keyword(setting, ast.Constant(self.changes[setting]))]
        return node


def edited(case, changes, lines=None):
    source = ast.unparse(Edit(changes, lines or {}).visit(ast.parse(case.source)))
    if "torch_threads" in changes and "set_num_threads" not in source:
        source = f"import torch\ntorch.set_num_threads({changes['torch_threads']})\n{source}"
    return replace(case, source=source)


def run_script(folder, times):
    os.chdir(folder)
    with tempfile.TemporaryFile() as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    multiprocessing.set_start_method("fork", force=True)
    began = time.perf_counter()
    runpy.run_path(SCRIPT, run_name="__main__")
    times.put(time.perf_counter() - began)


def seconds_of(case):
    """With no profiler, and with the imports already done."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["lightning.pytorch", "torch._dynamo"])
    with fresh_folder(case) as folder:
        process = context.Process(target=run_script, args=(folder, times := context.SimpleQueue()))
        process.start()
        process.join()
    if process.exitcode:
        raise RuntimeError(f"{case.name} failed:\n{case.source}")
    return times.get()


def medians(variants, repeats):
    times = [[] for _ in variants]
    for repeat in range(repeats):
        for index in range(len(variants))[:: -1 if repeat % 2 else 1]:
            times[index].append(seconds_of(variants[index]))
    return [statistics.median(one) for one in times]


def tune(case, budget):
    """The edited case, the changes, and the whole result. Of the numeric changes, only threads are tried."""
    only = [word for name in NAMES if name not in NUMERIC for word in ("--only", name)]
    command = [sys.executable, "-m", "lightning_prof", "tune", "--json", "--budget", str(budget), *only, SCRIPT]
    paths = os.pathsep.join(filter(None, (str(HERE.parents[1]), os.environ.get("PYTHONPATH"))))
    with fresh_folder(case) as folder:
        printed = subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": paths}, capture_output=True)
    if printed.returncode:
        raise RuntimeError(printed.stderr.decode())
    result = json.loads(printed.stdout)
    faster = [*result["changes"], *result["numeric_changes"]]
    changes = {one["setting"]: one["value"] for one in faster}
    lines = {one["setting"]: one["place"]["line"] for one in faster if one["place"]}
    print(case.name, json.dumps(result), file=sys.stderr)
    return edited(case, changes, lines), changes, result


def full_search(case):
    grid = GRIDS[case.name]
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    possible = [point for point in points if point["num_workers"] or not point.get("persistent_workers")]
    return min(possible, key=lambda point: seconds_of(edited(case, point)))


def listed(changes):
    return ", ".join(f"{name}={value}" for name, value in changes.items()) or "nothing"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", help="the names of cases")
    parser.add_argument("--budget", type=float, default=300)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    cases = [case for case in load_cases(FITTED) if case.name in GRIDS or case.is_control]
    print("| case | recommended | took | claimed gain | measured again | the search's best | above it | for its twin |")
    print("|---|---|--:|--:|--:|---|--:|---|")
    for case in cases:
        if arguments.only and case.name not in arguments.only:
            continue
        tuned, changes, result = tune(case, arguments.budget)
        row = [case.name, listed(changes), f"{result['seconds']:.0f} s", "", "", "", "", ""]
        best = full_search(case) if case.name in GRIDS else {}
        if changes or best:
            variants = [case, tuned, *([edited(case, best)] if best else [])]
            as_it_is, with_changes, *with_best = medians(variants, arguments.repeats)
            row[5:7] = (listed(best), f"{with_changes / with_best[0] - 1:+.0%}") if best else ("", "")
        if changes:
            claims = filter(None, (result["together"], *result["numeric_changes"]))
            row[3] = " and ".join(f"{claim['gain_percent']:.0f}%" for claim in claims) or "not settled"
            row[4], row[7] = f"{1 - with_changes / as_it_is:.0%}", listed(tune(tuned, arguments.budget)[1])
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
