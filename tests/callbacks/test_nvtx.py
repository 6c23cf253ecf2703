"""Real NVTX calls, seen by a recorder that NVTX injects and by Nsight Systems itself."""

import os
import shlex
import shutil
import sqlite3
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import torch

from lightning_prof import NVTXWindow
from tests.processes import run_script
from tests.toys import ROOT, Toy, profile

SCRIPT = """
    import sys, threading, torch, nvtx
    from lightning_prof import NVTXWindow, ProfilerSuite, phase
    from tests.toys import Rows, Toy, loader, trainer

    class Marked(Toy):
        def setup(self, stage):
            with phase("build"):
                pass

        def training_step(self, batch, batch_idx):
            with phase("loss"):
                assert batch_idx != self.fail_at
                return self.loss(batch)

    class MarkedRows(Rows):
        @phase("decode")
        def __getitem__(self, index):
            return super().__getitem__(index)

    for case in sys.argv[1:]:
        nvtx.mark(case)
        module, train = Marked(), loader(6)
        module.fail_at = 3 if case == "error" else None
        windows = {"whole": {"start_step": -1, "num_steps": -1}}
        windows["repeat"] = {"start_step": 0, "num_steps": 1, "every_n_steps": 3}
        callbacks = [NVTXWindow(**windows.get(case, {"start_step": 2, "num_steps": 2}))]
        if case == "workers":
            callbacks, train = [], torch.utils.data.DataLoader(MarkedRows(4), batch_size=2, num_workers=1)
            thread = threading.Thread(target=phase("thread")(phase("inner")(int)))
            thread.start()
            thread.join()
        try:
            trainer(*callbacks, limit_val_batches=0).fit(module, train)
        except AssertionError:
            pass
"""


def recorded(*cases, **environment):
    """For each case, its calls as (event, name, payload)."""
    source = Path(__file__).with_name("nvtx_recorder.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", "recorder.so"], check=True)
    injection = {"NVTX_INJECTION64_PATH": os.path.abspath("recorder.so"), "NVTX_LOG": "calls.tsv"}
    run_script(SCRIPT, *cases, environment=injection | environment, cold=bool(environment))
    calls = {}
    for line in Path("calls.tsv").read_text().splitlines():
        event, domain, name, payload = line.split("\t")
        assert domain == "-"
        if event == "mark":
            current = calls[name] = []
        else:
            current.append((event, name, int(payload)))
    for made in calls.values():
        events = [event for event, _, _ in made]
        assert (events.count("push"), events.count("start")) == (events.count("pop"), events.count("end"))
    return calls


def payloads(calls, name):
    return [payload for event, pushed, payload in calls if (event, pushed) == ("push", name)]


@pytest.mark.slow
def test_ranges_of_a_window():
    calls = recorded("window", "whole", "repeat", "error")
    for made in calls.values():
        assert (made[0][:2], made[-1][0]) == (("start", "lightning_prof_capture"), "end")
    assert calls["window"][1] == ("push", "gradient/data", 2)
    for name in (
        "gradient/data",
        "gradient/forward",
        "gradient/forward/loss",
        "gradient/backward",
        "gradient/optimizer",
    ):
        assert payloads(calls["window"], name) == [2, 3]
    assert len(payloads(calls["whole"], "build")) == 1
    assert payloads(calls["whole"], "gradient/forward") == list(range(6))
    assert payloads(calls["repeat"], "gradient/forward") == [0, 3]
    assert payloads(calls["error"], "gradient/backward") == [2]


@pytest.mark.slow
def test_the_switch_turns_ranges_on_everywhere():
    calls = recorded("workers", "window", LIGHTNING_PROF_NVTX="1")
    assert [len(payloads(calls["workers"], name)) for name in ("decode", "loss", "thread", "thread/inner")] == [
        4,
        2,
        1,
        1,
    ]
    assert payloads(calls["window"], "gradient/forward") == list(range(6))


@pytest.mark.slow
def test_the_switch_turns_all_ranges_off():
    assert recorded("window", LIGHTNING_PROF_NVTX="0") == {"window": []}


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("nsys") is None, reason="Nsight Systems is not on PATH")
def test_the_printed_command_records_the_window_in_nsight_systems():
    [line] = [line for line in run_script(SCRIPT, "window").stdout.splitlines() if line.startswith("nsys profile")]
    command = shlex.split(line)
    command[2:2] = ["--sample=none", "--cpuctxsw=none", "--export=sqlite", "--output=out"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240, check=True)
    assert "nsys profile" not in result.stdout
    assert "fit finished" in result.stdout
    query = "SELECT int64Value FROM NVTX_EVENTS JOIN StringIds ON textId = id WHERE value = ? ORDER BY start"
    with closing(sqlite3.connect("out.sqlite")) as database:
        assert database.execute(query, ["gradient/forward/loss"]).fetchall() == [(2,), (3,)]


def test_it_prints_the_command_and_leaves_the_steps_timed(clock, capsys):
    report = profile(Toy(), NVTXWindow(start_step=0, every_n_steps=5))
    assert "--nvtx-capture=lightning_prof_capture --capture-range-end=repeat" in capsys.readouterr().out
    assert report.steps.timed == 10


def test_on_cuda_it_starts_the_profiler_and_can_emit_autograd_ranges(cuda, monkeypatch):
    @contextmanager
    def emit_nvtx():
        cuda.profiler_calls.append("emit")
        yield
        cuda.profiler_calls.append("emitted")

    monkeypatch.setattr(torch.autograd.profiler, "emit_nvtx", emit_nvtx)
    report = profile(Toy(), NVTXWindow(autograd_ranges=True))
    assert (cuda.profiler_calls, report.steps.captured) == (["start", "emit", "emitted", "stop"], 3)
