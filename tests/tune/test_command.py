"""`lightning-prof tune`, from end to end. The loaders sleep, so workers help however busy the machine is."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from lightning_prof.cli.main import main
from tests.toys import ROOT
from tests.tune.scripts import PLAIN, files, line_of, processes_here, write

SLOW = "time.sleep(0.01); "


@pytest.fixture(autouse=True)
def _trials_import_this_checkout(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)


def tune(capsys):
    assert main(["tune", "--json", "--budget", "250", "--only", "num_workers", "train.py"]) == 0
    printed = capsys.readouterr()
    assert "trial 3: num_workers=" in printed.err
    assert files() == ["train.py"]
    return json.loads(printed.out)


@pytest.mark.slow
def test_workers_are_recommended_for_a_slow_loader(capsys):
    write(PLAIN, rows=10_000, sample=f"{SLOW}return torch.full((4,), index / 100)")
    [change] = tune(capsys)["changes"]
    assert (change["setting"], change["same_weights"]) == ("num_workers", True)
    assert change["place"] == {"file": os.path.abspath("train.py"), "line": line_of("loader ="), "function": "<module>"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sample", "outcome", "reason"),
    [
        ("REPLAY[-1] + torch.randn(4)", "changes_training", "reads REPLAY"),
        ("torch.randn(4) + __import__('numpy').random.rand()", "other_random_numbers", "other random numbers"),
    ],
    ids=["replay", "augmentation"],
)
def test_workers_that_change_training_are_left_out(sample, outcome, reason, capsys):
    write(PLAIN, rows=10_000, sample=f"{SLOW}return {sample}", each_step="REPLAY.append(REPLAY[-1] + 1)")
    result = tune(capsys)
    [entry] = result["left_out"]
    assert (result["changes"], entry["outcome"], entry["same_weights"]) == ([], outcome, False)
    assert reason in entry["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_no_process_outlives_the_command(number, tmp_path_factory, monkeypatch):
    signs, temporary = tmp_path_factory.mktemp("signs"), tmp_path_factory.mktemp("tmp")
    monkeypatch.setenv("HF_HUB_CACHE", str(signs))  # a trial's writes reach no other folder
    monkeypatch.setenv("TMPDIR", str(temporary))
    write(PLAIN, loader="num_workers=2", each_step=f"os.system('touch {signs}/training'); time.sleep(600)")
    earlier = set(processes_here())
    command = [sys.executable, "-m", "lightning_prof", "tune", "--json", "train.py"]
    # A shell leaves SIGINT ignored in what it starts in the background.
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as tuner:
        while not (signs / "training").exists():
            assert tuner.poll() is None
            time.sleep(0.1)
        started = set(processes_here()) - earlier
        tuner.send_signal(number)
        printed, _ = tuner.communicate(timeout=60)
    assert len(started) >= 4
    if number == signal.SIGKILL:
        psutil.wait_procs(started, timeout=60)
    else:
        assert (tuner.returncode, json.loads(printed)["verdict"]) == (130, "unfinished")
        assert os.listdir(temporary) == []
    assert set(processes_here()) <= earlier


def test_a_script_that_fails_has_its_own_error_shown(capsys):
    Path("train.py").write_text("import sys\nraise KeyError(sys.argv[1:])")
    assert main(["tune", "--json", "train.py", "--budget", "[red]"]) == 2
    printed = capsys.readouterr()
    assert printed.out == ""
    assert 'train.py", line 2' in printed.err
    assert printed.err.endswith("train.py cannot be tuned as it is. KeyError: ['--budget', '[red]']\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "absent.py is not a file"),
        (["-m", "absent"], "No module named absent"),
        (["--budget", "nan", "train.py"], "--budget is nan"),
        (["--only", "num_worker", "train.py"], "Did you mean 'num_workers'"),
        (["--budget", "0.2", "train.py"], "Raise --budget"),
    ],
)
def test_bad_input(arguments, message, capsys):
    Path("train.py").write_text("import time\ntime.sleep(600)")
    assert main(["tune", *arguments]) == 2
    assert message in capsys.readouterr().err
