"""Runs an unmodified script up to its first training step, on a machine that may lack the GPUs that it asks for."""

import inspect
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial, wraps
from importlib import import_module
from typing import Any
from unittest import mock

import torch
from torch import distributed, nn

from lightning_prof._errors import InputError
from lightning_prof._origins import is_a, library_of
from lightning_prof.estimator.api import estimate
from lightning_prof.estimator.experiments.recorder import ParallelStandIn, StepRecorder, Stopped
from lightning_prof.estimator.experiments.replay import replayed
from lightning_prof.estimator.experiments.trainer import estimate_fit, large_weights_on_meta, trainer_options
from lightning_prof.estimator.result import Estimate
from lightning_prof.estimator.tracing.devices import cuda_on_cpu
from lightning_prof.estimator.tracing.errors import place_and_cause
from lightning_prof.estimator.tracing.isolation import isolated
from lightning_prof.hardware.device import cuda_device_count

_HARDWARE = ("accelerator", "devices", "num_nodes", "strategy", "plugins", "profiler", "logger", "loggers")


class _Script(ExitStack):
    """Stands in for the script's GPUs and other ranks, and notes how it would have used them."""

    def __init__(self, devices: int | None, has_gpus: bool) -> None:
        super().__init__()
        self.devices, self.has_gpus, self.recorder = devices, has_gpus, StepRecorder()
        self.visible = devices or max(cuda_device_count(), 1)
        self.options: dict[str, Any] = {}
        self.fit: dict[str, Any] = {}  # the arguments of `Trainer.fit`

    def _replace(self, name: str, value: Any) -> None:
        self.enter_context(mock.patch(name, value))

    def _wrap(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        """`replacement` gets the original first. The signature stays, because LightningCLI reads it."""
        original = getattr(owner, name)
        self.enter_context(
            mock.patch.object(owner, name, wraps(original)(lambda *a, **k: replacement(original, *a, **k)))
        )

    def prepare(self) -> None:
        for package in ("lightning.pytorch", "pytorch_lightning", "lightning.fabric", "lightning_fabric"):
            with suppress(ImportError):
                self._take_over(getattr(import_module(package), "Fabric" if "fabric" in package else "Trainer"))
        os.environ["LIGHTNING_PROF"] = "0"
        if self.devices:  # as torchrun sets them
            os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(self.devices), MASTER_ADDR="127.0.0.1")
        answers = {"is_available": True, "device_count": self.visible, "get_device_name": "GPU"}
        answers |= {"is_bf16_supported": True, "get_device_capability": (8, 0)}
        for name, answer in answers.items() if self.has_gpus else ():
            self._wrap(torch.cuda, name, partial(_for_users, answer))
        self._wrap(distributed, "init_process_group", self._join)
        self._wrap(torch, "load", lambda load, f, map_location=None, *a, **k: load(f, "cpu", *a, **k))
        self._replace("torch.multiprocessing.spawn", self._spawn)
        self._replace("torch.nn.SyncBatchNorm.convert_sync_batchnorm", lambda module, *_, **__: module)
        self._replace("torch.distributed.fsdp.fully_shard", partial(self._spread, "fsdp"))
        for name, strategy in (
            ("nn.parallel.DistributedDataParallel", "ddp"),
            ("nn.parallel.distributed.DistributedDataParallel", "ddp"),
            ("distributed.fsdp.FullyShardedDataParallel", "fsdp"),
        ):
            self._replace(
                f"torch.{name}", type("Parallel", (ParallelStandIn,), {"on_wrap": partial(self._spread, strategy)})
            )
        for context in (
            large_weights_on_meta(),
            cuda_on_cpu(lambda tensor: self.recorder.weightless.readable(tensor)),
            self.recorder.recording(),
        ):
            self.enter_context(context)

    def _take_over(self, kind: type) -> None:
        self._wrap(kind, "__init__", self._build)
        if hasattr(kind, "fit"):
            self._wrap(kind, "fit", self._fit)
            for name in ("validate", "test", "predict"):
                self._wrap(kind, name, lambda *_, **__: [{}])

    def _build(self, build: Callable[..., None], runner: Any, **given: Any) -> None:
        """A Trainer or a Fabric is made for one CPU, whatever it asks for."""
        self.options = runner._asked_for = trainer_options(given, self.visible)
        kept = {key: value for key, value in given.items() if key not in _HARDWARE}
        if is_a(runner, "Trainer"):
            package = build.__module__.removesuffix(".trainer.trainer")
            kept["logger"] = import_module(f"{package}.loggers.logger").DummyLogger()
        with mock.patch.dict(os.environ, WORLD_SIZE="1"):
            build(runner, accelerator="cpu", devices=1, **kept)

    def _fit(self, fit: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self.fit = inspect.signature(fit).bind(*args, **kwargs).arguments
        raise Stopped

    def _join(self, join: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        asked = inspect.signature(join).bind(*args, **kwargs).arguments.get("world_size", -1)
        self.visible = asked if asked > 0 else self.visible
        store = import_module("torch.testing._internal.distributed.fake_pg").FakeStore()
        join("fake", rank=0, world_size=self.visible, store=store)
        self.callback(lambda: distributed.is_initialized() and distributed.destroy_process_group())

    def _spawn(self, fn: Callable[..., None], args: Any = (), nprocs: int = 1, *_: Any, **__: Any) -> None:
        self.visible = nprocs
        fn(0, *args)

    def _spread(self, strategy: str, module: nn.Module, **_: Any) -> nn.Module:
        self.options |= {"strategy": strategy, "devices": self.visible}
        return module


def _for_users(answer: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Libraries are told the truth, since they would go on to use the GPU."""
    return answer if library_of(sys._getframe(2).f_code.co_filename) is None else original(*args, **kwargs)


def _run_until_stopped(run: Callable[[], None]) -> None:
    """The script's `finally` blocks run as it is stopped, and may fail over a model that has no weights."""
    try:
        run()
    except BaseException as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, Stopped):
            cause = cause.__context__
        if cause is None:
            raise


def estimate_script(name: str, run: Callable[[], None], gpu: str | None, devices: int | None) -> Estimate:
    """`run` runs the script. `devices` is how many GPUs it is told that there are."""
    with isolated(), _Script(devices, has_gpus=str(gpu).strip().lower() != "cpu") as script:
        script.prepare()
        try:
            _run_until_stopped(run)
        except InputError:
            raise
        except SystemExit as ending:
            if ending.code:
                advice = "Its own arguments follow its name, and those of estimate come before."
                raise InputError(f"{name} exited with {ending.code!r} before it trained. {advice}") from None
        except Exception as error:
            needs_launcher = isinstance(error, KeyError) and str(error).endswith(("RANK'", "WORLD_SIZE'"))
            advice = " For a script that torchrun starts, give --devices N." if needs_launcher else ""
            raise InputError(f"{name} failed before it trained{place_and_cause(error)}.{advice}") from error
    if fit := script.fit:
        trainer, loaders = fit["self"], {stage: fit.get(f"{stage}_dataloaders") for stage in ("train", "val")}
        datamodule = loaders.pop("train") if is_a(loaders["train"], "LightningDataModule") else fit.get("datamodule")
        return estimate_fit(trainer, fit["model"], datamodule, loaders, trainer._asked_for, gpu)
    module, batch, options, notes = replayed(script.recorder, name)
    chosen = {
        key: value for key, value in script.options.items() if key in ("devices", "strategy") or value == "16-mixed"
    }
    result = estimate(module, batch, gpu=gpu, **options | chosen)
    result.left_out.extend(notes)
    return result
