"""The record of one step's operators: what it says, when it is made, and that it does no harm."""

import cProfile
import os
import resource
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_prof import ProfilerSuite, TraceCapture, phase, profile
from lightning_prof.collectors.operators import collector, tracer
from lightning_prof.render.tables import line_table
from lightning_prof.render.wording.notes import gaps
from lightning_prof.render.wording.steps import step_facts
from tests import toys
from tests.processes import python, run_script
from tests.step.programs import line_of, train, train_layer, wide

pytestmark = pytest.mark.usefixtures("clock")


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(16, 16)

    def forward(self, rows):
        heads = self.project(rows).view(2, 12, 2, 8).transpose(1, 2)
        return functional.scaled_dot_product_attention(heads, heads, heads)


class Recomputing(nn.Module):
    def __init__(self, is_reentrant):
        super().__init__()
        self.first, self.block, self.is_reentrant = nn.Linear(8, 8), nn.Linear(8, 8), is_reentrant

    def segment(self, rows):
        return self.block(rows).tanh()  # here

    def forward(self, rows):
        return checkpoint(self.segment, self.first(rows), use_reentrant=self.is_reentrant)


def frozen(layer):
    return layer.requires_grad_(False)


MODELS = {
    "linear": lambda: (wide(), torch.ones(4, 384)),
    "strided": lambda: (
        nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.Conv2d(8, 8, 3, 1, 1, groups=4)),
        torch.ones(2, 3, 16, 16),
    ),
    "frozen": lambda: (nn.Sequential(frozen(nn.Conv1d(3, 4, 3, 2)), nn.Linear(7, 2)), torch.ones(2, 3, 16)),
    "frozen later": lambda: (nn.Sequential(nn.Linear(9, 9), frozen(nn.Conv1d(3, 4, 3))), torch.ones(2, 3, 9)),
    "transposed": lambda: (nn.Sequential(nn.Linear(5, 5), nn.ConvTranspose2d(3, 6, 4, 2)), torch.ones(2, 3, 5, 5)),
    "unbatched": lambda: (nn.Conv2d(3, 4, 3), torch.ones(3, 8, 8)),
    "lstm": lambda: (nn.LSTM(6, 8, 2, batch_first=True), torch.ones(2, 5, 6)),
    "gru": lambda: (nn.GRU(6, 8, batch_first=True), torch.ones(2, 5, 6)),
    "attention": lambda: (Attention(), torch.ones(2, 12, 16)),
    "encoder": lambda: (nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), torch.ones(2, 6, 16)),
    "recomputed": lambda: (Recomputing(False), torch.ones(4, 8)),
    "reentrant": lambda: (Recomputing(True), torch.ones(4, 8)),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_flops_are_those_of_the_extra_pass(name):
    recorded = train_layer(*MODELS[name]()).steps.flops_per_step
    assert recorded == train_layer(*MODELS[name](), count_flops=True, record_operators=False).steps.flops_per_step > 0


def test_flops_of_a_trainer_and_mfu():
    report = toys.profile(suite=ProfilerSuite(peak_flops=1e6))
    assert report.steps.flops_per_step == 2 * (2 * 2 * 4)  # the input needs no gradient
    assert report.steps.mfu == pytest.approx(32 / (toys.STEP_MS * toys.MS) / 1e6)
    assert (report.operators.step, report.steps.captured, report.steps.max_s) == (2, 0, toys.ms(toys.STEP_MS))


def test_flops_are_null_where_a_products_size_is_not_known():
    model, kernel = nn.Linear(6, 2), torch.ones(2, 2, 3)
    report = train(model, lambda rows: model(functional.conv1d(rows, kernel)).sum(), [torch.ones(2, 2, 8)] * 5)
    assert (report.steps.flops_per_step, "count_flops=True" in report.unmeasured["steps.mfu"]) == (None, True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_products_have_their_type_and_count_once_under_autocast(dtype):
    model = nn.Linear(8, 8)

    def loss_of(rows):
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype is torch.bfloat16):
            return torch.mm(model(rows), model.weight).float().sum()

    report = train(model, loss_of, [torch.ones(4, 8)] * 5)
    assert list(report.operators.product_s) == [str(dtype).removeprefix("torch.")]
    assert report.steps.flops_per_step == 5 * (2 * 4 * 8 * 8)


def test_backward_goes_to_the_forward_line_even_where_that_calls_no_function():
    model = nn.Linear(8, 8)

    def loss_of(rows):
        hidden = model(rows)
        picked = hidden[:, ::2]  # here
        return picked.sum()

    report = train(model, loss_of, [torch.ones(4, 8)] * 5)
    lines = {line.place.line: line for line in report.operators.lines if line.place}
    slicing, layer = lines[line_of(loss_of)], lines[line_of(loss_of) - 1]
    assert (slicing.operator, slicing.shapes, slicing.product_s) == ("aten::slice", [[4, 8]], 0)
    assert min(slicing.backward_s, layer.backward_s, layer.product_s) > 0
    assert sum(line.backward_s for line in lines.values() if "loss.backward()" in line.source) == 0
    assert {"forward_s", "backward_s"} < set(line_table(report).flattened()[0])


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_recomputed_line_has_its_second_forward_pass_as_backward(is_reentrant):
    lines = train_layer(Recomputing(is_reentrant), torch.ones(4, 8)).operators.lines
    [segment] = [line for line in lines if line.place and line.place.function == "segment"]
    assert (segment.place.line, min(segment.forward_s, segment.backward_s) > 0) == (line_of(Recomputing), True)


def test_the_times_never_exceed_their_phases():
    report = train_layer(wide(), torch.ones(4, 384), forward_ms=0.001, backward_ms=0.002)
    assert sum(line.backward_s for line in report.operators.lines) == toys.ms(2 * 0.002)
    assert "of a step is matrix products" in " ".join(step_facts(report)["Compute"])


def test_a_rollout_inside_the_step_is_left_out():
    model = nn.Linear(8, 8)

    def loss_of(rows):
        with phase("rollout"), torch.no_grad():
            model(torch.ones(1000, 8))
        return model(rows).sum()

    assert train(model, loss_of, [torch.ones(4, 8)] * 5).steps.flops_per_step == 2 * (2 * 4 * 8 * 8)


def test_a_policys_call_that_is_filed_later_is_left_out():
    gymnasium = pytest.importorskip("gymnasium")
    model, env = nn.Linear(4, 2), gymnasium.make("CartPole-v1")
    env.reset(seed=0)

    def loss_of(rows):
        with torch.no_grad():
            toys.spend(5)
            model(torch.ones(1000, 4))
        env.step(0)
        return model(rows).sum()

    report = train(model, loss_of, [torch.ones(3, 4)] * 5)
    assert report.steps.flops_per_step in (None, 2 * (2 * 3 * 4 * 2))
    assert (report.steps.flops_per_step is None) == ("operators" in report.unmeasured)


# When it is made


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"record_operators": False}, "is off"),
        ({"warmup_steps": 0}, "warm-up"),
        ({"warmup_steps": 50}, "ended before"),
        ({"callbacks": [TraceCapture(start_step=1, num_steps=3)]}, "capture"),
    ],
    ids=["off", "no warm-up", "short run", "capture"],
)
def test_it_says_why_it_was_skipped(options, reason):
    report = train_layer(nn.Linear(4, 4), torch.ones(2, 4), steps=8, **options)
    assert (report.operators, reason in report.unmeasured["operators"]) == (None, True)


def test_it_needs_memory_to_spare(monkeypatch):
    monkeypatch.setattr(collector, "spare_bytes", lambda: 10**8)
    assert "memory" in train_layer(nn.Linear(4, 4), torch.ones(2, 4)).unmeasured["operators"]


def test_asked_for_with_no_warmup_it_takes_a_step_out_of_the_statistics():
    report = train_layer(nn.Linear(4, 4), torch.ones(2, 4), warmup_steps=0, record_operators=True)
    assert (report.operators.step, report.steps.captured, report.steps.timed) == (2, 1, 4)


def test_asked_for_it_waits_for_a_capture():
    callbacks = [TraceCapture(start_step=1, num_steps=3)]
    report = train_layer(nn.Linear(4, 4), torch.ones(2, 4), steps=8, callbacks=callbacks, record_operators=True)
    assert (report.operators.step, report.captures[0].steps) == (4, 3)


@pytest.mark.parametrize("limit", ["MOST_NODES", "_MOST_EVENTS"])
def test_a_large_step_is_given_up(limit, monkeypatch):
    monkeypatch.setattr(tracer, limit, 40)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(50)))
    assert "too many" in train_layer(model, torch.ones(2, 4)).unmeasured["operators"]
    assert sys.gettrace() is None


def test_on_a_gpu_it_is_offered_and_its_times_are_estimates(cuda):
    def run(**options):
        model = wide()

        def loss_of(rows):
            cuda.launch(100)
            return model(rows).sum()

        return train(model, loss_of, [torch.ones(64, 384)] * 8, forward_ms=1, backward_ms=1, **options)

    plain = run(sample_stacks=False)
    assert (plain.operators, any("record_operators=True" in note for note in gaps(plain))) == (None, True)
    waits = cuda.waits
    report = run(record_operators=True)
    passes_s = report.phases["gradient/forward"].steady_s + report.phases["gradient/backward"].steady_s
    assert (report.operators.is_estimate, report.operators.total_s) == (True, pytest.approx(passes_s))
    assert (report.steps.mfu > 0, cuda.waits) == (True, waits)


# No harm


def assert_a_later_profiler_works():
    with torch.profiler.profile() as profiler:
        torch.empty(1)
    assert [event.name for event in profiler.events()] == ["aten::empty"]


@pytest.mark.parametrize("name", ["strided", "lstm", "encoder", "recomputed"])
def test_the_weights_are_the_same(name):
    def weights(is_recorded):
        torch.manual_seed(0)
        model, batch = MODELS[name]()
        assert (train_layer(model, batch, record_operators=is_recorded).operators is not None) == is_recorded
        return toys.weights(model)

    assert torch.equal(weights(True), weights(False))


ODD_TENSORS = {
    "plain": "rows",
    "sparse": "rows.to_sparse() * 2",
    "mkldnn": "rows.to_mkldnn().relu()",
    "nested": "torch.nested.nested_tensor([rows, rows]) * 2",
    "encoder": "encoder(rows[None].expand(2, 3, 4), src_key_padding_mask=torch.eye(3)[1:].cumsum(1).bool())",
    "jagged": "torch.nested.nested_tensor([rows, rows], layout=torch.jagged) * 2",
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ODD_TENSORS)
def test_it_prints_nothing(kind):
    Path("train.py").write_text(
        "import torch, warnings\n"
        "warnings.filterwarnings('ignore', 'The PyTorch API of nested')\n"
        "model = torch.nn.Linear(4, 4)\n"
        "layer = torch.nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)\n"
        "encoder = torch.nn.TransformerEncoder(layer, 1).eval().requires_grad_(False)\n"
        "optimizer = torch.optim.SGD(model.parameters())\n"
        "for rows in torch.utils.data.DataLoader(torch.ones(10, 4)):\n"
        f"    {ODD_TENSORS[kind]}\n"
        "    model(rows).sum().backward()\n"
        "    optimizer.step()\n"
    )
    result = python("-m", "lightning_prof", "run", "train.py")
    assert (result.stderr, "FLOP/s" in result.stdout) == ("", kind in ("plain", "sparse", "mkldnn"))


@pytest.mark.parametrize("start", range(1, 5))
@pytest.mark.parametrize("in_a_range", [False, True])
def test_it_gives_way_to_a_torch_profiler_whenever_that_starts(start, in_a_range):
    model, profiler = nn.Linear(4, 4), torch.profiler.profile()

    def each_step(step):
        with torch.profiler.record_function("step") if in_a_range else nullcontext():
            if step == start:
                profiler.start()
        if step == start + 2:
            profiler.stop()

    report = train(model, lambda rows: model(rows).sum(), [torch.ones(2, 4)] * 8, each_step=each_step)
    assert sum(event.name == "aten::linear" for event in profiler.events()) == 2
    assert (report.operators is None) == (start <= 2)


def test_it_gives_way_to_a_profiler_inside_backward():
    model, seen = nn.Linear(4, 4), []

    def hook(gradient):
        with torch.profiler.profile() as profiler:
            gradient.abs()
        seen.append([event.name for event in profiler.events()].count("aten::abs"))

    def each_step(step):
        if step == 2:
            model.weight.register_hook(hook)
            model.bias.register_hook(hook)

    report = train(model, lambda rows: model(rows).sum(), [torch.ones(2, 4)] * 5, each_step=each_step)
    assert (report.operators, len(seen), min(seen) > 0) == (None, 6, True)
    assert_a_later_profiler_works()


@pytest.mark.parametrize("start", [0, 2])
def test_a_tracer_of_the_users_stays_in_place(start):
    model, functions = nn.Linear(4, 4), []

    def trace(frame, event, argument):
        functions.append(frame.f_code.co_name)

    def loss_of(rows):
        return model(rows).sum()

    try:
        train(model, loss_of, [torch.ones(2, 4)] * 5, each_step=lambda step: step == start and sys.settrace(trace))
        assert sys.gettrace() is trace
    finally:
        sys.settrace(None)
    assert functions.count("loss_of") == 5 - start


def test_it_is_skipped_under_cprofile():
    with cProfile.Profile():
        report = train_layer(nn.Linear(4, 4), torch.ones(2, 4))
    assert "Python profiler" in report.unmeasured["operators"]


def test_an_error_in_the_recorded_step_leaves_nothing_on():
    model = nn.Linear(4, 4)
    with pytest.raises(ZeroDivisionError):
        train(model, lambda rows: model(rows).sum(), [torch.ones(2, 4)] * 5, each_step=lambda step: 1 / (step - 2))
    assert (sys.gettrace(), torch._C._autograd._profiler_enabled()) == (None, False)
    assert_a_later_profiler_works()


def test_a_step_that_grows_too_large_inside_backward_leaves_nothing_on(monkeypatch):
    monkeypatch.setattr(tracer, "_MOST_EVENTS", 3000)
    model = nn.Linear(4, 4)
    model.weight.register_hook(lambda gradient: gradient + sum(0 for _ in range(5000)))
    assert "too many" in train_layer(model, torch.ones(2, 4)).unmeasured["operators"]
    assert_a_later_profiler_works()


def test_a_child_that_is_forked_in_the_step_does_not_record():
    model, statuses = nn.Linear(4, 4), []

    def each_step(step):
        child = os.fork()
        if child == 0:
            os._exit(int(sys.gettrace() is not None or torch._C._autograd._profiler_enabled()))
        statuses.append(os.waitpid(child, 0)[1])

    report = train(model, lambda rows: model(rows).sum(), DataLoader(torch.ones(8, 4), 2), each_step=each_step)
    assert (statuses, report.operators.step) == ([0] * 4, 2)


@pytest.mark.slow
@pytest.mark.usefixtures("own_compiler")
@pytest.mark.parametrize("first_call", [0, 2])
@pytest.mark.parametrize("is_asked", [None, True])
def test_compiled_code_is_compiled_once_and_never_traced(first_call, is_asked):
    model, graphs, steps = nn.Linear(4, 4), [], []

    def backend(graph, inputs):
        graphs.append(sys.gettrace())
        return graph.forward

    compiled = torch.compile(lambda rows: model(rows).sin(), backend=backend, fullgraph=True)

    def loss_of(rows):
        return (compiled if steps[-1] >= first_call else model)(rows).sum()

    report = train(model, loss_of, [torch.ones(2, 4)] * 6, each_step=steps.append, record_operators=is_asked)
    assert (graphs, report.steps.flops_per_step, report.operators is not None) == ([None], None, bool(is_asked))


def test_a_product_that_raises_and_is_caught_counts_nothing():
    model = nn.Linear(8, 8)

    def loss_of(rows):
        with pytest.raises(RuntimeError):
            rows @ torch.ones(3, 3)
        return model(rows).sum()

    assert train(model, loss_of, [torch.ones(4, 8)] * 5).steps.flops_per_step == 2 * (2 * 4 * 8 * 8)


SLICING = """
import psutil, torch, lightning_prof
weight, most = torch.nn.Parameter(torch.ones(128, 150, 128)), []
weight.register_hook(lambda gradient: most.append(psutil.Process().memory_info().rss))
optimizer = torch.optim.SGD([weight])
with lightning_prof.profile(optimizer=optimizer) as run:
    for _ in run.steps(range(4)):
        sum(weight[:, time].sum() for time in range(150)).backward()
        optimizer.step()
print(run.report.operators.step, (most[2] - most[1]) // weight.nbytes)
"""


@pytest.mark.slow
def test_its_events_do_not_keep_large_blocks_from_being_used_again():
    step, more_tensors = map(int, run_script(SLICING).stdout.split()[-2:])
    assert (step, more_tensors < 30) == (2, True)


OWN_SUITE = """
from lightning_prof import ProfilerSuite
from tests import toys
suite = ProfilerSuite(record_operators={})
toys.trainer(suite, limit_val_batches=0).fit(toys.Toy(), toys.loader())
print(suite.report.operators is not None)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("flag", "own"), [("--record-operators", False), ("--no-record-operators", True)])
def test_the_commands_flag_wins_over_the_scripts_option(flag, own):
    Path("train.py").write_text(OWN_SUITE.format(own))
    assert python("-m", "lightning_prof", "run", flag, "train.py").stdout.split()[-1] == str(not own)


def test_it_leaves_the_scripts_peak_counter_alone():
    torch.ones(300 * 10**6, dtype=torch.uint8)
    scripts_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert train_layer(wide(), torch.ones(4, 384)).operators is not None
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss == scripts_peak


@pytest.mark.parametrize(
    ("lengths", "is_known"),
    [([8] * 12, True), ([8, 9, 10] * 4, True), ([2] * 4 + [30] * 8, False), ([2] * 9 + [30] * 3, False)],
    ids=["equal", "alike", "soon longer", "a few longer"],
)
def test_steps_with_no_samples_have_flops_only_if_they_are_alike(lengths, is_known):
    layer = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(layer.parameters())
    with profile(layer, optimizer) as run:
        for length in lengths:
            toys.spend(length)
            layer(torch.ones(length, 4)).sum().backward()
            optimizer.step()
    steps = run.report.steps
    assert (steps.samples_per_s, steps.flops_per_s is not None) == (None, is_known)
    assert ("differ widely" in run.report.unmeasured["steps.mfu"]) != is_known
