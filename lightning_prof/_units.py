"""Figures as people read them: three significant digits and a unit."""

import math
import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import PureWindowsPath

_RUNS_OF_RANKS = 6
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def _three_digits(value: float) -> str:
    if abs(value) < 9.995:
        return f"{value:.2f}"
    if abs(value) < 99.95:
        return f"{value:.1f}"
    return f"{value:.0f}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if not seconds:
        return "0 s"
    for below, scale, unit in ((0.9995e-3, 1e6, "µs"), (0.9995, 1e3, "ms"), (600, 1, "s"), (36_000, 1 / 60, "min")):
        if abs(seconds) < below:
            return f"{_three_digits(seconds * scale)} {unit}"
    return f"{_three_digits(seconds / 3600)} h"


def _scaled(value: float, units: tuple[str, ...]) -> str:
    for unit in units[:-1]:
        if abs(value) < 999.5:
            return _three_digits(value) + unit
        value /= 1000
    return _three_digits(value) + units[-1]


def size(byte_count: float | None) -> str:
    """In decimal units: 1 GB is 10^9 bytes."""
    if byte_count is None:
        return "-"
    return (
        f"{byte_count:.0f} B" if abs(byte_count) < 999.5 else _scaled(byte_count / 1000, (" kB", " MB", " GB", " TB"))
    )


def amount(value: float | None) -> str:
    if value is None:
        return "-"
    if abs(value) >= 999_500:
        return _scaled(value / 1e6, ("M", "B", "T"))
    return f"{value:,.0f}" if abs(value) >= 100 or value == int(value) else _three_digits(value)


def small_amount(value: float) -> str:
    """As a price is written, with more decimals where two would show nothing."""
    decimals = min(max(2, 1 - math.floor(math.log10(value))), 8) if value > 0 else 2
    return f"{value:,.{decimals if value < 100 else 0}f}"


def flops(value: float) -> str:
    return _scaled(value, (" FLOP", " kFLOP", " MFLOP", " GFLOP", " TFLOP", " PFLOP"))


def shape_name(shape: Sequence[int]) -> str:
    return " × ".join(f"{length:,}" for length in shape)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def step_name(step: int, logger_step: int | None) -> str:
    """A step's number, with the logger's where that differs."""
    return f"{step}" if logger_step in (None, step) else f"{step} (logger step {logger_step})"


def line_name(file: str, line: int) -> str:
    """Such as `train.py:12`. The report's `place` has the whole path."""
    return f"{PureWindowsPath(file).name}:{line}"  # it splits at both kinds of slash


def rank_names(ranks: Sequence[int]) -> str:
    """Such as `rank 3` or `ranks 0-6, 9`. A long list is cut, and then has its length."""
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(sorted(ranks)), lambda pair: pair[1] - pair[0])]
    names = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs[:_RUNS_OF_RANKS])
    rest = f" and others ({len(ranks):,} in all)" if len(runs) > _RUNS_OF_RANKS else ""
    return f"rank{'' if len(ranks) == 1 else 's'} {names}{rest}"


def printable(text: str) -> str:
    """Users' text without the characters that a terminal would obey."""
    return _CONTROL.sub(" ", text)
