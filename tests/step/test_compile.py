"""What is read from Dynamo's records, and when a graph break is a finding."""

import sys
import traceback

import pytest
import torch
from torch import nn

from lightning_prof.analysis.findings import find
from lightning_prof.render.tables import compile_table
from lightning_prof.render.wording.steps import step_facts
from lightning_prof.sampler.bytecode import Function
from lightning_prof.sampler.kinds import region_of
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
