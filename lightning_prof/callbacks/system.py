"""Describes the machine, the model and the Trainer's settings."""

import os
import platform
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from lightning_prof.callbacks.tool import Tool
from lightning_prof.hardware.device import CudaDevice
from lightning_prof.report.schema import Report
from lightning_prof.report.sections import Settings, System

_LOADER_SETTINGS = {"batch_size": int, "num_workers": int, "persistent_workers": bool, "pin_memory": bool}


def usable_cpus() -> int | None:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


class SystemFacts(Tool):
    job = "describing the system"

    def set_up(self) -> None:
        trainer, device = self.session.trainer, self.session.device
        self._settings = Settings(sync_device=self.session.options.sync_device)
        self._system = System(
            platform=f"{platform.system()} {platform.machine()}",
            cpu_count=usable_cpus(),
            torch_threads=torch.get_num_threads(),
            python=platform.python_version(),
            torch=str(torch.__version__),
            lightning=_lightning_version(trainer),
            cuda=torch.version.cuda,
            device=device.kind,
            precision=str(trainer.precision),
            strategy=type(trainer.strategy).__name__,
            world_size=trainer.world_size,
            module=type(self.session.module).__name__,
        )
        if isinstance(device, CudaDevice):
            self._system.gpu_name, self._system.gpu_memory_bytes = device.name(), device.total_bytes()

    def start(self) -> None:
        trainer, settings = self.session.trainer, self._settings
        self._count_parameters()
        if self.session.stage == "fit":
            settings.accumulate_grad_batches = trainer.accumulate_grad_batches
            settings.log_every_n_steps = trainer.log_every_n_steps
        self._read_loader(self.session.probe.loaders(), _LOADER_SETTINGS)
        self._read_validation_loader()

    def stop(self, error: BaseException | None) -> None:
        self._count_parameters()  # lazy layers have their shapes by now
        if self._settings.val_num_workers is None:
            self._read_validation_loader()  # it is made late where the first epoch has no validation

    def _read_loader(self, loaders: list[Any], names: Iterable[str], prefix: str = "") -> None:
        for name in names if loaders else ():
            if isinstance(value := getattr(loaders[0], name, None), _LOADER_SETTINGS[name]):
                setattr(self._settings, prefix + name, value)

    def _read_validation_loader(self) -> None:
        self._read_loader(self.session.probe.validation_loaders(), ("num_workers", "persistent_workers"), "val_")

    def _count_parameters(self) -> None:
        parameters = [parameter for parameter in self.session.module.parameters() if not is_lazy(parameter)]
        self._system.parameters = sum(parameter.numel() for parameter in parameters)
        self._system.trainable_parameters = sum(
            parameter.numel() for parameter in parameters if parameter.requires_grad
        )

    def describe(self, report: Report) -> None:
        report.system, report.settings = self._system, self._settings
        kind = self.session.device.kind
        if report.timeline == "device":
            return
        if kind == "cpu":
            reason = "the run was on the CPU"
        elif self.session.device.is_cuda:
            reason = "CUDA events could not be read, so host times show launches only"
        elif self.session.options.sync_device:
            reason = f"{kind} has no timing events; sync_device makes host times include its work"
        else:
            reason = f"{kind} has no timing events, so host times show launches only; set sync_device=True"
        report.unmeasured["device_s"] = reason


def _lightning_version(trainer: Any) -> str:
    packages = (kind.__module__.partition(".")[0] for kind in type(trainer).__mro__)
    return str(sys.modules["pytorch_lightning" if "pytorch_lightning" in packages else "lightning"].__version__)
