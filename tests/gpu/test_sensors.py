"""NVML's figures: against a stand-in for the driver, against a machine that has none, and on a real GPU."""

import itertools
import os
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import pynvml
import pytest
from lightning.pytorch.callbacks import LambdaCallback

from lightning_prof.engine import background
from lightning_prof.report.gpu import Sensors
from tests.callbacks.test_device_time import OnDevice
from tests.processes import run_script
from tests.toys import loader, merged_from, profile

HEAT = 0x20


@pytest.fixture
def driver(monkeypatch):
    """Its answers can be changed. It knows the GPU by its UUID alone."""
    energy, threads = itertools.count(10**9, 5000), set()
    processes = [SimpleNamespace(pid=os.getpid(), usedGpuMemory=9), SimpleNamespace(pid=1, usedGpuMemory=2 * 10**9)]
    answers = {
        "UtilizationRates": SimpleNamespace(gpu=97),
        "PowerUsage": 310_000,
        "ClockInfo": 1100,
        "MaxClockInfo": 1410,
        "CurrentClocksEventReasons": HEAT,
        "ComputeRunningProcesses": processes,
        "TotalEnergyConsumption": energy,
        "HandleByUUID": "GPU-5f2c",
    }

    def answering(name):
        def answer(handle, *_):
            threads.add(threading.current_thread())
            if handle != answers["HandleByUUID"]:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
            if answers[name] is None:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return next(energy) if answers[name] is energy else answers[name]

        return answer

    for name in answers:
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", answering(name))
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: None)
    yield answers
    assert threading.current_thread() not in threads


@pytest.fixture
def watched(cuda, monkeypatch):
    monkeypatch.setattr(background, "PAUSE_S", 0.01)
    return lambda: profile(OnDevice(cuda), LambdaCallback(on_train_epoch_end=lambda *_: time.sleep(0.3)))


def test_the_figures(driver, watched, capsys):
    sensors = watched().gpu.sensors
    count = sensors.readings
    assert sensors == Sensors(count, pytest.approx(0.97), 310, 5 * (count - 1), 1100, 1410, {"heat": 1.0}, 2 * 10**9)
    assert "utilization 97% · 310 W" in capsys.readouterr().out


def test_under_mig_and_in_a_container_some_are_null(driver, watched):
    driver.update(HandleByUUID="MIG-5f2c", UtilizationRates=None, ComputeRunningProcesses=[])
    report = watched()
    sensors = report.gpu.sensors
    assert (sensors.utilization, sensors.other_processes_bytes, sensors.power_w) == (None, None, 310)
    assert report.unmeasured["gpu.sensors.utilization"] == "NVML says: Not Supported, for a MIG instance"
    assert "container" in report.unmeasured["gpu.sensors.other_processes_bytes"]


def test_with_no_driver_for_this_gpu_all_are_null(watched):
    report = watched()
    assert (report.gpu.sensors, report.warnings) == (None, [])
    assert report.unmeasured["gpu.sensors"].startswith("NVML says: ")


@pytest.mark.parametrize(("clock_mhz", "is_named"), [(900, True), (1390, False)])
def test_a_throttled_gpu_is_a_stragglers_cause(cuda, clock_mhz, is_named):
    class Slow(OnDevice):
        def training_step(self, batch, batch_idx):
            cuda.launch(40)
            return super().training_step(batch, batch_idx)

    quick, slow = (profile(module(cuda), train=loader(30)) for module in (OnDevice, Slow))
    quick.gpu.sensors = Sensors(9, clock_mhz=1400, throttled={"power": 1.0})
    slow.gpu.sensors = Sensors(9, clock_mhz=clock_mhz, throttled={"heat": 0.9, "power": 0.2})
    [finding] = merged_from(quick, replace(slow, rank=1)).findings
    assert (finding.kind, "throttled by heat" in finding.evidence) == ("straggler", is_named)


@pytest.mark.gpu
def test_on_a_real_gpu():
    from tests.callbacks.test_gpu import on_gpu

    report = on_gpu(LambdaCallback(on_train_epoch_end=lambda *_: time.sleep(1.5)), steps=40)
    sensors = report.gpu.sensors
    assert (sensors.power_w > 10, 0 < sensors.clock_mhz <= sensors.max_clock_mhz, report.warnings) == (True, True, [])


@pytest.mark.slow
@pytest.mark.parametrize(("switch", "uses_tf32"), [("fp32_precision = 'tf32'", True), ("allow_tf32 = False", False)])
def test_tf32_is_read_whichever_switch_a_script_has_set(switch, uses_tf32):
    source = f"""
        import torch
        from lightning_prof.hardware.device import products_use_tf32

        torch.backends.cuda.matmul.{switch}
        print(products_use_tf32())
    """
    assert run_script(source).stdout.strip() == str(uses_tf32)
