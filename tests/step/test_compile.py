"""What is read from Dynamo's records, and when a graph break is a finding."""

import sys
import traceback
from pathlib import Path
from statistics import fmean

import pytest
import torch
from torch import nn

from lightning_prof import Report
from lightning_prof.analysis.findings import find
from lightning_prof.render.tables import compile_table
from lightning_prof.render.wording.steps import step_facts
from lightning_prof.sampler.bytecode import Function
from lightning_prof.sampler.kinds import kind_of_frame, region_of
from tests.processes import python
from tests.step.programs import kinds, line_of, train, train_layer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_compiler")]
LAYER = nn.Linear(4, 4)


def run(function, **options):
    compiled = torch.compile(function, backend="eager")
    return train(LAYER, lambda rows: compiled(rows).sum(), [torch.ones(2, 4)] * 40, **options)


def with_samples(report, uncompiled_s, in_graphs_s):
    report.internal.update({"clues.uncompiled_s": uncompiled_s, "clues.in_graphs_s": in_graphs_s})
    return find(report)


def whole(rows):
    return LAYER(rows).sin()


def branching(rows):
    rows = LAYER(rows)
    if rows.isnan().any():  # here
        raise ValueError
    return LAYER(rows)


def breaking_in_a_loop(rows):
    for _ in range(3):
        rows = LAYER(rows)
        print(end="")  # here
    return rows


@pytest.mark.usefixtures("clock")
def test_one_graph():
    report = run(whole)
    compiled = report.compile
    assert (compiled.graphs, compiled.graph_breaks, compiled.eager_functions, compiled.seconds > 0) == (1, [], [], True)
    assert with_samples(report, 0.7, 0.04) == []  # a small model's time goes into entering it
    assert train_layer(LAYER, torch.ones(2, 4)).compile is None  # a later run has compiled nothing


@pytest.mark.usefixtures("clock")
def test_a_harmless_break_is_a_row():
    report = run(branching)
    [found] = report.compile.graph_breaks
    assert (found.place.line, found.place.function, "branching" in found.reason) == (
        line_of(branching),
        "branching",
        True,
    )
    assert (report.compile.graphs, kinds(report), with_samples(report, 0.1, 0.64)) == (2, [], [])
    assert f"a graph break at test_compile.py:{found.place.line}" in step_facts(report)["Compile"]
    assert len(compile_table(report).rows) == 1
    [finding] = with_samples(report, 0.6, 0.14)
    assert (finding.kind, finding.place, "torch.where" in finding.advice) == ("graph_break", found.place, True)


@pytest.mark.usefixtures("clock")
def test_a_break_in_a_loop_leaves_the_function_eager():
    report = run(breaking_in_a_loop)
    assert [eager.place.function for eager in report.compile.eager_functions] == ["breaking_in_a_loop"]
    [finding] = with_samples(report, 0.7, 0.0)
    assert (finding.kind, finding.place.line) == ("graph_break", line_of(breaking_in_a_loop))


@pytest.mark.usefixtures("clock")
def test_a_stack_shows_whether_it_is_in_a_graph():
    regions = []

    def note_region():
        regions.append(region_of([Function(frame.f_code) for frame, _ in traceback.walk_stack(sys._getframe())]))

    def backend(graph, inputs):
        graph.register_forward_pre_hook(lambda *_: note_region())
        return graph

    @torch.compile(backend=backend)
    def function(rows):
        rows = rows.sin()
        torch.compiler.disable(note_region)()
        return rows

    function(torch.ones(2))
    note_region()
    assert regions == ["graph", "uncompiled", None]


def test_what_a_script_compiles_before_its_first_backward_pass_is_reported():
    Path("train.py").write_text(
        "import torch\n"
        "layer = torch.nn.Linear(4, 4)\n"
        "optimizer = torch.optim.SGD(layer.parameters())\n"
        "@torch.compile(backend='eager')\n"
        "def loss_of(rows):\n"
        "    rows = layer(rows)\n"
        "    print(end='')\n"
        "    return rows.sin().sum()\n"
        "for _ in range(5):\n"
        "    loss_of(torch.ones(2, 4)).backward()\n"
        "    optimizer.step()\n"
    )
    python("-m", "lightning_prof", "run", "train.py")
    compiled = Report.load("profile").compile
    assert (compiled.graphs, [found.place.line for found in compiled.graph_breaks]) == (2, [7])


class Counter:
    name = ""


def guarded(rows):
    rows = LAYER(rows)
    return rows * len(Counter.name)  # here


@pytest.mark.usefixtures("clock")
def test_recompiling_up_to_the_limit():
    report = run(guarded, each_step=lambda step: setattr(Counter, "name", "x" * step))
    [again], [eager] = report.recompiles, report.compile.eager_functions
    assert (again.count, again.place.line, again.reason.endswith("name == 'xx'")) == (5, line_of(guarded), True)
    assert (eager.place.function, eager.hit_limit, ".name == " in eager.reason) == ("guarded", True, True)
    [finding] = [finding for finding in with_samples(report, 0.7, 0.04) if finding.kind == "graph_break"]
    assert ("limit" in finding.evidence, "That text changes" in finding.advice) == (True, True)


def breaking_in_each_block(rows):
    for length in range(12):
        rows = named_block(rows, "b" * length)
    return LAYER(rows)


def named_block(rows, name):
    rows = rows.sin()
    if rows.isnan().any():
        raise ValueError(name)
    return rows + len(name)


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize("function", [guarded, breaking_in_each_block])
def test_a_function_at_the_limit_is_a_finding_wherever_its_time_matters(function):
    report = run(function, each_step=lambda step: setattr(Counter, "name", "x" * step))
    assert any(eager.hit_limit for eager in report.compile.eager_functions)
    report.recompiles = []  # as when the limit is reached in warm-up
    assert [finding.kind for finding in with_samples(report, 0.2, 0.54)] == ["graph_break"]
    assert with_samples(report, 0.02, 0.72) == []
    report.steps.count = 5000  # the steps of a small model
    assert [finding.kind for finding in with_samples(report, 0.6, 0.14)] == ["graph_break"]


def test_guards_are_compilation_while_they_are_built_and_not_when_they_run():
    kinds_of_guards = []

    def note_kind(frame, event, argument):
        if event == "call" and frame.f_code.co_filename.endswith("_dynamo/guards.py"):
            codes = [caller.f_code for caller, _ in traceback.walk_stack(frame)]
            kinds_of_guards.append(any(kind_of_frame(code.co_filename, code.co_name) == "compile" for code in codes))

    compiled, answers = torch.compile(whole, backend="aot_eager"), []
    for _ in range(2):
        sys.setprofile(note_kind)
        try:
            compiled(torch.ones(2, 4))
        finally:
            sys.setprofile(None)
        answers.append(kinds_of_guards[:])
        kinds_of_guards.clear()
    assert fmean(answers[0]) > 0.9
    assert answers[1]
    assert not any(answers[1])
