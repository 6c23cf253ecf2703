"""Runs an unmodified script up to its first training step, on a machine that may lack the GPUs that it asks for."""

import inspect
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module
from typing import Any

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
from lightning_prof.estimator.tracing.isolation import isolated, variables_set
from lightning_prof.hardware.device import cuda_device_count
from lightning_prof.hooks import commands as hooks
from lightning_prof.hooks.installer import Hook, bound, calling, installed, replacing

_HARDWARE = ("accelerator", "devices", "num_nodes", "strategy", "plugins", "profiler", "logger", "loggers")


class _Script(ExitStack):
    """Stands in for the script's GPUs and other ranks, and notes how it would have used them."""

    def __init__(self, devices: int | None, has_gpus: bool) -> None:
        super().__init__()
        self.devices, self.has_gpus, self.recorder = devices, has_gpus, StepRecorder()
        self.visible = devices or max(cuda_device_count(), 1)
        self.options: dict[str, Any] = {}
        self.fit: dict[str, Any] = {}  # the arguments of `Trainer.fit`

    def prepare(self) -> None:
        # They must have imported torch's own classes before the stand-ins take those names.
        for package in (*hooks.TRAINER_PACKAGES, *hooks.FABRIC_PACKAGES, "torch.distributed.fsdp"):
            with suppress(ImportError):
                import_module(package)
        os.environ["LIGHTNING_PROF"] = "0"
        if self.devices:  # as torchrun sets them
            os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(self.devices), MASTER_ADDR="127.0.0.1")
        self.enter_context(installed([*self._trainer_hooks(), *self._gpu_hooks(), *self._rank_hooks()]))
        for context in (
            large_weights_on_meta(),
            cuda_on_cpu(lambda tensor: self.recorder.weightless.readable(tensor)),
            self.recorder.recording(),
        ):
            self.enter_context(context)

    def _trainer_hooks(self) -> list[Hook]:
        return [
            *bound(hooks.NEW_TRAINER_OR_FABRIC, calling(self._build)),
            *bound(hooks.FIT, calling(self._fit)),
            *bound(hooks.EVALUATION, calling(lambda *_, **__: [{}])),
        ]

    def _gpu_hooks(self) -> list[Hook]:
        found = bound(hooks.LOAD, calling(_load_on_cpu))
        if not self.has_gpus:
            return found
        answers = {
            "is_available": True,
            "device_count": self.visible,
            "get_device_name": "GPU",
            "is_bf16_supported": True,
            "get_device_capability": (8, 0),
        }
        for hook in hooks.GPU_QUESTIONS:
            found += bound([hook], calling(partial(_for_users, answers[hook.name.rpartition(".")[2]])))
        return found

    def _rank_hooks(self) -> list[Hook]:
        def stand_in(strategy: str) -> type:
            return type("Parallel", (ParallelStandIn,), {"on_wrap": partial(self._spread, strategy)})

        return [
            *bound(hooks.PROCESS_GROUP, calling(self._join)),
            *bound(hooks.SPAWN, replacing(self._spawn)),
            *bound(hooks.SYNC_BATCH_NORM, replacing(lambda module, *_, **__: module)),
            *bound(hooks.DDP, replacing(stand_in("ddp"))),
            *bound(hooks.FSDP, replacing(stand_in("fsdp"))),
            *bound(hooks.FULLY_SHARD, replacing(partial(self._spread, "fsdp"))),
        ]

    def _build(self, build: Callable[..., None], runner: Any, **given: Any) -> None:
        """A Trainer or a Fabric is made for one CPU, whatever it asks for."""
        self.options = runner._asked_for = trainer_options(given, self.visible)
        kept = {key: value for key, value in given.items() if key not in _HARDWARE}
        if is_a(runner, "Trainer"):
            package = build.__module__.removesuffix(".trainer.trainer")
            kept["logger"] = import_module(f"{package}.loggers.logger").DummyLogger()
        with variables_set(WORLD_SIZE="1"):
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


def _load_on_cpu(load: Callable[..., Any], f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    return load(f, "cpu", *args, **kwargs)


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
