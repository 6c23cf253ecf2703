"""The GPU table: memory, bandwidth and dense peaks, looked up by name."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any

import yaml

from lightning_prof._errors import InputError

_DTYPES = ("bf16", "fp16", "tf32", "fp32")
_DRIVER_GIB = 0.5  # what CUDA withholds of a card that has no figure of its own; 0.39 to 0.75 on those that have


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_bytes: int  # what CUDA offers, which is less than the size on the box
    bandwidth_bytes_per_s: float | None = None
    peaks: Mapping[str, float | None] = field(default_factory=dict)  # dense FLOP/s, by type
    sources: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()

    @property
    def lacks_bf16(self) -> bool:
        """False for a GPU that is not in the table, of which nothing is known."""
        return bool(self.peaks) and not self.peaks["bf16"]


@cache
def all_gpus() -> tuple[Gpu, ...]:
    """The table's GPUs: smallest first, and of equal sizes the slowest first."""
    table = yaml.safe_load(files("lightning_prof.hardware").joinpath("gpus.yaml").read_text(encoding="utf-8"))
    gpus = [_gpu_of_row(name, row, table["sources"]) for name, row in table["gpus"].items()]
    return tuple(sorted(gpus, key=lambda gpu: (gpu.memory_bytes, gpu.peaks["fp16"])))


def _gpu_of_row(name: str, row: dict[str, Any], sources: dict[str, str]) -> Gpu:
    if "cuda_gib" in row:
        gib = row["cuda_gib"]
    elif "mib" in row:
        gib = row["mib"] / 1024 - _DRIVER_GIB
    else:
        gib = row["gb"] - _DRIVER_GIB
    peaks = {}
    for dtype, tflops in zip(_DTYPES, row["tflops"], strict=True):
        peaks[dtype] = None if tflops is None else tflops * 1e12
    return Gpu(
        name=name,
        memory_bytes=int(gib * 2**30),
        bandwidth_bytes_per_s=row["gb_s"] * 1e9,
        peaks=peaks,
        sources=tuple(sources[source] for source in row["from"]),
        aliases=(*row.get("also", ()), f"{name} {row['gb']}GB"),
    )


def _key(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|rtx|[\W_]", "", name.lower())


@cache
def _by_key() -> dict[str, Gpu]:
    gpus = {}
    for gpu in all_gpus():
        for name in (gpu.name, *gpu.aliases):
            gpus[_key(name)] = gpu
    return gpus


def find_gpu(name: str) -> Gpu | None:
    """Look a GPU up by its whole name: a laptop part or a MIG slice is not the card that it is named after."""
    return _by_key().get(_key(name))


def named_gpu(name: str) -> Gpu:
    """The GPU that a user asked for, by name or as a plain size such as `24GB`."""
    plain = re.fullmatch(r"\s*(\d{1,5}(?:\.\d+)?)\s*([GM])i?B?\s*", name, re.IGNORECASE)
    if plain:
        # GPUs are sold by binary sizes: a 24 GB card holds 24 GiB.
        unit = 2**30 if plain[2] in "Gg" else 2**20
        memory_bytes = int(float(plain[1]) * unit)
        if memory_bytes:
            return Gpu(name.strip(), memory_bytes)
    gpu = find_gpu(name)
    if gpu is not None:
        return gpu
    keys = difflib.get_close_matches(_key(name), _by_key(), n=8, cutoff=0.4)
    nearest = list(dict.fromkeys(_by_key()[key].name for key in keys))[:3]
    offer = f"The nearest are {', '.join(nearest)}" if nearest else "Give a name such as RTX 4090 or a100"
    raise InputError(f"unknown GPU {name!r}. {offer}. A size such as 24GB works too, and so does cpu.")


def peak_flops(gpu_name: str, dtype: str) -> float | None:
    """Dense FLOP/s in `dtype` ("bf16", "fp16", "tf32" or "fp32"), or None where the table does not have it."""
    gpu = find_gpu(gpu_name)
    return gpu.peaks.get(dtype) if gpu else None
