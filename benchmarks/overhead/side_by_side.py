"""What each profiler adds to a whole program, at each age of the run. See README.md for the method."""

import argparse
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import psutil
from turns import TURN_S, Turns, family_of

HERE = Path(__file__).resolve().parent
STEP_S = 0.010
AGES_S = {"first 5 s": (0, 5), "5 to 30 s": (5, 30), "from 30 s": (30, None)}
# Each program's file and arguments. LAYERS stands for as many as make a step take 10 ms here.
PROGRAMS = {
    "trainer": ["trainer.py", "LAYERS"],
    "plain": ["plain.py", "LAYERS"],
    "ppo": ["ppo.py", "4"],
    "small_ppo": ["ppo.py", "1"],
    "dqn": ["dqn.py"],
    "simulator": ["simulator.py"],
}
TOOLS = (
    "bare",
    "lightning_prof",
    "time_every_step",
    "counts_only",
    "floor",
    "floor_with_stacks",
    "SimpleProfiler",
    "py-spy",
    "TraceML",
)
ONLY_WITH_A_TRAINER = ("SimpleProfiler", "TraceML")
LOOPBACK = ["--aggregator-host=127.0.0.1", "--aggregator-bind-host=127.0.0.1", "--master-addr=127.0.0.1"]


def layers_for_a_step():
    import torch

    torch.set_num_threads(1)
    layer, tried = torch.nn.Linear(256, 256), 12
    torch.nn.init.eye_(layer.weight)
    model, inputs = torch.nn.Sequential(*[layer] * tried), torch.ones(128, 256)
    step_s = statistics.median(timeit.repeat(lambda: model(inputs).sum().backward(), number=1, repeat=100))
    return round(tried * STEP_S / step_s)


def command_of(tool, script, arguments):
    profiling = [sys.executable, "-m", "lightning_prof", "run", "--dirpath", "profile"]
    commands = {
        "bare": [sys.executable, script, *arguments],
        "lightning_prof": [*profiling, script, *arguments],
        "time_every_step": [*profiling, "--time-every-step", script, *arguments],
        "counts_only": [sys.executable, HERE / "floor.py", "--counts-only", script, *arguments],
        "floor": [sys.executable, HERE / "floor.py", script, *arguments],
        "floor_with_stacks": [sys.executable, HERE / "floor.py", "--stacks", script, *arguments],
        "SimpleProfiler": [sys.executable, script, *arguments, "simple"],
        "py-spy": ["py-spy", "record", "--output=flames.svg", "--", sys.executable, script, *arguments],
        "TraceML": ["traceml", "run", "--logs-dir=traceml", *LOOPBACK, script, "--args", *arguments],
    }
    return commands[tool]


def launch(tool, program, folder):
    folder.mkdir()
    script, *arguments = program
    shutil.copy(HERE / "programs" / script, folder)
    shutil.copy(HERE / "pace.py", folder)
    with open(folder / "output.txt", "w") as output:
        return subprocess.Popen(
            command_of(tool, script, arguments),
            cwd=folder,
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )


def kill(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def wait_for(name, folders, processes, meanwhile):
    while not all((folder / name).exists() for folder in folders):
        for folder, process in zip(folders, processes, strict=True):
            if process.poll() is not None and not (folder / name).exists():
                sys.exit((folder / "output.txt").read_text())
        meanwhile()
        time.sleep(TURN_S)


def one_round(tool, program):
    """The clock readings of a bare run and of the tool's, and the `overhead_share` of our own report."""
    turns = Turns()
    with tempfile.TemporaryDirectory() as root, ExitStack() as running:
        folders = [Path(root, "bare"), Path(root, "tool")]
        processes = [launch("bare", program, folders[0]), launch(tool, program, folders[1])]
        for process in processes:
            running.callback(kill, process)
        wait_for("ready", folders, processes, lambda: None)
        families = [family_of(psutil.Process(process.pid)) for process in processes]
        Path(root, "go").touch()
        wait_for("pace.json", folders, processes, lambda: turns.swap(families))
        processes[1].wait()
        readings = [json.loads((folder / "pace.json").read_text()) for folder in folders]
        report = folders[1] / "profile/report.json"
        return *readings, json.loads(report.read_text()).get("overhead_share") if report.exists() else None


def added_share(bare, other, ages_s):
    """Both programs' work is counted over the same seconds, so a drift of the machine's speed falls on both."""
    began, ended = max(bare[0], other[0]), min(bare[-1], other[-1])
    window = [began + ages_s[0], ended if ages_s[1] is None else min(began + ages_s[1], ended)]
    done = [np.diff(np.interp(window, readings, range(len(readings))))[0] for readings in (bare, other)]
    return done[0] / done[1] - 1


def with_error(shares):
    """The mean and its standard error, from runs in fresh processes."""
    if len(shares) == 1:
        return f"{shares[0]:.1%}"
    return f"{100 * statistics.mean(shares):.1f} ± {statistics.stdev(shares) / len(shares) ** 0.5:.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=["lightning_prof"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=45)
    arguments = parser.parse_args()
    layers = str(layers_for_a_step())
    ages = {name: ages_s for name, ages_s in AGES_S.items() if ages_s[0] < arguments.seconds}
    print(f"| program | tool | {' | '.join(ages)} | whole run | `overhead_share` |")
    print("|---|---|" + "--:|" * (len(ages) + 2))
    for name in arguments.programs:
        script, *rest = [layers if word == "LAYERS" else word for word in PROGRAMS[name]]
        tools = [tool for tool in arguments.tools if script == "trainer.py" or tool not in ONLY_WITH_A_TRAINER]
        rounds = {tool: [] for tool in tools}
        for _ in range(arguments.rounds):
            for tool in tools:
                rounds[tool].append(one_round(tool, [script, str(arguments.seconds), *rest]))
        for tool, results in rounds.items():
            cells = []
            for ages_s in (*ages.values(), (0, None)):
                cells.append(with_error([added_share(bare, other, ages_s) for bare, other, _ in results]))
            estimates = [estimate for _, _, estimate in results if estimate is not None]
            cells.append(f"{statistics.mean(estimates):.1%}" if estimates else "")
            print(f"| {name} | {tool} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
