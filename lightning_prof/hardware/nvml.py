"""Every call that the profiler makes to NVML, the driver's monitoring library. None of them touches a CUDA stream."""

import os
from collections.abc import Callable
from typing import Any

import pynvml

# NVML's bits for why the clocks are lowered, without those for being idle or for a setting.
_THROTTLES = {"power": 0x4 | 0x80, "heat": 0x20 | 0x40, "hardware": 0x8, "other GPUs": 0x10}


class NvmlError(Exception):
    """Its text says why a figure cannot be read."""


class GpuSensors:
    """The sensors of one GPU or MIG instance. Each method may raise `NvmlError`."""

    def __init__(self, uuid: str) -> None:
        _ask(pynvml.nvmlInit)
        self._is_mig = False
        try:
            self._handle = _ask(pynvml.nvmlDeviceGetHandleByUUID, f"GPU-{uuid}")
        except NvmlError:
            self._handle = _ask(pynvml.nvmlDeviceGetHandleByUUID, f"MIG-{uuid}")
            self._is_mig = True

    def _read(self, function: Callable[..., Any], *args: object) -> Any:
        try:
            return _ask(function, self._handle, *args)
        except NvmlError as error:
            raise NvmlError(f"{error}, for a MIG instance" if self._is_mig else str(error)) from None

    def utilization(self) -> float:
        return float(self._read(pynvml.nvmlDeviceGetUtilizationRates).gpu) / 100

    def power_w(self) -> float:
        return float(self._read(pynvml.nvmlDeviceGetPowerUsage)) / 1000

    def energy_j(self) -> float:
        """The energy used since the driver was loaded."""
        return float(self._read(pynvml.nvmlDeviceGetTotalEnergyConsumption)) / 1000

    def clock_mhz(self) -> float:
        return float(self._read(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM))

    def max_clock_mhz(self) -> float:
        return float(self._read(pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_SM))

    def throttled(self) -> list[str]:
        bits = self._read(pynvml.nvmlDeviceGetCurrentClocksEventReasons)
        return [reason for reason, mask in _THROTTLES.items() if bits & mask]

    def other_processes_bytes(self) -> int:
        processes = self._read(pynvml.nvmlDeviceGetComputeRunningProcesses)
        held = {process.pid: process.usedGpuMemory for process in processes}
        if held.pop(os.getpid(), None) is None:
            raise NvmlError("NVML does not list this process's memory, as happens in a container")
        return sum(used for used in held.values() if used is not None)

    def close(self) -> None:
        """Let go of NVML. It counts its users, so it stays open for the others."""
        _ask(pynvml.nvmlShutdown)


def _ask(function: Callable[..., Any], *args: object) -> Any:
    try:
        return function(*args)
    except pynvml.NVMLError as error:
        raise NvmlError(f"NVML says: {error}") from None
