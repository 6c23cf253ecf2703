"""Changes the settings of a script from outside, by wrapping what it will call."""

import os
import sys
import tracemalloc
from functools import wraps
from importlib import import_module

import torch
from torch.utils.data import DataLoader

LOADER = ("num_workers", "persistent_workers", "pin_memory", "prefetch_factor")
VALIDATION_LOADER = ("val_num_workers", "val_persistent_workers")
TRAINER = ("detect_anomaly", "log_every_n_steps", "enable_progress_bar", "num_sanity_val_steps")


def apply(changes):
    """Return the set of settings that took effect. It fills as the script makes its loaders and its Trainer."""
    applied = set()
    _change_loaders(changes, applied)
    for package in _lightning_packages():
        trainer = package.Trainer
        trainer.__init__ = _with_options(trainer.__init__, _among(changes, TRAINER), applied)
        trainer.predict = _with_options(trainer.predict, _among(changes, ["return_predictions"]), applied)
    if "torch_threads" in changes:
        _fix_threads(changes["torch_threads"])
        applied.add("torch_threads")
    if changes.get("fused_optimizer"):
        for kind in (torch.optim.Adam, torch.optim.AdamW):
            kind.__init__ = _with_options(kind.__init__, {"fused": True}, set())
        applied.add("fused_optimizer")
    if changes.get("detect_anomaly") is False:
        torch.set_anomaly_enabled = _do_nothing
        applied.add("detect_anomaly")
    if changes.get("tracemalloc") is False:
        tracemalloc.start = _do_nothing
        applied.add("tracemalloc")
    return applied


def add_simple_profiler():
    """Return the profilers that Trainers will be given, one for each of Lightning's packages."""
    profilers = []
    for package in _lightning_packages():
        profilers.append(import_module(f"{package.__name__}.profilers").SimpleProfiler())
        package.Trainer.__init__ = _with_options(package.Trainer.__init__, {"profiler": profilers[-1]}, set())
    return profilers


def _lightning_packages():
    return [sys.modules[name] for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]


def _with_options(function, options, applied):
    @wraps(function)
    def wrapper(*args, **kwargs):
        applied.update(options)
        return function(*args, **{**kwargs, **options})

    return wrapper


def _change_loaders(changes, applied):
    iterate = DataLoader.__iter__

    def iterate_changed(loader):
        # A loader does not know what it is for, but validation runs with gradients off.
        wanted = _among(changes, LOADER if torch.is_grad_enabled() else VALIDATION_LOADER)
        # DataLoader refuses to set persistent_workers once it is built.
        vars(loader).update({name.removeprefix("val_"): value for name, value in wanted.items()})
        loader.prefetch_factor = (loader.prefetch_factor or 2) if loader.num_workers else None
        applied.update(wanted)
        return iterate(loader)

    if _among(changes, LOADER + VALIDATION_LOADER):
        DataLoader.__iter__ = iterate_changed


def _fix_threads(count):
    set_threads, process = torch.set_num_threads, os.getpid()
    set_threads(count)
    # A loader's workers must still be able to limit themselves to one thread.
    torch.set_num_threads = lambda asked: set_threads(count if os.getpid() == process else asked)


def _among(changes, names):
    return {name: value for name, value in changes.items() if name in names}


def _do_nothing(*args, **kwargs):
    pass
