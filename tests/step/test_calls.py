"""What is made of a step's calls, with times that the tests choose. A trace's operators take the same way."""

import json

import pytest

from lightning_prof.analysis.operators.calls import Call, operations_of
from lightning_prof.analysis.operators.names import ENGINE
from lightning_prof.analysis.operators.summary import StepOperators
from lightning_prof.cli.main import main
from lightning_prof.collectors.operators.work import even_out_hiccups
from lightning_prof.report.lines import Place

LINE = Place("train.py", 7, "forward")


def step(name, shape, forward_s, backward_s, inner=()):
    node = Call(f"{ENGINE}Backward0", (), backward_s, None, 1, inner=[Call("Backward0", ((4,),), inner=list(inner))])
    return StepOperators.of(operations_of([Call(name, (shape,), forward_s, LINE, 1), node]), 2)


def test_a_backward_pass_that_dwarfs_its_forward():
    [slow] = step("aten::unfold", (64, 4096), 0.001, 0.022).scaled(10, 10).slow
    assert (slow.cause, slow.place, slow.backward_s) == ("slow_backward", LINE, pytest.approx(0.2))
    assert step("aten::unfold", (64, 4096), 0.01, 0.03).scaled().slow == []


def test_a_hiccup_of_the_recorded_step_is_no_slow_backward():
    assert step("aten::relu", (64, 64), 0.001, 0.022).scaled(excess_s=0.021).slow == []


def test_a_hiccup_in_a_small_tables_gradient_costs_no_more_than_such_a_table_can():
    [slow] = step("aten::index", (100, 10), 0.0, 0.5, [Call("aten::zero_", ((100, 10),))]).scaled().slow
    assert (slow.cause, slow.backward_s < 1e-4) == ("dense_gradient", True)


def test_a_call_that_is_far_slower_than_its_like_is_evened_out():
    calls = [Call("aten::mm", ((8, 8), (8, 8)), seconds) for seconds in (1.0, 1.2, 9.0)]
    calls.append(Call("aten::mm", ((80, 8), (8, 8)), 9.0))
    even_out_hiccups(calls)
    assert [call.seconds for call in calls] == pytest.approx([1.0, 1.2, 1.2, 9.0])


def findings_in_a_trace(capsys, operators, gpu="NVIDIA A100-SXM4-80GB", kernel="sgemm"):
    """Each of the `operators` is a name, its shapes, its type and the milliseconds of its one kernel."""
    events, now = [], 0
    for number, (name, shapes, dtype, milliseconds) in enumerate(operators, 1):
        arguments = {"Input Dims": shapes, "Input type": [dtype] * len(shapes), "External id": number}
        host, link = {"ph": "X", "pid": 1, "tid": 1}, {"correlation": 100 + number}
        events += [
            {**host, "cat": "cpu_op", "name": name, "ts": 10 * number, "dur": 8, "args": arguments},
            {**host, "cat": "cuda_runtime", "name": "cudaLaunchKernel", "ts": 10 * number + 2, "dur": 2, "args": link},
            {
                **host,
                "pid": 0,
                "cat": "kernel",
                "name": kernel,
                "ts": 100 + now,
                "dur": 1000 * milliseconds,
                "args": link,
            },
        ]
        now += 1000 * milliseconds
    with open("trace.json", "w") as file:
        json.dump({"deviceProperties": [{"id": 0, "name": gpu}], "traceEvents": events}, file)
    assert main(["trace", "trace.json", "--json"]) == 0
    return {finding["kind"]: finding for finding in json.loads(capsys.readouterr().out)["findings"]}


def product(dtype):
    return "aten::mm", [[4096, 4096], [4096, 4096]], dtype, 8


def test_fp32_products_in_a_trace(capsys):
    [finding] = findings_in_a_trace(capsys, [product("float")]).values()
    assert (finding["kind"], finding["seconds_lost"]) == ("precision", pytest.approx(0.008 * (1 - 19.5 / 312)))
    assert ("estimate" in finding["evidence"], "autocast" in finding["advice"]) == (False, True)
    assert findings_in_a_trace(capsys, [product("c10::BFloat16")]) == {}
    assert findings_in_a_trace(capsys, [product("float")], kernel="sm80_xmma_gemm_f32f32_tf32f32_f32") == {}
    assert findings_in_a_trace(capsys, [product("float")], gpu="A GPU of next year") == {}


def test_attention_that_is_written_out_in_a_trace(capsys):
    heads, scores, half = [96, 2048, 64], [96, 2048, 2048], "c10::BFloat16"
    operators = [
        ("aten::bmm", [heads, [96, 64, 2048]], half, 1),
        ("aten::mul", [scores, []], half, 2),
        ("aten::softmax", [scores, []], half, 3),
        ("aten::bmm", [scores, heads], half, 1),
    ]
    [finding] = findings_in_a_trace(capsys, operators).values()
    assert (finding["kind"], finding["seconds_lost"]) == ("slow_operator", pytest.approx(0.005))


@pytest.mark.parametrize("shapes", ["text", [[-1], [[1, 2]], None], [[2**70]], [[]], [[0, 0], [0]]], ids=str)
@pytest.mark.parametrize("name", ["aten::softmax", "aten::sub", "aten::bmm"])
def test_shapes_that_make_no_sense_are_passed_over(name, shapes, capsys):
    assert findings_in_a_trace(capsys, [(name, shapes, "c10::Half", 5)]) == {}
