from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F

from lightning_prof.tensors.flops import FlopCount
from lightning_prof.tensors.storages import LiveBytes


@pytest.fixture(params=[nullcontext, FakeTensorMode], ids=["real", "fake"])
def _either_kind(request):
    with request.param():
        yield


def counted(layer, inputs):
    with FlopCount() as count:
        outputs = layer(inputs.requires_grad_())
        (outputs[0] if isinstance(outputs, tuple) else outputs).sum().backward()
    return count


@pytest.mark.usefixtures("_either_kind")
class TestRealAndFake:
    def test_a_linear_layer_costs_three_products(self):
        count = counted(nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16)), torch.ones(4, 8))
        assert (count.total, count.uncounted) == (3 * 2 * 4 * 8 * 16, set())

    @pytest.mark.parametrize("groups", [1, 4])
    @pytest.mark.parametrize("kind", [nn.Conv1d, nn.ConvTranspose1d])
    def test_convolutions(self, kind, groups):
        count = counted(kind(4, 8, 3, padding=1, groups=groups), torch.ones(2, 4, 10))
        assert count.total == 3 * 2 * 2 * 10 * 4 * 8 * 3 // groups

    def test_cpu_attention_costs_seven_products(self):
        count = counted(lambda x: F.scaled_dot_product_attention(x, x, x), torch.ones(2, 3, 16, 8))
        assert (count.total, count.uncounted) == (7 * 2 * 2 * 3 * 16 * 16 * 8, set())

    def test_views_and_in_place_results_are_not_new_bytes(self):
        older = torch.ones(1000)
        with LiveBytes() as live:
            view = older.add_(1).view(10, 100).t()
            assert live.current == 0
            first = view * 2
            part = (first + 1)[:1]
            del first
            assert (live.current, live.peak) == (4000, 8000)
            live.reset_peak()
            del part
        assert (live.current, live.peak) == (0, 4000)

    def test_saved_activations_live_until_backward(self):
        weight = torch.ones(1000, requires_grad=True)
        with LiveBytes() as live:
            loss = weight.exp().exp().sum()
            assert live.current == 8004
            loss.backward()
            assert live.current == 4004


def test_lstm():
    count = counted(nn.LSTM(8, 16), torch.ones(5, 2, 8))
    assert count.total == pytest.approx(3 * 2 * 5 * 2 * 4 * 16 * (8 + 16), rel=0.05)  # a first state needs no gradient
    assert not count.uncounted


def test_inference_mode():
    layer = nn.Linear(8, 16)
    with torch.inference_mode(), FlopCount() as count:
        layer(torch.ones(4, 8))
    assert (count.total, count.uncounted) == (2 * 4 * 8 * 16, set())


def test_heavy_operators_without_a_formula_are_named():
    with FlopCount() as count:
        torch.fft.rfft(F.interpolate(torch.ones(1, 1, 4, 4), scale_factor=2, mode="bilinear")).abs().norm()
    assert count.uncounted == {"_fft_r2c"}


def test_literal_grown_and_sparse_tensors_are_counted():
    embedding = nn.Embedding(100, 10, sparse=True)
    with LiveBytes() as live:
        literal = torch.tensor([1, 2])
        assert live.current == 16
        literal.resize_(4).zero_()
        assert live.current == 32
        embedding(literal).sum().backward()
    assert 32 + 4 * 10 * 4 <= live.current < 100 * 10 * 4
