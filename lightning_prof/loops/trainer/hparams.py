"""Reads a module's saved hyperparameters: the small ones, and the one that is slow to save."""

import dis
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from lightning_prof._origins import FOUNDATIONS, is_a, library_of
from lightning_prof._secrets import looks_secret, masked_text
from lightning_prof.report.lines import Place
from lightning_prof.sampler.bytecode import Function

_CONTAINERS = (list, tuple, dict, set)
_LARGE = 1000  # items
_MOST_KEPT, _DEEPEST, _LONGEST_TEXT = 64, 4, 100
_LARGEST = 1e18


def _size(value: object, depth: int = 2) -> int:
    if isinstance(value, _CONTAINERS):
        first = next(iter(value.values() if isinstance(value, dict) else value), None)
        return len(value) * (_size(first, depth - 1) if depth else 1) or 1
    inner = getattr(value, "__dict__", None)
    return sum(_size(one, depth - 1) for one in list(inner.values())) if depth and isinstance(inner, dict) else 1


def largest_hparam(owners: Iterable[Any]) -> tuple[str | None, Place | None]:
    """Its name, if it is large, and the line where its owner calls `save_hyperparameters`."""
    saving = [one for one in owners if isinstance(getattr(one, "_hparams", None), dict)]
    saved = [(_size(value), name, one) for one in saving for name, value in one._hparams.items()]
    size, name, owner = max(saved, key=lambda entry: entry[0], default=(0, None, None))
    return (str(name), _saving_line(type(owner))) if size >= _LARGE else (None, None)


def _saving_line(kind: type) -> Place | None:
    codes = (getattr(vars(base).get("__init__"), "__code__", None) for base in kind.__mro__)
    for code in (one for one in codes if one is not None and library_of(one.co_filename) not in FOUNDATIONS):
        for instruction in dis.get_instructions(code):
            if instruction.argval == "save_hyperparameters":
                return Function(code).place(instruction.offset)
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
        for key, inner in islice(entries.items(), _MOST_KEPT if depth else 0):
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
