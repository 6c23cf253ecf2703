"""Steps that need the values of tensors: bounds, stand-ins, and real steps as a last resort."""

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence

from benchmarks.estimate_cpu import measured_peak
from lightning_prof._errors import InputError
from lightning_prof.estimator.api import estimate
from lightning_prof.estimator.tracing import weightless
from tests.estimator.modules import WEIGHT_BYTES, WIDTH, Stepper, rows

ROW_FLOPS = 2 * WIDTH * WIDTH


@pytest.fixture(autouse=True)
def _no_gpu_is_found(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def is_weightless(result):
    return "no values" in result.traced[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "select",
    [
        lambda x: x[x[:, 0] > 0],
        lambda x: x[torch.nonzero(x[:, 0] > 0)[:, 0]],
        lambda x: x[torch.where(x[:, 0] > 0)],
        lambda x: x.masked_select(x[:, :1] > 0).view(-1, WIDTH),
        lambda x: x[x.argmax(1).unique()],
        lambda x: x[: (x[:, 0] > 0).sum().item()],
        lambda x: x[: int((x.T > 0).sum(1).max())],
    ],
)
def test_a_size_that_depends_on_the_weights_takes_its_upper_bound(select):
    module = Stepper(lambda module, batch: module.network(select(module.network(batch))).sum())
    result = estimate(module, rows(512))
    assert is_weightless(result)
    assert result.flops_per_step == 5 * 512 * ROW_FLOPS
    assert f"test_values.py:{select.__code__.co_firstlineno}" in result.modelled[-1]
    assert "upper bound" in result.modelled[-1]


@pytest.mark.parametrize("is_an_error", [False, True])
def test_a_branch_under_any_is_taken_if_it_is_work(is_an_error):
    def step(module, batch):
        outputs = module.network(batch)
        assert not outputs.isnan().any()
        if (chosen := outputs[:, 0] > 0).any():
            assert not is_an_error
            outputs = module.network(outputs[chosen])
        return outputs.sum()

    result = estimate(Stepper(step), rows(512))
    assert is_weightless(result)
    assert result.flops_per_step == (2 if is_an_error else 5) * 512 * ROW_FLOPS


def test_one_whole_graph_with_a_sparse_matrix():
    def linked():
        module = Stepper(lambda module, batch: torch.sparse.mm(module.links, module.network(batch[0])).square().sum())
        module.register_buffer("links", torch.sparse_coo_tensor(torch.arange(1024).repeat(2, 1), torch.ones(1024)))
        return module

    result = estimate(linked(), [rows(1024)], gpu="cpu")
    assert result.peak_bytes == pytest.approx(measured_peak(linked, lambda: [rows(1024)], {}), rel=0.05)


def test_the_range_of_a_bound_holds_the_real_peak():
    def step(module, batch):
        outputs = module.network(batch)
        return outputs[outputs[:, 0] > 0].repeat(1, 16).square().mean()

    measured = measured_peak(lambda: Stepper(step), lambda: torch.randn(512, WIDTH), {})
    result = estimate(Stepper(step), rows(512), gpu="cpu")
    assert result.peak_range_bytes.low < measured < 0.7 * result.peak_bytes


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [[5, 4, 2], [2, 5, 4]])
def test_packed_sequences_of_any_batch_size(lengths):
    def step(module, batch):
        packed = pack_padded_sequence(batch[0] * module.scale, batch[1].cpu(), True, enforce_sorted=lengths[0] == 5)
        return pad_packed_sequence(module.network(packed)[0])[0].sum()

    module = Stepper(step, nn.GRU(WIDTH, WIDTH, bias=False))
    module.scale = nn.Parameter(torch.ones(()))
    result = estimate(module, (torch.ones(3, 5, WIDTH), torch.tensor(lengths)), gpu="0.8GB")
    assert is_weightless(result)
    assert not any("bound" in line for line in result.modelled)
    assert result.flops_per_step == (3 * 11 + 3 * 11 - 3) * 3 * ROW_FLOPS  # the first state needs no gradient
    assert result.recommended_batch_size > 100


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batch", "step"),
    [
        (pack_sequence([rows(9), rows(3)]), lambda module, batch: module.network(batch.data).sum()),
        (
            ([rows(6), rows(6)], [{"label": torch.ones(1)}] * 2),
            lambda module, batch: module.network(torch.cat(batch[0])).sum(),
        ),
    ],
)
def test_samples_that_are_not_stacked_are_counted_and_repeated(batch, step):
    result, stacked = estimate(Stepper(step), batch, gpu="1GB"), estimate(Stepper(), rows(12), gpu="1GB")
    assert result.batch_size == 2
    assert 0.3 * stacked.recommended_batch_size < 6 * result.recommended_batch_size <= stacked.recommended_batch_size


def test_views_of_stacked_samples_are_not_taken_for_samples():
    module = Stepper(lambda module, batch: sum(module.network(view["rows"]).sum() for view in batch[0]))
    assert estimate(module, ([{"rows": rows(8)}, {"rows": rows(8)}], torch.ones(8))).batch_size == 8


@pytest.mark.parametrize("metric", [torchmetrics.MeanSquaredError, torchmetrics.CosineSimilarity])
def test_a_metric_as_the_loss(metric):
    module = Stepper(lambda module, batch: module.metric(module.network(batch), batch))
    module.metric = metric()
    result = estimate(module, rows())
    assert is_weightless(result)
    assert result.memory.gradients_bytes == WEIGHT_BYTES


def test_a_view_that_the_layout_forbids_is_traced_and_named():
    def step(module, batch):
        return module.network(batch)[:, :4].view(-1).sum()

    assert f"a view at test_values.py:{step.__code__.co_firstlineno + 1} fails" in str(
        estimate(Stepper(step), rows()).left_out
    )


@pytest.mark.parametrize("read", [lambda x: x.cpu().numpy(), lambda x: np.asarray(x), lambda x: x.tolist()])
def test_values_may_leave_torch(read):
    def step(module, batch):
        outputs = module.network(batch)
        return (outputs * torch.tensor(np.square(read(outputs.detach())))).sum()

    result = estimate(Stepper(step), rows())
    assert is_weightless(result)
    assert f"test_values.py:{read.__code__.co_firstlineno} were guessed" in result.modelled[-1]


def test_a_step_may_name_cuda():
    def step(module, batch):
        inputs = batch.cuda().to("cuda:1").to(0).to(device=torch.device("cuda")) + torch.ones(WIDTH, device="cuda")
        inputs = inputs.type(torch.cuda.FloatTensor)
        torch.cuda.synchronize()
        with torch.autocast("cuda"):
            outputs = module.network(inputs)
        assert outputs.dtype == torch.float16
        return outputs.sum()

    assert is_weightless(estimate(Stepper(step), rows()))


def needs_values(module, batch):
    outputs = module.network(batch)
    order = outputs[:, 0].argsort().tolist()
    if sorted(order) != list(range(len(batch))):  # for an `assert`, pytest would spend minutes on the lists' diff
        raise AssertionError("not a permutation")
    heads = outputs[order].view(-1, 1, 4, WIDTH // 4)
    return F.scaled_dot_product_attention(heads, heads, heads).square().mean()


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_step_that_needs_true_values_is_run_on_small_batches(device):
    with torch.device(device):
        module = Stepper(needs_values)
    result = estimate(module, rows(2048), gpu="cpu")
    measured = measured_peak(lambda: Stepper(needs_values), lambda: rows(2048), {})
    assert result.peak_bytes == pytest.approx(measured, rel=0.02)
    assert "real CPU tensors" in result.traced[0]
    assert "not a permutation" in result.traced[0]
    assert any("line through steps of 4 and 8 samples" in line for line in result.modelled)


def test_real_steps_imitate_cuda_and_leave_the_module_alone():
    module = Stepper(needs_values)
    before = module.network.weight.clone()
    result = estimate(module, rows(64), gpu="t4")
    assert (result.verdict, result.flops_per_step > 2 * 64 * ROW_FLOPS) == ("fits", True)
    assert module.network.weight.equal(before)
    assert module.network.weight.grad is None


def test_a_real_step_that_this_machine_cannot_hold_is_refused(monkeypatch):
    monkeypatch.setattr(weightless, "host_capacity", lambda: 4 * WEIGHT_BYTES)
    with pytest.raises(InputError, match=r"not a permutation.*half of this machine's memory"):
        estimate(Stepper(needs_values), rows())


def test_a_loop_over_a_bounded_result_is_run_for_real():
    def step(module, batch):
        outputs = module.network(batch)
        signs = outputs.sign().long()
        return sum(outputs[signs == sign].mean() for sign in signs.unique())

    assert "a loop runs over" in estimate(Stepper(step), rows()).traced[0]


def test_a_loop_over_samples_is_not_traced_at_large_batch_sizes():
    result = estimate(Stepper(lambda module, batch: sum(module.network(row).sum() for row in batch)), rows(2), gpu="t4")
    assert result.recommended_batch_size > 10_000
    assert "Larger batch sizes: from a line through steps of 2 and 4 samples." in result.modelled
