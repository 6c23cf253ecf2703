"""Profiling with no change to the code."""

import sys
from pathlib import Path

import pytest
import pytorch_lightning
from lightning.pytorch import Trainer

from lightning_prof import ProfilerSuite, Report
from lightning_prof.cli.main import main
from lightning_prof.loops.command_options import RUN_OPTIONS
from tests.processes import TORCHRUN, python
from tests.toys import QUIET, Toy, ToyMixin, loader, trainer

SCRIPT = """
import sys
from tests.toys import Toy, loader, trainer

if __name__ == "__main__":
    trainer({callbacks}limit_val_batches=0, {options}).fit(Toy(), loader())
    print("ARGUMENTS", sys.argv[1:])
    sys.exit(7)
"""


@pytest.fixture(autouse=True)
def _process_state_is_restored(monkeypatch):
    for name in ("LIGHTNING_PROF", RUN_OPTIONS):
        monkeypatch.setenv(name, "{}")
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))


def run(*flags, callbacks=""):
    Path("train.py").write_text(SCRIPT.format(callbacks=callbacks, options=""))
    with pytest.raises(SystemExit) as ending:
        main(["run", *flags, "train.py", "--dirpath", "theirs", "-x"])
    assert ending.value.code == 7


def test_arguments_and_exit_status_pass_through(capsys):
    run("--dirpath", "out", "--trace", "--nvtx", "--start-step", "1", "--num-steps", "2")
    assert "ARGUMENTS ['--dirpath', 'theirs', '-x']" in capsys.readouterr().out
    captures = Report.load("out").captures
    assert [(one.tool, one.first_step, one.steps) for one in captures] == [("TraceCapture", 1, 2), ("NVTXWindow", 1, 2)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        "def fail():\n    {}['key']\n\nfail()",
        "def fail(:\n    pass",
        "raise KeyboardInterrupt",
        "import sys, traceback\nsys.excepthook = lambda *error: traceback.print_tb(error[2])\n1 / 0",
    ],
    ids=["an error", "bad syntax", "Ctrl-C", "a hook of its own"],
)
def test_a_scripts_traceback_is_as_under_python(source):
    script = Path("train.py").absolute()
    script.write_text(source)
    bare = python(script, status=None, cold=True)
    watched = python("-m", "lightning_prof", "run", script, status=None, cold=True)
    assert "train.py" in bare.stderr
    assert (watched.returncode, watched.stderr) == (bare.returncode, bare.stderr)


def test_a_script_with_its_own_suite_gets_no_second():
    run("--dirpath", "out", callbacks="__import__('lightning_prof').ProfilerSuite(warmup_steps=1, dirpath='x'), ")
    assert (Report.load("out").steps.warmup, Report.load("out").warnings) == (1, [])


def test_a_trainers_callbacks_are_the_scripts_own_before_and_after_each_call():
    Path("train.py").write_text("""
from lightning.pytorch.callbacks import ModelCheckpoint
from tests.toys import Toy, loader, trainer

fitter = trainer(saving := ModelCheckpoint("saved"), enable_checkpointing=True, limit_val_batches=0)
assert fitter.callbacks == [saving]
fitter.fit(Toy(), loader())
assert fitter.callbacks == [saving]
fitter.test(Toy(), loader(3))
assert fitter.callbacks == [saving]
""")
    fit = Trainer.fit
    assert main(["run", "--dirpath", "out", "train.py"]) == 0
    assert [Report.load(f"out/{name}.json").steps.count for name in ("report", "report-test")] == [10, 3]
    assert Trainer.fit is fit


@pytest.mark.slow
def test_a_program_that_the_script_starts_keeps_its_stdout():
    Path("trial.py").write_text("from tests.toys import *\ntrainer(limit_val_batches=0).fit(Toy(), loader())\nprint(5)")
    Path("sweep.py").write_text(
        "import subprocess, sys\nprint(int(subprocess.check_output([sys.executable, 'trial.py'])))"
    )
    result = python("-m", "lightning_prof", "run", "sweep.py")
    assert (result.stdout, "gradient" in result.stderr) == ("5\n", True)


def test_a_script_with_no_trainer_is_told_so(capsys):
    Path("empty.py").write_text("print('hello')")
    assert main(["run", "empty.py"]) == 0
    assert "empty.py made no Trainer" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"), [(["absent.py"], "absent.py"), (["--epoch", "1", __file__], "--trace")]
)
def test_bad_input(arguments, message, capsys):
    assert main(["run", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("own_suite", [False, True])
def test_the_switch_in_both_namespaces(monkeypatch, own_suite):
    class Legacy(ToyMixin, pytorch_lightning.LightningModule):
        pass

    assert trainer().callbacks == []
    monkeypatch.setenv("LIGHTNING_PROF", "1")
    given = [ProfilerSuite()] if own_suite else []
    for fitter, module in [
        (trainer(*given), Toy()),
        (pytorch_lightning.Trainer(callbacks=list(given), max_epochs=1, **QUIET), Legacy()),
    ]:
        fitter.fit(module, loader(), loader(1))
        assert [callback.report.steps.count for callback in fitter.callbacks] == [10]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_under_ddp(strategy):
    Path("train.py").write_text(SCRIPT.format(callbacks="", options=f"strategy={strategy!r}, devices=2"))
    python("-m", "lightning_prof", "run", "--dirpath", "out", "train.py", status=7)
    assert [rank.steps.count for rank in Report.load("out/report.json").ranks] == [5, 5]
    assert Path("out/report.html").exists()


@pytest.mark.slow
def test_under_torchrun():
    script = SCRIPT.format(callbacks="", options="strategy='ddp', devices=2").replace("exit(7)", "exit(0)")
    Path("train.py").write_text(script)
    python(*TORCHRUN, "train.py", environment={"LIGHTNING_PROF": "1"})
    assert len(Report.load("profile/report.json").ranks) == 2
