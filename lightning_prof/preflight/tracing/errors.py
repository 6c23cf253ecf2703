"""Finds the user's line in a stack, and words the message for a step that cannot be traced."""

import sys
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

from lightning_prof._errors import InputError
from lightning_prof._units import printable

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_FRAMEWORKS = ("lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning", "torchmetrics")
_ADVICE = (
    " The estimate runs on CPU tensors that have shapes but no values. If the step works in a real run, measure that"
    " with ProfilerSuite instead."
)


class OperatorError(Exception):
    """An operator that could not run without values."""


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_plumbing(frame: FrameType) -> bool:
    return (
        _package(frame) == "torch"
        or frame.f_globals.get("__package__") == __package__
        or (frame.f_code.co_filename.startswith(_STANDARD_LIBRARY) and not _is_installed(frame))
    )


def _is_installed(frame: FrameType) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(frame.f_code.co_filename).parts)


def caller() -> tuple[str, str]:
    """The package, and the `file:line`, of the code that called the running operator."""
    frame = sys._getframe(1)
    while frame.f_back and _is_plumbing(frame):
        frame = frame.f_back
    return _package(frame), f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def is_framework(package: str) -> bool:
    return package in _FRAMEWORKS


def _users_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The innermost line of the user's own code, or failing that of a model library."""
    lines = [(frame, line) for frame, line in frames if not _is_plumbing(frame) and not is_framework(_package(frame))]
    if not lines:
        return ""
    frame, line = ([each for each in lines if not _is_installed(each[0])] or lines)[-1]
    source = traceback.FrameSummary(frame.f_code.co_filename, line, "").line
    return f" at {frame.f_code.co_filename}:{line}" + (f" (`{source}`)" if source else "")


def failure(error: Exception) -> str:
    """The end of a sentence: where in the user's code, and why."""
    place = _users_line(traceback.walk_tb(error.__traceback__))
    cause = str(error).strip().partition("\n")[0][:300].rstrip(".")
    if not isinstance(error, OperatorError):
        cause = f"{type(error).__name__}: {cause}"
    return printable(f"{place}: {cause}")


def untraceable(error: Exception) -> InputError:
    return InputError(f"the training step cannot be traced{failure(error)}.{_ADVICE}")


def without_advice(error: InputError) -> str:
    """For a variation that failed, where the step itself was traced."""
    return str(error).removesuffix(_ADVICE)
