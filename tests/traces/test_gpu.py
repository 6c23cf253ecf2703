"""What a trace says of the GPU: its figures, and a finding for each planted cause."""

import pytest

from lightning_prof.analysis.findings import find_in_trace
from lightning_prof.analysis.traces.costs import costliest_operators, flame_graphs, own_costs
from lightning_prof.analysis.traces.gpu import gpu_summary
from lightning_prof.report.findings import Change
from lightning_prof.report.lines import Place
from tests.traces.recording import PAGEABLE, PINNED, Recording

FETCH = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"


def training(fetch=10, kernel=2000, kernels=2, before=None, after=None, runtime="cuda"):
    """Five steps of a plain loop that has no marks of ours."""
    run = Recording(runtime)
    for step in range(5):
        with run.inside(f"ProfilerStep#{step}"):
            with run.inside(FETCH):
                run.work(fetch)
            if before:
                before(run)
            for _ in range(kernels):
                run.compute("aten::mm", "gemm", kernel)
            with run.node("MmBackward0"):
                run.compute("aten::mm", "gemm_nt", 2 * kernel)
            if after:
                after(run)
            with run.inside("Optimizer.step#SGD.step"):
                run.compute("aten::add_", "add", 10)
    return run


def findings(run):
    return find_in_trace(gpu_summary(run.trace()))


def test_idle_time_and_exposed_communication():
    run = Recording()
    run.launch("gemm", 1000)  # from 5 to 1005
    run.now = 595
    run.launch("ncclKernel_AllReduce", 1005, stream=9)  # from 600 to 1605
    run.now = 1900
    run.launch("add", 100)  # from 1905 to 2005
    gpu = gpu_summary(run.trace())
    assert (gpu.span_s, gpu.idle_share) == pytest.approx((0.002, 0.15))
    assert (gpu.communication_s, gpu.exposed_communication_s) == pytest.approx((1005e-6, 600e-6))
    assert [kernel.name for kernel in gpu.kernels] == ["ncclKernel_AllReduce", "gemm", "add"]
    assert sum(gap.idle_s for gap in gpu.gaps) == pytest.approx(300e-6)


@pytest.mark.parametrize("kernel", ["ncclKernel_AllReduce", "multimem_all_reduce_kernel<c10::BFloat16, 16>"])
@pytest.mark.parametrize(("length", "kinds"), [(600, []), (6000, ["collective_bound"])])
def test_exposed_communication_is_a_finding_once_it_is_long(kernel, length, kinds):
    run = Recording()
    run.launch("gemm", 1000)
    run.launch(kernel, length)
    assert [finding.kind for finding in findings(run)] == kinds


@pytest.mark.parametrize("runtime", ["cuda", "hip"])
def test_freeing_memory_is_the_allocators_cost_and_no_sync_of_the_users(runtime):
    def frees(run):
        with run.operator("aten::convolution"):
            run.call("Free", 20_000)

    [finding] = findings(training(after=frees, runtime=runtime))
    assert (finding.kind, f"{runtime}Free in aten::convolution" in finding.evidence) == ("gpu_idle", True)
    assert ("allocator" in finding.advice, ".item()" in finding.advice) == (True, False)


def test_kernels_go_to_the_phase_that_launched_them_whenever_they_run():
    by_phase = gpu_summary(training().trace()).device_s_by_phase
    assert by_phase == pytest.approx({"gradient/forward": 0.02, "gradient/backward": 0.02, "gradient/optimizer": 5e-5})


def test_a_busy_gpu_has_no_findings_although_the_host_works_and_waits():
    def copy(run):
        run.copy(PINNED, 20, 2**20)

    assert findings(training(fetch=3000, before=copy)) == []
    assert findings(training(after=Recording.item)) == []


def test_a_slow_loader_starves_the_gpu():
    [finding] = findings(training(fetch=20_000))
    assert (finding.kind, finding.phase) == ("gpu_idle", "gradient/data")
    assert finding.seconds_lost == pytest.approx(4 * 0.012, rel=0.01)


def test_tiny_kernels_are_bound_by_their_launches():
    [finding] = findings(training(kernel=2, kernels=100))
    assert (finding.kind, finding.phase) == ("gpu_idle", "gradient/forward")
    assert "torch.compile" in finding.advice


def test_the_function_that_starves_the_gpu_is_named():
    def augment(run):
        with run.function("train.py(12): augment"), run.function("random.py(300): randint"):
            run.work(20_000)

    [finding] = findings(training(before=augment))
    assert (finding.kind, finding.place) == ("gpu_idle", Place("train.py", 12, "augment"))


@pytest.mark.parametrize("runtime", ["cuda", "hip"])
def test_a_sync_is_blamed_for_the_idle_time_that_it_uncovers(runtime):
    def log(run):
        with run.function("train.py(30): log"):
            run.item()

    run = training(fetch=3000, after=log, runtime=runtime)
    [finding] = findings(run)
    assert (finding.kind, finding.place.function) == ("host_sync", "log")
    assert finding.seconds_lost == pytest.approx(4 * 0.003, rel=0.02)
    assert [(sync.name, sync.calls) for sync in gpu_summary(run.trace()).syncs] == [("aten::item", 5)]


def test_a_pageable_copy_is_named_and_ranks_by_the_time_that_it_holds_the_host():
    run = training(before=lambda run: run.copy(PAGEABLE, 3000, 2**24))
    [finding] = findings(run)
    assert (finding.kind, finding.changes) == ("transfer_bound", [Change("pin_memory", True)])
    [copies] = gpu_summary(run.trace()).copies
    assert (copies.calls, copies.bytes) == (5, 5 * 2**24)
    assert costliest_operators(run.trace(), {})["gradient/forward"][0].name == "aten::copy_"


def test_flame_graphs_and_layers_take_backward_from_the_autograd_thread():
    run = Recording()
    with run.inside("gradient/forward"):
        with run.inside("layer: head"), run.operator("aten::linear", **{"Sequence number": 4}):
            run.compute("aten::addmm", "gemm", 400)
        run.launch("triton_fused", 50)
    with run.inside("gradient/backward"), run.node("AddmmBackward0", **{"Sequence number": 4}):
        run.compute("aten::mm", "gemm_nt", 900)
    trace = run.trace({"gradient/forward", "gradient/backward"})
    graphs = flame_graphs(trace, "fit")
    assert [(stack[:2], stack[-2:], time) for stack, time in graphs["backward"].items()] == [
        (("gradient", "backward"), ("aten::mm", "gemm_nt"), 900_000)
    ]
    assert graphs["forward"] == {
        ("gradient", "forward", "aten::linear", "aten::addmm", "gemm"): 400_000,
        ("gradient", "forward", "triton_fused"): 50_000,
    }
    costs = costliest_operators(trace, {})["gradient/forward"]
    assert [cost.name for cost in costs] == ["aten::addmm", "triton_fused", "aten::linear"]
    head = own_costs(trace, {})["layer: head"]
    assert (head.forward_s, head.backward_s) == pytest.approx((400e-6, 900e-6))


def test_host_stacks_sum_to_their_phase():
    run = Recording()
    run.add("python_function", "loop.py(1): run", -50, 500)
    run.add("user_annotation", "gradient/forward", 0, 100)
    run.add("python_function", "model.py(9): forward", 5, 80)
    run.add("cpu_op", "aten::add", 10, 30)
    assert flame_graphs(run.trace({"gradient/forward"}), "fit")["forward"] == {
        ("gradient", "forward"): 20_000,
        ("gradient", "forward", "model.py(9): forward"): 50_000,
        ("gradient", "forward", "model.py(9): forward", "aten::add"): 30_000,
    }
