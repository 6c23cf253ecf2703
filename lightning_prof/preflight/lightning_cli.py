"""Gets what an estimate needs out of a LightningCLI config, without holding a large model's weights."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import nn

from lightning_prof._errors import InputError, did_you_mean
from lightning_prof.hardware.device import cuda_device_count
from lightning_prof.preflight.estimator import estimate
from lightning_prof.preflight.result import Estimate
from lightning_prof.preflight.settings import whole_number
from lightning_prof.preflight.tracing.errors import place_and_cause
from lightning_prof.preflight.tracing.isolation import isolated
from lightning_prof.preflight.tracing.trace import lightning_of
from lightning_prof.tensors.batches import full_batch_size

_REAL_WEIGHT_BYTES = 2**28  # a small model stays real: its data may come from running it
_STRATEGY_CLASSES = {"DDPStrategy": "ddp", "SingleDeviceStrategy": "ddp", "FSDPStrategy": "fsdp"}
_IDLE_TRAINER = {"accelerator": "cpu", "devices": 1, "logger": False, "enable_checkpointing": False}


@contextmanager
def _large_weights_on_meta() -> Iterator[None]:
    """Layers register their parameters before they fill them, so the memory is never touched."""
    made = 0
    moved = torch.utils.weak.WeakIdKeyDictionary()  # so that tied weights stay tied; None for one that stays real

    def place(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        nonlocal made
        if parameter in moved or nn.parameter.is_lazy(parameter) or parameter.is_meta:
            return moved.get(parameter)
        if made + parameter.nbytes <= _REAL_WEIGHT_BYTES:
            made += parameter.nbytes
            return moved.setdefault(parameter, None)
        return moved.setdefault(parameter, nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad))

    with nn.modules.module.register_module_parameter_registration_hook(place):
        yield


def _device_count(value: Any) -> int:
    if isinstance(value, str) and "," in value:
        value = [index for index in value.split(",") if index.strip()]
    if isinstance(value, list):
        return max(len(value), 1)
    if value is None or str(value) in ("auto", "-1"):
        return max(cuda_device_count(), 1)
    return whole_number("trainer.devices", value)


def _trainer_options(trainer: Any) -> dict[str, Any]:
    """The Trainer itself is not built: it may ask for GPUs that are not here, or start a logger's run."""
    if not isinstance(trainer, Mapping):
        raise InputError(f"trainer is {trainer!r}, but must hold `key: value` lines.")
    known = inspect.signature(Trainer).parameters
    for key in trainer:
        if key not in known:
            raise InputError(f"unknown key 'trainer.{key}'.{did_you_mean(str(key), known)}")
    given = {key: value for key, value in trainer.items() if value is not None}
    strategy = given.get("strategy")
    if isinstance(strategy, Mapping):
        strategy = str(strategy.get("class_path")).rpartition(".")[2]
    return {
        "precision": given.get("precision", "32-true"),
        "devices": _device_count(given.get("devices")) * whole_number("trainer.num_nodes", given.get("num_nodes", 1)),
        "strategy": _STRATEGY_CLASSES.get(str(strategy), strategy),
        "accumulate_grad_batches": given.get("accumulate_grad_batches", 1),
    }


def _first_batch(experiment: Any) -> tuple[Any, int | None]:
    """With the number of samples in it, if the loader says."""
    module = experiment.model
    source = module if experiment.datamodule is None else experiment.datamodule
    utilities = import_module(f"{lightning_of(module).__name__}.utilities")
    if not utilities.model_helpers.is_overridden("train_dataloader", source):
        raise InputError("there is no batch to trace. Add a `data` section, or give the model a train_dataloader.")
    source.trainer = experiment.trainer
    try:
        source.prepare_data()
        source.setup("fit")
        loaders = source.train_dataloader()
        if not isinstance(loaders, utilities.CombinedLoader):  # as the Trainer has it
            loaders = utilities.CombinedLoader(loaders, "max_size_cycle")
        batch, _, _ = next(iter(loaders))
        return batch, full_batch_size(loaders.flattened)
    except StopIteration:
        raise InputError("train_dataloader gave no batch. Check that the data set is not empty.") from None
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"the first batch could not be loaded{place_and_cause(error)}.") from error


def estimate_experiment(config: Mapping[str, Any], build: Callable[[dict[str, Any]], Any], gpu: str | None) -> Estimate:
    """`build` turns a config into a LightningCLI that has not run."""
    options = _trainer_options(config.get("trainer") or {})
    with isolated(), _large_weights_on_meta():
        experiment = build({**config, "trainer": dict(_IDLE_TRAINER), "ckpt_path": None})
        batch, size = _first_batch(experiment)
    return estimate(experiment.model, batch, gpu=gpu, datamodule=experiment.datamodule, batch_size=size, **options)
