"""FLOP counting, and the extra pass that must change nothing."""

import random
import threading

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from lightning_prof import ProfilerSuite, StepTimer
from lightning_prof.workloads.language_model import LanguageModel
from tests.callbacks.test_loops import Compilable
from tests.toys import STEP_MS, Toy, loader, ms, one_warning, profile, trainer, weights

pytestmark = pytest.mark.usefixtures("clock")
TOY_FLOPS = 2 * (2 * 2 * 4 * 1)  # forward and the weight's gradient


def test_flops_and_mfu():
    steps = profile(suite=StepTimer(count_flops=True, peak_flops=1e4, warmup_steps=0)).steps
    assert (steps.flops_per_step, steps.max_s, steps.uncounted_operators) == (TOY_FLOPS, ms(STEP_MS), [])
    assert steps.mfu == pytest.approx(TOY_FLOPS / 0.0315 / 1e4)


def test_attention_is_counted():
    batch, length, width, vocabulary = 2, 16, 32, 64
    module = LanguageModel(batch_size=batch, seq_len=length, width=width, vocab_size=vocabulary, layers=1)
    trainer(timer := StepTimer(count_flops=True), max_steps=1).fit(module)
    linear = 3 * 2 * batch * length * (12 * width**2 + width * vocabulary)
    attention = 7 * 2 * batch * length**2 * width  # two products forward, and five backward with the recomputation
    assert timer.report.steps.flops_per_step == linear + attention


def test_operators_that_cannot_be_counted_are_named(capsys):
    class Spectral(Toy):
        def loss(self, batch):
            return super().loss(torch.fft.rfft(batch, 6).abs())

    assert any(
        "fft" in name for name in profile(Spectral(), suite=StepTimer(count_flops=True)).steps.uncounted_operators
    )
    assert "FLOPs leave out" in capsys.readouterr().out


def test_the_modules_own_figure_wins():
    module = Toy()
    module.flops_per_batch = 63
    report = profile(module, suite=StepTimer(count_flops=True))
    assert (report.steps.flops_per_step, report.steps.flops_per_s, report.steps.mfu) == (63, pytest.approx(2000), None)
    assert "peak_flops" in report.unmeasured["steps.mfu"]


@pytest.mark.parametrize(("name", "peak"), [("NVIDIA A100-SXM4-80GB", 312e12), ("NVIDIA Z9000", None)])
def test_the_peak_comes_from_the_table(cuda, name, peak):
    cuda.name = name
    steps = profile(suite=StepTimer(count_flops=True), precision="bf16-mixed").steps
    assert steps.mfu == (peak and pytest.approx(TOY_FLOPS / 0.0315 / peak, rel=1e-6, abs=0))


def test_inference_flops():
    trainer(timer := StepTimer(count_flops=True)).test(Toy(), loader(), verbose=False)
    assert timer.report.steps.flops_per_step == TOY_FLOPS / 2


class Stateful(pl.LightningModule):
    """Its step changes everything that a step can."""

    def __init__(self, manual):
        super().__init__()
        self.automatic_optimization = not manual
        self.net = torch.nn.Sequential(
            torch.nn.LazyLinear(8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
        )
        self.average = torch.nn.Parameter(torch.zeros(1), requires_grad=False)
        self.mean = torchmetrics.MeanMetric()
        self.losses, self.calls, self.rng = [], 0, np.random.default_rng(0)
        self.lock = threading.Lock()  # cannot be copied, and the step does not use it
        self.through_closure = lambda: self.net[1](torch.randn(4, 8)).square().mean()

    def training_step(self, batch, batch_idx):
        noise = random.random() + np.random.rand() + self.rng.random()
        loss = self.net(batch.pop("x").mul_(2) + noise).square().mean() + self.through_closure()
        self.calls += 1
        self.last_loss = loss
        self.losses.append(loss.item())
        self.mean(loss.detach())
        self.log("loss", loss, batch_size=4)
        self.logger.log_metrics({"direct": 1.0})
        self.average.data.lerp_(loss.detach(), 0.1)
        if not self.automatic_optimization:
            optimizer = self.optimizers()
            self.toggle_optimizer(optimizer)
            self.manual_backward(loss)
            self.clip_gradients(optimizer, 0.5, "norm")
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)
            self.lr_schedulers().step()
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.net.parameters())
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


@pytest.mark.parametrize(("manual", "accumulate"), [(False, 1), (False, 3), (True, 1)])
def test_the_extra_passes_change_nothing(manual, accumulate):
    def fit(*callbacks):
        pl.seed_everything(0)
        module, logger = Stateful(manual), CSVLogger("logs")
        batches = DataLoader([{"x": row} for row in torch.randn(24, 4)], batch_size=4)
        trainer(*callbacks, logger=logger, accumulate_grad_batches=accumulate).fit(module, batches)
        with open(f"{logger.log_dir}/metrics.csv") as file:
            logged = file.read()
        return (
            weights(module).tolist(),
            module.losses,
            module.calls,
            module.mean.compute().item(),
            logged,
            torch.rand(1).item(),
        )

    suite = ProfilerSuite(count_flops=True, measure_phases=True)
    assert fit(suite) == fit()
    assert (suite.report.warnings, suite.report.steps.flops_per_step > 0) == ([], True)
    assert suite.report.memory.max_batch_size > 4


def test_a_step_that_cannot_be_repeated_gives_one_warning():
    class Locking(Toy):
        def training_step(self, batch, batch_idx):
            with self.lock:
                return self.loss(batch)

    module = Locking()
    module.lock = threading.Lock()
    with one_warning("count_flops failed"):
        report = profile(module, suite=StepTimer(count_flops=True, record_operators=False))
    assert (report.steps.count, report.steps.flops_per_step) == (10, None)


@pytest.mark.slow
def test_a_module_compiled_by_inductor_to_reduce_overhead_keeps_its_weights():
    def fit(*callbacks):
        torch.compiler.reset()
        trainer(*callbacks).fit(torch.compile(module := Compilable(), mode="reduce-overhead"), loader())
        return weights(module)

    suite = ProfilerSuite(count_flops=True, measure_phases=True)
    assert torch.equal(fit(suite), fit())
    assert (suite.report.warnings, suite.report.memory.max_batch_size > 2) == ([], True)


@pytest.mark.parametrize("whole_module", [True, False])
def test_compiled_code_stays_compiled(whole_module):
    runs = []

    def backend(graph, inputs):
        return lambda *arguments: runs.append(1) or graph.forward(*arguments)

    torch.compiler.reset()
    module = Compilable()
    if whole_module:
        module = torch.compile(module, backend=backend, fullgraph=True)
    else:
        module.forward = torch.compile(module.forward, backend=backend, fullgraph=True)
    report = profile(module, suite=ProfilerSuite(count_flops=True, measure_phases=True))
    assert (len(runs), report.steps.flops_per_step, report.warnings) == (10, TOY_FLOPS, [])
    assert report.memory.phases["gradient/backward"] > 0
