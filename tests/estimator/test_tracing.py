"""Any LightningModule can be traced, and neither it nor the process is changed."""

import dataclasses
import logging
import os
import random
import signal
import threading
import warnings

import numpy as np
import pytest
import pytorch_lightning
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F

from lightning_prof._errors import InputError
from lightning_prof.estimator.api import estimate
from lightning_prof.tensors.storages import LiveBytes
from tests.estimator.modules import WEIGHT_BYTES, WIDTH, Stepper, rows


def traced(module, batch=None, **options):
    return estimate(module, rows() if batch is None else batch, **options)


@pytest.fixture(autouse=True)
def _no_gpu_is_found(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_the_module_is_left_untouched():
    module = Stepper(network=nn.Sequential(nn.Linear(WIDTH, 8), nn.BatchNorm1d(8), nn.Dropout()))
    module.seen, module.count, module.lock = [], torch.zeros(()), threading.Lock()
    shared = np.zeros(1)
    outside = nn.Linear(8, 8)

    def step(copy, batch):
        copy.seen.append(1)
        copy.count += 1
        torch.from_numpy(shared).add_(1)
        return outside(module.network(batch.mul_(2))).sum()  # `module` is the original, reached by closure

    module.step = step
    module.network[0].weight.grad = gradient = torch.ones(8, WIDTH)
    before, batch = {name: value.clone() for name, value in module.state_dict().items()}, rows()
    result = traced(module, batch, precision="bf16-mixed")

    assert result.memory.gradients_bytes > 0
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert (module.seen, module.count, shared[0], module._trainer) == ([], 0, 0, None)
    assert module.network[0].weight.grad is gradient
    assert gradient.eq(1).all()
    assert batch.eq(1).all()
    assert module.network[0].bias.grad is outside.weight.grad is None


def process_state():
    query = torch.ones(1, 1, 4, 8, requires_grad=True)
    with torch.autocast("cpu"):
        kinds = query.bfloat16().exp().dtype, F.avg_pool3d(query.bfloat16()[None], 1).dtype
    return (
        kinds,
        F.scaled_dot_product_attention(query, query, query).grad_fn.name(),
        torch._C._dispatch_dump("aten::dropout"),
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        dict(os.environ),
        list(warnings.filters),
        logging.root.manager.disable,
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        (torch.get_default_dtype(), torch.is_grad_enabled(), torch._C._len_torch_dispatch_stack()),
        torch._dynamo.eval_frame._stance.stance,
        os.listdir(),
    )


@pytest.mark.parametrize("error", [None, RuntimeError, KeyboardInterrupt])
def test_nothing_process_wide_stays_changed(error):
    def step(module, batch):
        random.random(), np.random.rand(), torch.rand(1)
        if error:
            raise error
        return module.network(batch).sum()

    module = Stepper(step)
    before = process_state()
    if error:
        with pytest.raises(InputError if error is RuntimeError else error):
            traced(module, precision="bf16-true")
    else:
        traced(module, precision="bf16-true")
    assert process_state() == before


def test_other_threads_keep_the_cpu_kernels():
    names = []

    def elsewhere():
        names.append(F.dropout(torch.ones(4, requires_grad=True)).grad_fn.name())

    def step(module, batch):
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        return module.network(batch).sum()

    traced(Stepper(step))
    assert set(names) == {"MulBackward0"}


def test_it_works_with_gradients_switched_off():
    module = Stepper()
    with torch.inference_mode():
        assert traced(module).memory.gradients_bytes == WEIGHT_BYTES


def test_a_model_too_large_for_this_machine_takes_no_memory():
    with torch.device("meta"):
        module, batch = Stepper(network=nn.Linear(2**19, 2**19, bias=False)), torch.ones(4, 2**19)
    assert traced(module, batch).memory.weights_bytes == 2**40


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda module, batch: module.network(batch[:, :3]), r"aten\.mm"),
        (lambda module, batch: module.missing, "AttributeError"),
    ],
)
def test_failures_name_the_line(step, cause):
    with pytest.raises(InputError, match=rf"test_tracing\.py:{step.__code__.co_firstlineno} .*\): .*{cause}"):
        traced(Stepper(step))


@pytest.mark.slow
def test_a_loop_that_waits_for_a_value_ends():
    def step(module, batch):
        loss = module.network(batch).sum()
        while loss.abs() > 0:
            pass

    with pytest.raises(InputError, match="a loop waits"):
        traced(Stepper(step))


def test_values_are_guessed_as_in_a_healthy_run_and_the_guess_is_reported():
    def step(module, batch):
        outputs = module.network(batch)
        loss = outputs.sum()
        if not torch.isfinite(loss) or outputs.isnan().any() or not outputs.isfinite().all():
            return None
        module.log("text", len(f"{loss:.3f} {loss.item()}"), prog_bar=True)
        return loss - torch.distributions.Normal(outputs, outputs.exp()).log_prob(batch).sum()

    result = traced(Stepper(step))
    assert result.memory.gradients_bytes == WEIGHT_BYTES
    assert f"test_tracing.py:{step.__code__.co_firstlineno + 3}" in result.modelled[-1]


def test_a_mask_from_the_batch_selects_exactly():
    def step(module, batch):
        chosen = module.network(batch["rows"])[batch["labels"] != -100]
        return module.network(chosen).sum()

    result = traced(Stepper(step), {"rows": rows(8), "labels": torch.tensor([1, 2, 3] + [-100] * 5)})
    assert result.flops_per_step == 2 * WIDTH * WIDTH * (2 * 8 + 3 * 3)
    assert not any("guessed" in line for line in result.modelled)


def test_a_real_tensor_that_weights_wrote_to_is_not_trusted():
    def step(module, batch):
        kept = torch.zeros(8, WIDTH)
        kept += module.network(batch)
        return kept[kept > 0].sum()

    assert "take their upper bound" in traced(Stepper(step)).modelled[-1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [torchmetrics.AUROC, torchmetrics.AveragePrecision, torchmetrics.CalibrationError])
def test_metrics_that_keep_lists(kind):
    class Measured(Stepper):
        def training_step(self, batch, batch_idx):
            logits = self.network(batch[0])
            self.metric(logits[:, :8], batch[1])
            self.log("metric", self.metric)
            return F.cross_entropy(logits, batch[1])

    module = Measured()
    module.metric = kind("multiclass", num_classes=8)
    assert traced(module, (rows(), torch.arange(8))).memory.gradients_bytes == WEIGHT_BYTES


def test_the_modules_own_metrics_are_not_updated():
    def step(module, batch):
        outputs = module.network(batch)
        module.metric.update(outputs[:, :8], torch.arange(8))
        return outputs.sum()

    module = Stepper(step)
    module.metric = torchmetrics.AUROC("multiclass", num_classes=8)
    traced(module)
    assert module.metric.preds == []


def test_mixup():
    def step(module, batch):
        share = torch.distributions.Beta(0.2, 0.2).sample()
        return module.network(share * batch + (1 - share) * batch.flip(0)).sum()

    assert traced(Stepper(step)).memory.gradients_bytes == WEIGHT_BYTES


@pytest.mark.slow
def test_time_first_batches():
    first = traced(Stepper(), torch.ones(4, 50, WIDTH), gpu="t4")
    second = traced(Stepper(), torch.ones(50, 4, WIDTH), gpu="t4", batch_size=4)
    assert (second.batch_size, second.recommended_batch_size) == (4, first.recommended_batch_size)
    assert "The batch size of 7" in str(traced(Stepper(), torch.ones(50, 4, WIDTH), batch_size=7))


def test_metrics_schedulers_loggers_and_late_layers():
    class Full(Stepper):
        def __init__(self):
            super().__init__()
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=WIDTH, average="macro")

        def setup(self, stage):
            self.middle = nn.Linear(WIDTH, WIDTH, bias=False)

        def configure_model(self):
            self.head = nn.Linear(WIDTH, 8 * WIDTH, bias=False)

        def training_step(self, batch, batch_idx):
            logits = self.middle(self.network(batch[0]))
            self.accuracy(logits.argmax(-1), batch[1])
            self.log("accuracy", self.accuracy, on_epoch=True)
            self.logger.experiment.add_text("note", "text")
            return {"loss": F.cross_entropy(self.head(logits), batch[1])}

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": cycle, "interval": "step"}]

        def on_train_end(self):
            raise AssertionError("this would upload a checkpoint")

    result = traced(Full(), (rows(), torch.arange(8)), precision="bf16-true")
    assert result.memory.weights_bytes == result.memory.gradients_bytes == 10 * WEIGHT_BYTES // 2


def test_the_older_package():
    class Legacy(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(WIDTH, WIDTH, bias=False)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    assert traced(Legacy()).peak_bytes == traced(Stepper()).peak_bytes


@pytest.mark.slow
def test_compiled_modules_are_traced_eagerly():
    expected = traced(Stepper()).peak_bytes
    inner = Stepper(network=torch.compile(nn.Linear(WIDTH, WIDTH, bias=False), backend="eager"))
    assert traced(inner).peak_bytes == traced(torch.compile(Stepper(), backend="eager")).peak_bytes == expected


@pytest.mark.parametrize("wrap", [nn.utils.parametrizations.weight_norm, nn.utils.spectral_norm])
def test_reparametrized_layers(wrap):
    if torch.__version__ < "2.7" and wrap is not nn.utils.spectral_norm:
        pytest.skip("torch 2.6 has no meta kernel for weight_norm's backward")
    result = traced(Stepper(network=wrap(nn.Linear(WIDTH, WIDTH, bias=False))))
    assert result.memory.gradients_bytes == pytest.approx(WEIGHT_BYTES, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["SGD", "Adagrad", "Adafactor", "RMSprop", "NAdam", "LBFGS"])
def test_optimizers(optimizer):
    result = traced(Stepper(optimizer=getattr(torch.optim, optimizer)))
    copies = {"SGD": 0, "Adagrad": 1, "Adafactor": 0, "RMSprop": 1, "NAdam": 2}
    if optimizer in copies:
        assert round(result.memory.optimizer_bytes / WEIGHT_BYTES) == copies[optimizer]
    else:
        assert any("LBFGS" in line for line in result.left_out)


@dataclasses.dataclass
class Sample:
    names: list
    rows: torch.Tensor


def test_a_batch_of_any_class_is_resized():
    module = Stepper(lambda module, batch: module.network(batch.rows).sum())
    result = traced(module, Sample(["a"] * 8, rows()), gpu="1GB")
    assert result.recommended_batch_size == traced(Stepper(), gpu="1GB").recommended_batch_size > 8


def test_it_counts_what_a_dispatch_mode_sees_of_a_real_step():
    with LiveBytes() as live:
        module = Stepper(optimizer=torch.optim.SGD)
        for _ in range(2):
            loss = module.training_step(rows(512))
            module.zero_grad()
            loss.backward()
    assert traced(module, rows(512), gpu="cpu").peak_bytes == pytest.approx(live.peak, rel=0.001)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"module": nn.Linear(1, 1)}, "needs a LightningModule"),
        ({"module": Stepper(network=nn.LazyLinear(4))}, "lazy layers"),
        ({"batch": ["a", "b"]}, "no tensor"),
        ({"precision": "bf16-ture"}, "Did you mean 'bf16-true'"),
        ({"devices": 0}, "devices is 0"),
        ({"strategy": "deepspeed"}, "ddp, fsdp"),
        ({"gpu": "RTX 4091"}, "RTX 4090"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        estimate(**{"module": Stepper(), "batch": rows(), **arguments})
