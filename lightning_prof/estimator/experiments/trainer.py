"""Gets what an estimate needs out of the arguments of a Trainer, without holding a large model's weights."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.utils._pytree import tree_leaves

from lightning_prof._errors import InputError, did_you_mean
from lightning_prof._origins import is_a
from lightning_prof.estimator.api import estimate
from lightning_prof.estimator.result import Estimate
from lightning_prof.estimator.settings import checked_precision, whole_number
from lightning_prof.estimator.tracing.batches import Batch
from lightning_prof.estimator.tracing.devices import cuda_on_cpu
from lightning_prof.estimator.tracing.errors import place_and_cause
from lightning_prof.estimator.tracing.isolation import isolated, variables_set
from lightning_prof.estimator.tracing.trace import lightning_of
from lightning_prof.hardware.device import cuda_device_count
from lightning_prof.tensors.batches import full_batch_size

_REAL_WEIGHT_BYTES = 2**28  # a small model stays real: its data may come from running it
_STRATEGY_CLASSES = {"DDPStrategy": "ddp", "SingleDeviceStrategy": "ddp", "FSDPStrategy": "fsdp"}
_IDLE_TRAINER = {"accelerator": "cpu", "devices": 1, "logger": False, "enable_checkpointing": False}


@contextmanager
def large_weights_on_meta() -> Iterator[None]:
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

    # transformers would choose kernels from its hub by the weights' device, and it refuses the meta device.
    without_hub_kernels = variables_set(USE_HUB_KERNELS="0")
    with without_hub_kernels, nn.modules.module.register_module_parameter_registration_hook(place):
        yield


def _device_count(value: Any, visible: int) -> int:
    if isinstance(value, str) and "," in value:
        value = [index for index in value.split(",") if index.strip()]
    if isinstance(value, list | tuple):
        return max(len(value), 1)
    if value is None or str(value) in ("auto", "-1"):
        return visible
    return whole_number("trainer.devices", value)


def trainer_options(arguments: Mapping[str, Any], visible: int) -> dict[str, Any]:
    """What `estimate` takes of a Trainer's or a Fabric's arguments, on a machine with `visible` GPUs."""
    given = {key: value for key, value in arguments.items() if value is not None}
    strategy = given.get("strategy")
    if isinstance(strategy, Mapping):
        strategy = str(strategy.get("class_path")).rpartition(".")[2]
    elif not isinstance(strategy, str | None):
        strategy = next((name for name in _STRATEGY_CLASSES if is_a(strategy, name)), type(strategy).__name__)
    plugin = next((one.precision for one in tree_leaves(given.get("plugins")) if is_a(one, "Precision")), "32-true")
    nodes = whole_number("trainer.num_nodes", given.get("num_nodes", 1))
    return {
        "precision": checked_precision(given.get("precision", plugin)),
        "devices": _device_count(given.get("devices"), visible) * nodes,
        "strategy": _STRATEGY_CLASSES.get(str(strategy), strategy),
        "accumulate_grad_batches": given.get("accumulate_grad_batches", 1),
    }


def _first_batch(loaders: Any, stage: str, utilities: Any) -> tuple[Any, int | None]:
    """With the number of samples in it, if the loader says. Several loaders are combined as the Trainer does."""
    if not isinstance(loaders, utilities.CombinedLoader):
        loaders = utilities.CombinedLoader(loaders, "max_size_cycle" if stage == "train" else "sequential")
    for batch, _, _ in loaders:
        Batch.of(batch)  # refuses one that has no tensors
        return batch, full_batch_size(loaders.flattened)
    raise InputError(f"{stage}_dataloader gave no batch. Check that the data set is not empty.")


def estimate_fit(
    trainer: Any, module: Any, datamodule: Any, loaders: dict[str, Any], options: dict[str, Any], gpu: str | None
) -> Estimate:
    """`loaders` are those that `fit` was given, by stage: "train" and "val"."""
    module = getattr(module, "_orig_mod", module)
    source = module if datamodule is None else datamodule
    utilities = import_module(f"{lightning_of(module).__name__}.utilities")
    has = utilities.model_helpers.is_overridden
    stages = ("train", "val") if trainer.limit_val_batches and has("validation_step", module) else ("train",)
    own = [stage for stage in stages if loaders.get(stage) is None and has(f"{stage}_dataloader", source)]
    if loaders.get("train") is None and "train" not in own:
        raise InputError("there is no batch to trace. Add a `data` section, or give the model a train_dataloader.")
    batches, notes = {}, []
    with isolated(), large_weights_on_meta(), cuda_on_cpu():
        try:
            if own or datamodule is not None:
                source.trainer = trainer
                source.prepare_data()
                source.setup("fit")
            for stage in stages:
                loader = getattr(source, f"{stage}_dataloader")() if stage in own else loaders.get(stage)
                if stage == "train" or loader not in (None, []):
                    batches[stage] = _first_batch(loader, stage, utilities)
        except Exception as error:
            if not batches and isinstance(error, InputError):
                raise
            if not batches:
                raise InputError(f"the first batch could not be loaded{place_and_cause(error)}.") from error
            notes.append(f"Validation, whose first batch could not be loaded{place_and_cause(error)}.")
    (batch, size), (validation, _) = batches["train"], batches.get("val", (False, None))
    options = options | {"batch_size": size, "validation_batch": validation}
    result = estimate(module, batch, gpu=gpu, datamodule=datamodule, **options)
    result.left_out.extend(notes)
    return result


def estimate_experiment(config: Mapping[str, Any], build: Callable[[dict[str, Any]], Any], gpu: str | None) -> Estimate:
    """`build` turns a config into a LightningCLI that has not run."""
    # The config's own Trainer is not built: it may ask for GPUs that are not here, or start a logger's run.
    trainer, known = config.get("trainer") or {}, inspect.signature(Trainer).parameters
    if not isinstance(trainer, Mapping):
        raise InputError(f"trainer is {trainer!r}, but must hold `key: value` lines.")
    for key in trainer:
        if key not in known:
            raise InputError(f"unknown key 'trainer.{key}'.{did_you_mean(str(key), known)}")
    options = trainer_options(trainer, max(cuda_device_count(), 1))
    idle = {**_IDLE_TRAINER, "limit_val_batches": trainer.get("limit_val_batches")}
    with isolated(), large_weights_on_meta(), cuda_on_cpu():
        experiment = build({**config, "trainer": idle, "ckpt_path": None})
    return estimate_fit(experiment.trainer, experiment.model, experiment.datamodule, {}, options, gpu)
