"""The fixtures that every test can use, and the checks after each."""

import gc
import os
import sys
import time
from contextlib import closing
from functools import cache
from importlib.metadata import entry_points
from types import SimpleNamespace

import pytest
import torch
from lightning.fabric.utilities import registry

from lightning_prof._threads import own_threads
from lightning_prof.collectors import process
from lightning_prof.collectors.memory import objects
from lightning_prof.engine import history, interlude, output
from lightning_prof.engine import run as engine
from lightning_prof.hardware import device, host
from lightning_prof.hooks.dynamo import uses_compile
from lightning_prof.recording import device_timeline
from lightning_prof.recording.marks import this_thread
from tests.sampled_clock import SampledClock
from tests.simulated_cuda import AutogradThread, RealTime, SimulatedCuda
from tests.toys import CLOCK

_test_modules = set()
registry.entry_points = cache(entry_points)  # or each Trainer would read every installed package's


def pytest_collectreport(report):
    _test_modules.update(item.module.__name__ for item in report.result if isinstance(item, pytest.Function))


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """The tests import a million objects, which each full collection and each search for a model would go through."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    """Triton prints a list of leaks if its classes are not collected at exit."""
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _is_a_program_of_its_own(request, monkeypatch):
    """A run looks for memory in all of the user's modules, and the other test files are no part of this one's."""
    used = {getattr(value, "__module__", None) for value in vars(request.module).values() if callable(value)}
    for name in _test_modules - used - {request.module.__name__}:
        monkeypatch.delitem(sys.modules, name, raising=False)


@pytest.fixture(autouse=True)
def _pytest_owns_no_memory(monkeypatch):
    """A test's locals lead to the whole of pytest, which each run would go through."""
    is_opaque = objects._is_opaque
    monkeypatch.setattr(objects, "_is_opaque", lambda kind: is_opaque(kind) or "_pytest." in type.__repr__(kind))


@pytest.fixture(autouse=True)
def _runs_in_its_own_folder_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    environment = dict(os.environ)
    yield
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        if name not in environment:
            os.environ.pop(name, None)
    interlude.end()
    recorder, this_thread.recorder = this_thread.recorder, None
    assert recorder is None, "a recorder is still active"
    assert [thread.name for thread in own_threads()] == []
    assert sys.getswitchinterval() == pytest.approx(0.005)
    assert not [hook for hook in gc.callbacks if "lightning_prof" in getattr(hook, "__module__", "")]
    assert not torch._C._autograd._profiler_enabled()


@pytest.fixture(autouse=True)
def _draws_figures_only_where_asked(request, monkeypatch):
    """They take most of a second, which hundreds of tiny runs cannot afford."""
    if not request.node.get_closest_marker("page"):
        monkeypatch.setattr(output.Output, "_save_page", lambda self, report: None)


@pytest.fixture(autouse=True)
def _never_queues_for_a_cpu(monkeypatch):
    """The tests compete with each other. Those that are about contention start a process of their own."""
    monkeypatch.setattr(process, "queued_seconds", lambda native_id: 0.0)


@pytest.fixture(autouse=True)
def _is_the_first_run_of_its_process(monkeypatch):
    monkeypatch.setattr(history, "of_this_process", history.History())


@pytest.fixture(autouse=True)
def _has_compiled_nothing():
    """A run sets fewer hooks in a process that uses `torch.compile`."""
    if uses_compile():
        torch.compiler.reset()
    assert not uses_compile()


@pytest.fixture(autouse=True)
def _has_no_earlier_peak():
    host.reset_host_peak()


@pytest.fixture
def many_objects():
    """They make each garbage collection take tens of milliseconds."""
    return [[] for _ in range(1_500_000)]


@pytest.fixture
def _sampler_off_real_time(request, monkeypatch):
    """A sample in real time would stand for whatever the machine was busy with."""
    return None if request.node.get_closest_marker("real_sampler") else SampledClock(monkeypatch)


@pytest.fixture
def clock(monkeypatch, _sampler_off_real_time):
    """The profiler reads a clock that moves only when a toy spends time. The sampler sees none of that time."""
    CLOCK.now = 0.0
    monkeypatch.setattr(engine, "clock", CLOCK)
    monkeypatch.setattr(host, "process_age_s", CLOCK)  # the process starts with the test
    return CLOCK


@pytest.fixture
def sampled_clock(clock, _sampler_off_real_time, monkeypatch):
    """`time.sleep` moves the clock too, and the sampler sees that time."""
    monkeypatch.setattr(time, "sleep", _sampler_off_real_time.sleep)
    return _sampler_off_real_time


def _simulate_cuda(clock, monkeypatch):
    simulated = SimulatedCuda(clock)
    monkeypatch.setattr(
        device, "torch", SimpleNamespace(cuda=simulated, backends=torch.backends, device=torch.device, nn=torch.nn)
    )
    monkeypatch.setattr(engine, "open_device", lambda _: device.CudaDevice(torch.device("cuda", 0)))
    waiting = SimpleNamespace(monotonic=time.monotonic, sleep=lambda seconds: clock.spend(1000 * seconds))
    monkeypatch.setattr(device_timeline, "time", waiting)
    return simulated


@pytest.fixture
def cuda(clock, monkeypatch):
    """The profiler sees a simulated GPU, while the tensors stay on the CPU."""
    return _simulate_cuda(clock, monkeypatch)


@pytest.fixture
def autograd_thread(monkeypatch):
    variable = torch.autograd.Variable
    with closing(AutogradThread(variable._execution_engine)) as thread:
        monkeypatch.setattr(variable, "_execution_engine", thread)
        yield


@pytest.fixture
def sampled_cuda(sampled_clock, autograd_thread, monkeypatch):
    return _simulate_cuda(sampled_clock, monkeypatch)


@pytest.fixture
def cuda_in_real_time(autograd_thread, monkeypatch):
    return _simulate_cuda(RealTime(), monkeypatch)
