"""No secret of a real run reaches its files, its console or W&B."""

import gzip
import json
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch._dynamo.utils import CompilationMetrics

import lightning_prof
from lightning_prof import ProfilerSuite, Report, TraceCapture, phase
from lightning_prof._errors import InputError
from lightning_prof.report.schema import to_json
from tests.masking.keys import HEX, drawn, leaks
from tests.processes import python, run_script
from tests.toys import Toy, loader, profile, profiler_warnings, spend, trainer

TOKEN = "hf" + "_" + drawn(34)


def written():
    """The text of every file that the run has left, but for the script."""
    texts = []
    for path in Path().rglob("*"):
        if path.is_file() and path.suffix != ".py":
            content = path.read_bytes()
            if path.suffix == ".gz":
                content = gzip.decompress(content)
            texts.append(content.decode(errors="replace"))
    return "\n".join(texts)


@pytest.mark.usefixtures("clock")
def test_names_and_hyperparameters_are_masked_in_the_report_the_trace_and_the_metrics(capsys):
    class Careless(Toy):
        def __init__(self, note):
            super().__init__()
            self.save_hyperparameters(logger=False)

        def training_step(self, batch, batch_idx):
            with phase(f"fetch {TOKEN}"):
                spend(3)
            lightning_prof.count(f"calls with {TOKEN}")
            lightning_prof.count("rows", "x" * 45 + " " + TOKEN)
            return self.loss(batch)

    with profiler_warnings() as warnings:
        report = profile(
            Careless(TOKEN),
            TraceCapture(start_step=2, num_steps=1, record_shapes=True, with_stack=True),
            logger=CSVLogger("logs"),
            log_every_n_steps=2,
        )
    assert report.settings.hyperparameters == {"note": "***"}
    assert report.phases["gradient/forward/fetch ***"].calls == 10
    assert "calls with ***" in report.counts
    assert report.artifacts
    assert not leaks(TOKEN, written() + str(capsys.readouterr()) + str(warnings))
    assert len(warnings) == 1


def test_a_counter_that_comes_after_the_first_rows_is_masked_in_the_metrics():
    class Late(Toy):
        def training_step(self, batch, batch_idx):
            lightning_prof.count(f"calls with {TOKEN}" if batch_idx > 5 else "calls")
            return self.loss(batch)

    profile(Late(), ProfilerSuite(), logger=CSVLogger("logs"), log_every_n_steps=2)
    assert "prof/counts/calls with ***" in written()
    assert not leaks(TOKEN, written())


@pytest.mark.usefixtures("clock")
def test_a_secret_at_the_end_of_a_long_error_is_not_cut_in_half():
    key = drawn(40, HEX)

    class Failing(Toy):
        def training_step(self, batch, batch_idx):
            raise OSError("no " * 325 + key)

    suite = ProfilerSuite()
    with pytest.raises(OSError, match=key):  # the user's own error is as it was
        trainer(suite, limit_val_batches=0).fit(Failing(), loader())
    assert suite.report.error.message == "no " * 325 + "***"
    assert not leaks(key, written())


@pytest.mark.usefixtures("clock")
def test_a_stored_report_is_loaded_as_it_is():
    report = profile()
    report.warnings = [TOKEN]
    Path("old.json").write_bytes(to_json(report))
    assert Report.load("old.json").warnings == [TOKEN]


def test_the_estimators_errors_and_notes_are_masked():
    class Failing(Toy):
        def validation_step(self, batch, batch_idx):
            raise OSError(f"refused {TOKEN}")  # password: hunter22

    notes = json.dumps(lightning_prof.estimate(Failing(), torch.ones(2, 4), gpu="cpu").to_dict())
    Failing.training_step = Failing.validation_step
    with pytest.raises(InputError) as error:
        lightning_prof.estimate(Failing(), torch.ones(2, 4), gpu="cpu")
    for text in (notes, str(error.value)):
        assert "refused ***" in text
        assert "# password: ***" in text


COMMON = """
import os, sys, time, torch, wandb

PREFIX = "{in_guard}"

def slow_backend(graph, inputs):
    time.sleep(0.3)
    return graph.forward

@torch.compile(backend=slow_backend)
def scaled(x, key):
    return x * 2 if key == "" else x * 3

def work(x, step):
    time.sleep(0.02 + 0 * len("{in_line}"))  # password: {in_comment}
    if step == 70:
        sys.excepthook = lambda *_: None  # the traceback is the script's own output
        raise OSError("refused Namespace(api_key='{in_error}') " + os.environ["SERVICE_TOKEN"])
    return scaled(x, PREFIX + str(step // 20))
"""
WITH_A_TRAINER = """
from lightning.pytorch.loggers import WandbLogger
from lightning_prof import ProfilerSuite
from tests.toys import Toy, loader, trainer

class Job(Toy):
    def __init__(self, note):
        super().__init__()
        self.save_hyperparameters(logger=False)

    def training_step(self, batch, batch_idx):
        return self.loss(work(batch, batch_idx))

suite = ProfilerSuite(dirpath="profile")
trainer(suite, limit_val_batches=0, logger=WandbLogger()).fit(Job("{in_hparams}"), loader(80))
"""
PLAIN = """
wandb.init()
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(160, 4), batch_size=2)):
    model(work(batch, step)).sum().backward()
    optimizer.step()
"""


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["trainer", "plain"])
def test_a_careless_script_leaks_nothing(loop, tmp_path):
    secrets = {
        "in_line": TOKEN,
        "in_comment": "hunter22",
        "in_error": "swordfish7",
        "in_guard": drawn(14, HEX),
        "in_hparams": drawn(40, HEX, seed=1),  # it has no eight digits in a row, which a measured time could match
        "in_environment": "open-sesame",
    }
    environment = {f"WANDB_{name}": str(tmp_path) for name in ("DIR", "DATA_DIR", "CACHE_DIR", "CONFIG_DIR")}
    environment |= {"SERVICE_TOKEN": secrets["in_environment"]}
    source = COMMON + (WITH_A_TRAINER if loop == "trainer" else PLAIN)
    if loop == "trainer":
        result = run_script(source.format(**secrets), environment=environment, status=None)
    else:
        Path("plain.py").write_text(source.format(**secrets))
        result = python("-m", "lightning_prof", "run", "plain.py", environment=environment, status=None)

    report = Report.load("profile")
    assert report.error.message == "refused Namespace(api_key='***') ***"
    assert 'time.sleep(0.02 + 0 * len("***"))  # password: ***' in [line.source for line in report.lines]
    if hasattr(CompilationMetrics, "recompile_reason"):  # not in torch 2.6
        assert "== '***'" in report.recompiles[0].reason
    if loop == "trainer":
        assert report.settings.hyperparameters == {"note": "***"}
    assert "password: ***" in Path("profile/report.html").read_text()
    assert "api_key='***'" in result.stdout + result.stderr
    assert list(Path("wandb").rglob("*.table.json"))
    everything = written() + result.stdout + result.stderr
    assert [name for name, secret in secrets.items() if leaks(secret, everything)] == []
