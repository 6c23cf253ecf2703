"""Reads what the user has set: a module's saved hyperparameters, and how often the Trainer saves and validates."""

import linecache
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from itertools import islice
from typing import Any

import numpy as np

from lightning_prof._origins import FOUNDATIONS, is_a, library_of
from lightning_prof._secrets import looks_secret, masked_text
from lightning_prof.report.lines import Place
from lightning_prof.sampler.places import place_at

_CONTAINERS = (list, tuple, dict, set)
_LARGE = 1000  # items
_MOST_KEPT, _DEEPEST, _LONGEST_TEXT = 64, 4, 100
_LARGEST = 1e18
_OF_A_CHECKPOINT = ("every_n_train_steps", "train_time_interval", "every_n_epochs")


def _size(value: object, depth: int = 2) -> int:
    """About how many items it holds. A container's first item stands for the rest."""
    if isinstance(value, _CONTAINERS):
        items = value.values() if isinstance(value, dict) else value
        if not depth or not value:
            return max(len(value), 1)
        return len(value) * _size(next(iter(items)), depth - 1)
    attributes = getattr(value, "__dict__", None)
    if not depth or not isinstance(attributes, dict):
        return 1
    return sum(_size(attribute, depth - 1) for attribute in list(attributes.values()))


def largest_hparam(owners: Iterable[Any]) -> tuple[str | None, Place | None]:
    """Its name, if it is large, and the line where its owner calls `save_hyperparameters`."""
    largest: tuple[str | None, Place | None] = (None, None)
    most = _LARGE - 1
    for owner in owners:
        saved = getattr(owner, "_hparams", None)
        if not isinstance(saved, dict):
            continue
        for name, value in saved.items():
            if _size(value) > most:
                most, largest = _size(value), (str(name), _saving_line(type(owner)))
    return largest


def _saving_line(kind: type) -> Place | None:
    for base in kind.__mro__:
        code = getattr(vars(base).get("__init__"), "__code__", None)
        if code is None or library_of(code.co_filename) in FOUNDATIONS:
            continue
        for _, _, line in code.co_lines():
            if line is not None and "save_hyperparameters" in linecache.getline(code.co_filename, line):
                return place_at(code.co_filename, line, code.co_name)
    return None


def small_hparams(owners: Iterable[object]) -> dict[str, bool | int | float | str]:
    """The saved numbers and short texts, by dotted names without those whose names say that they are secrets."""
    entries = (entry for owner in owners for entry in _flattened(getattr(owner, "hparams", {}), "", _DEEPEST))
    return dict(islice(entries, _MOST_KEPT))


def _flattened(value: Any, name: str, depth: int) -> Iterator[tuple[str, bool | int | float | str]]:
    if is_a(value, "DictConfig"):  # left as written, since `${oc.env:...}` may stand for a secret
        value = sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=False)
    if isinstance(value, Mapping | Namespace):
        entries = value if isinstance(value, Mapping) else vars(value)
        if not depth:
            return
        for key, inner in islice(entries.items(), _MOST_KEPT):
            if not (str(key).startswith("_") or looks_secret(key)):
                dotted = masked_text(f"{name}.{key}".lstrip("."), limit=_LONGEST_TEXT)
                yield from _flattened(inner, dotted, depth - 1)
    elif isinstance(value, np.integer | np.float32 | np.float64 | np.bool_):
        yield from _flattened(value.item(), name, depth)
    elif _is_small(value):
        yield name, value


def _is_small(value: object) -> bool:
    if isinstance(value, str):
        return len(value) <= _LONGEST_TEXT
    return isinstance(value, int | float) and abs(value) < _LARGEST


def checkpoint_intervals(trainer: Any) -> list[str]:
    intervals = []
    for callback in trainer.checkpoint_callbacks:
        for name in _OF_A_CHECKPOINT:
            value = getattr(callback, f"_{name}", None)
            if value:
                intervals.append(f"{name}={value}")
    return list(dict.fromkeys(intervals))


def validation_interval(trainer: Any) -> str | None:
    if not trainer.enable_validation:
        return None
    seconds = getattr(trainer, "_val_check_time_interval", None)  # recent versions take a time too
    if seconds:
        return f"val_check_interval={timedelta(seconds=seconds)}"
    interval = trainer.val_check_interval
    if isinstance(interval, float) and interval == 1:  # a float is a share of an epoch, and an int counts batches
        return f"check_val_every_n_epoch={trainer.check_val_every_n_epoch}"
    return f"val_check_interval={interval}"
