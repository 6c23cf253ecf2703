"""`lightning-prof run` on scripts that have no Trainer."""

import sys
import textwrap
from pathlib import Path

import pytest

from lightning_prof import Report
from lightning_prof.cli.main import main
from lightning_prof.loops.command_options import RUN_OPTIONS
from tests.plain.test_profile import torch_state
from tests.plain.toys import plain_ms, validation_ms
from tests.processes import TORCHRUN, python
from tests.toys import ROOT, assert_sound, own_ms

PLAIN = """
import torch
from tests.plain.toys import parts, train
from tests.toys import loader, spend

next(iter(loader()))
model, optimizer = parts()
spend(5000)
for epoch in range(2):
    for batch in loader():
        train(model, optimizer, batch)
    with torch.no_grad():
        for batch in loader(3):
            model(batch)
"""
AGENT = """
from tests.toys import spend

class Agent:
    def collect(self):
        spend(100)

    @staticmethod
    def relabel():
        spend(7)

def evaluate():
    spend(30)
"""
LEARN = """
import torch
from tests.plain.toys import parts, train

model, optimizer = parts()
for iteration in range(3):
    Agent().collect()
    Agent.relabel()
    for _ in range(4):
        train(model, optimizer, torch.ones(2, 4))
    evaluate()
"""


@pytest.fixture(autouse=True)
def _process_state_is_restored(monkeypatch, clock):
    for name in ("LIGHTNING_PROF", RUN_OPTIONS):
        monkeypatch.setenv(name, "")  # so that it is put back after `run` has set it
        monkeypatch.delenv(name)
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = torch_state()
    yield
    assert torch_state() == before
    for name in [name for name in sys.modules if name.partition(".")[0] == "mine"]:
        del sys.modules[name]


def write(**files):
    for name, source in files.items():
        path = Path(*name.split("_")).with_suffix(".py")
        path.parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(source))


def run(source, *flags):
    write(train=source)
    assert main(["run", *flags, "train.py"]) == 0
    report = Report.load("profile")
    assert_sound(report)
    assert report.warnings == []
    return report


def test_a_plain_script():
    report = run(PLAIN)
    assert own_ms(report) == plain_ms(17) | validation_ms(6) | {"warmup": 87}
    assert (report.steps.count, report.steps.samples_per_step, report.iterations.count) == (20, 2, 2)
    assert (report.system.module, report.system.parameters, report.system.trainable_parameters) == ("Net", 5, 5)


def test_a_script_that_fails():
    with pytest.raises(ZeroDivisionError):
        run(PLAIN.replace("model(batch)", "1 / 0"))
    report = Report.load("profile")
    assert (report.status, report.steps.count, report.error.phase) == ("failed", 10, "validation/forward")


def test_a_script_that_updates_by_hand():
    script = """
        import torch
        weight = torch.ones(4, requires_grad=True)
        for _ in range(10):
            weight.square().sum().backward()
            weight.data -= 0.01 * weight.grad
    """
    assert run(script).steps.count == 10


def test_a_script_that_takes_no_step_is_told_so_and_moves_no_report(capsys):
    earlier = run(PLAIN)
    assert run(PLAIN.replace("train(model, optimizer, batch)", "model(batch)")) == earlier
    assert "train.py made no Trainer and took no training step" in capsys.readouterr().err


def test_a_script_with_a_trainer_gives_one_report_for_each_fit(capsys):
    fits = (
        "from tests.toys import Toy, trainer\nfor _ in range(2): trainer(limit_val_batches=0).fit(Toy(), loader(5))\n"
    )
    assert run(PLAIN + fits + PLAIN).steps.count == 5
    assert [path.name for path in Path("profile/previous").iterdir()] == ["1"]
    assert (Report.load("profile/previous/1").steps.count, capsys.readouterr().out.count("lightning_prof: fit")) == (
        5,
        2,
    )


def test_a_script_with_its_own_profile_gets_the_commands_options(capsys):
    write(train="from tests.plain.test_profile import fitted\nfitted(dirpath='mine', warmup_steps=1)")
    assert main(["run", "--dirpath", "out", "--call-graph", "train.py"]) == 0
    report = Report.load("out")
    assert (report.steps.warmup, [one.tool for one in report.captures], Path("mine").exists()) == (
        1,
        ["CallGraph"],
        False,
    )
    assert capsys.readouterr().out.count("lightning_prof: fit") == 1


@pytest.mark.parametrize("home", ["mine.agents.", "train.", "__main__.", ""])
def test_marks_by_name(home):
    write(mine_agents=AGENT)
    marks = {"Agent.collect": "rollout", "Agent.relabel": "rollout/relabel", "evaluate": "validation"}
    flags = [f"--mark={home}{name}={label}" for name, label in marks.items()]
    report = run(("from mine.agents import Agent, evaluate" if "mine" in home else AGENT) + LEARN, *flags)
    marked = {"rollout": 300, "rollout/relabel": 21, "validation": 90}
    assert own_ms(report) == plain_ms(9, data=0) | marked | {"warmup": 80, "other": 4}
    assert "mine" not in home or not hasattr(sys.modules["mine.agents"].Agent.collect, "__wrapped__")


def test_a_marked_function_of_the_script_keeps_its_identity_and_decorators():
    script = """
        import functools, pickle
        from tests.toys import spend

        def collate(): pass
        kept = collate

        @functools.cache
        def load(shard):
            spend(50)
    """
    loop = PLAIN.replace(
        "    with torch.no_grad", "    load(0), load.cache_clear(), pickle.dumps(kept)\n    with torch.no_grad"
    )
    report = run(textwrap.dedent(script) + loop, "--mark", "collate=collate", "--mark", "load=load")
    assert {path: phase.calls for path, phase in report.phases.items() if "load" in path} == {"other/load": 2}


def test_marks_reach_a_trainer():
    script = "from tests.toys import Toy, loader, trainer\ntrainer(limit_val_batches=0).fit(Toy(), loader())"
    assert own_ms(run(script, "--mark", "tests.toys.Toy.loss=loss"))["gradient/forward/loss"] == 28


@pytest.mark.parametrize(
    ("mark", "message"),
    [
        ("mine.agents.Agent.colect=rollout", "mine.agents.Agent has no 'colect'. Did you mean 'collect'?"),
        ("mine.agents.Agnet.collect=rollout", "Did you mean 'Agent'?"),
        ("mine.agent.Agent.collect=rollout", "Did you mean 'agents'?"),
        ("mien.agents.Agent.collect=rollout", "there is no module 'mien'."),
        ("mine.agents.Agent=rollout", "Name one of its own: collect, relabel."),
        ("train.evaluat=validation", "Did you mean 'evaluate'?"),
        ("Agent.colect=rollout", "Did you mean 'Agent.collect'"),
        ("mine.agents.Agent.collect", "NAME=PHASE"),
        ("mine..x=rollout", "mine has no ''"),
    ],
)
def test_a_mark_that_is_not_found(mark, message, capsys):
    write(mine_agents=AGENT, train=AGENT + "raise AssertionError")
    assert main(["run", "--mark", mark, "train.py"]) == 2
    assert message in capsys.readouterr().err


def test_a_module(capsys):
    write(mine_train=PLAIN + "import sys; print(__name__, sys.argv[1:])")
    Path("mine/__main__.py").write_text("import mine.train")
    for name, seen in (("mine.train", "__main__"), ("mine", "mine.train")):
        assert main(["run", "--dirpath", name + "-out", "-m", name, "-m", "--trace"]) == 0
        assert (Report.load(name + "-out").steps.count, f"{seen} ['-m', '--trace']" in capsys.readouterr().out) == (
            20,
            True,
        )
    assert main(["run", "-m", "mine.trian"]) == 2
    assert "Did you mean 'train'?" in capsys.readouterr().err
    assert main(["run", "-m", "absent.train"]) == 2
    assert "there is no module 'absent'" in capsys.readouterr().err


@pytest.mark.parametrize("script", [PLAIN, "from tests.toys import *\ntrainer().fit(Toy(), loader(), loader(1))"])
def test_callbacks_from_configs(script):
    Path("suite.yaml").write_text(
        "trainer: {callbacks+: [{class_path: ProfilerSuite, init_args: {count_flops: 'true', tokens_fn: torch.numel}}]}"
    )
    report = run(script, "--config", "suite.yaml", "--config", str(ROOT / "configs/trace.yaml"))
    assert [(one.tool, one.first_step) for one in report.captures] == [("TraceCapture", 5)]
    assert (report.steps.flops_per_step, report.steps.tokens_per_s) == (
        32,
        pytest.approx(4 * report.steps.samples_per_s),
    )


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        ("{class_path: lightning_prof.TraceCaptur}", "Did you mean 'TraceCapture'?"),
        ("{class_path: TraceCapture, init_args: {num_step: 2}}", "Did you mean 'num_steps'"),
        ("{class_path: TraceCapture, init_args: {num_steps: 0}}", "num_steps must be"),
        ("{class_path: TraceCapture, num_steps: 2}", "Give only class_path and init_args"),
        ("{class_path: ModelCheckpoint}", "none of lightning_prof's callbacks"),
    ],
)
def test_a_bad_config(callback, message, capsys):
    Path("bad.yaml").write_text(f"trainer: {{callbacks: [{callback}]}}")
    assert main(["run", "--config", "bad.yaml", __file__]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_script_is_the_same_to_the_bit_and_imports_torch_itself():
    script = """
        import os, random, sys
        random.seed(0)
        print("torch" in sys.modules, __file__, sys.argv, sys.path[0], __name__, __spec__)
        import torch
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
        optimizer = torch.optim.AdamW(model.parameters())
        for batch in torch.utils.data.DataLoader(torch.randn(40, 4), 4, shuffle=True, num_workers=1):
            model(batch * random.random()).sum().backward()
            optimizer.step()
        print(model[0].weight.tolist(), "lightning" in sys.modules)
        sys.exit(7)
    """
    write(train=script)
    bare = python("train.py", "-x", status=7, cold=True).stdout
    assert python("-m", "lightning_prof", "run", "train.py", "-x", status=7, cold=True).stdout.startswith(bare)
    assert Report.load("profile").steps.count == 10


UPDATES_BY_HAND = """
import atexit, sys, torch
atexit.register(lambda: print("torch._dynamo" in sys.modules))
model = torch.nn.Linear(4, 4)

def step(batch):
    model(batch).sum().backward()
    with torch.no_grad():
        model.weight -= model.weight.grad

for batch in torch.utils.data.DataLoader(torch.randn(40, 4), 4):
    step(batch)
"""
COMPILES_LATER = """
step = torch.compile(step, backend="eager")
for batch in torch.utils.data.DataLoader(torch.randn(40, 4), 4):
    step(batch)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "is_loaded", "steps"), [("", False, 10), (COMPILES_LATER, True, 20)], ids=["never", "late"]
)
def test_dynamo_is_loaded_only_by_the_script(ending, is_loaded, steps):
    write(train=UPDATES_BY_HAND + ending)
    assert python("-m", "lightning_prof", "run", "train.py", cold=True).stdout.endswith(f"{is_loaded}\n")
    report = Report.load("profile")
    assert (report.steps.count, report.warnings) == (steps, [])


@pytest.mark.slow
@pytest.mark.parametrize("target", [["./mine/../mine/job.py"], ["-m", "mine.job"]])
@pytest.mark.parametrize(
    ("ending", "status"),
    [("sys.exit('why')", 1), ("raise BrokenPipeError", 1), ("lightning_prof.Report.load('absent')", 1), ("def (", 1)],
)
def test_a_script_sees_and_ends_as_under_python(target, ending, status):
    script = """
        import atexit, os, pickle, sys, lightning_prof
        class Mine: pass
        atexit.register(lambda: print(len(pickle.dumps(Mine))))
        os.chdir("/")
        print(__file__, sys.argv, sys.path, __package__, __spec__ and __spec__.name, sorted(globals()))
    """
    write(mine_job=textwrap.dedent(script) + ending)
    bare, profiled = (
        python(*command, *target, "-m", "x", status=status, cold=True)
        for command in ([], ["-m", "lightning_prof", "run"])
    )
    assert (profiled.stdout, profiled.stderr.splitlines()[-1]) == (bare.stdout, bare.stderr.splitlines()[-1])


@pytest.mark.slow
def test_a_script_whose_first_import_is_a_mark():
    write(
        train="from lightning_prof import phase\n"
        + AGENT.replace("def evaluate", "@phase('validation')\ndef evaluate")
        + LEARN
    )
    python("-m", "lightning_prof", "run", "train.py", cold=True)
    assert (Report.load("profile").steps.count, Report.load("profile").phases["validation"].calls) == (12, 3)


DISTRIBUTED = """
import contextlib, os, sys, time, torch, torch.distributed as dist

def work(rank=None):
    if rank is None:
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    context = contextlib.nullcontext()
    if str(dist.get_rank()) in sys.argv:
        context = __import__("lightning_prof").profile(model, optimizer)
    with context:
        for batch in torch.utils.data.DataLoader(torch.randn(48, 4), 2):
            time.sleep(0.05 * dist.get_rank())
            model(batch).sum().backward()
            optimizer.step()
    dist.destroy_process_group()
    if "lightning_prof" not in sys.modules:
        time.sleep(0.5)  # a bare rank can abort if it exits while gloo's thread still holds the last all-reduce

if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=2) if "spawn" in sys.argv else work()
"""


@pytest.mark.real_time
@pytest.mark.parametrize(
    "command",
    [
        [*TORCHRUN, "train.py", "0", "1"],
        [*TORCHRUN, "-m", "lightning_prof", "run", "train.py"],
        ["-m", "lightning_prof", "run", "train.py", "spawn"],
    ],
    ids=["profile", "torchrun", "spawn"],
)
def test_several_ranks(command):
    write(train=DISTRIBUTED)
    result = python(*command)
    report = Report.load("profile/report.json")
    assert ([rank.steps.count for rank in report.ranks], report.warnings) == ([24, 24], [])
    assert [(one.kind, one.rank, one.phase) for one in report.findings] == [("straggler", 1, "gradient/forward")]
    assert (report.system.module, report.system.strategy) == ("Linear", "DistributedDataParallel")
    assert (result.stdout.count("lightning_prof: fit"), "nothing was profiled" in result.stderr) == (1, False)


@pytest.mark.slow
def test_only_one_rank_is_profiled():
    write(train=DISTRIBUTED)
    python(*TORCHRUN, "train.py", "0")
    assert (
        Report.load("profile/report.json").unmeasured["ranks"]
        == "only 1 of 2 ranks left a report; rank 1 saved nothing"
    )


@pytest.mark.slow
@pytest.mark.parametrize(("devices", "strategy"), [(1, "auto"), (2, "ddp"), (2, "ddp_spawn")])
def test_a_fabric_script(devices, strategy):
    script = f"""
        import lightning, torch

        def work(fabric):
            model = torch.nn.Linear(4, 1)
            model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
            for batch in fabric.setup_dataloaders(torch.utils.data.DataLoader(torch.randn(48, 4), 2)):
                fabric.backward(model(batch).sum())
                optimizer.step()
                optimizer.zero_grad()
            fabric.save("last.ckpt", {{"model": model}})
            collect()

        def collect():
            pass

        if __name__ == "__main__":
            logger = lightning.fabric.loggers.CSVLogger("logs")
            options = dict(devices={devices}, strategy={strategy!r}, precision="bf16-mixed", loggers=logger)
            lightning.Fabric(accelerator="cpu", **options).launch(work)
    """
    write(train=script)
    python("-m", "lightning_prof", "run", "--mark", "collect=rollout", "train.py")
    report = Report.load("profile/report.json")
    assert {rank.phases[path].calls for rank in report.ranks for path in ("rollout", "checkpoint")} == {1}
    assert ([rank.steps.count for rank in report.ranks], report.warnings) == ([24 // devices] * devices, [])
    assert (report.system.module, report.system.precision, report.steps.samples_per_step) == ("Linear", "bf16-mixed", 2)
    assert "prof/step_time_s" in next(Path("logs").rglob("metrics.csv")).read_text()
