"""Bad input raises `InputError`. A fault in profiling becomes one warning, through a `Guard`."""

import difflib
import logging
import traceback
import warnings
from collections.abc import Callable, Iterable
from typing import Any

# The CPU and MPS allocators, cuBLAS and cuDNN raise a plain RuntimeError.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "_alloc_failed")


class InputError(ValueError):
    """A file, option or value that the user must correct. The message names the cause and the fix."""


class ProfilerWarning(UserWarning):
    """Something was not profiled as asked. Training is not affected."""


def did_you_mean(given: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest known names; empty when none is near."""
    nearest = difflib.get_close_matches(given, list(known), n=3)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""


def message_of(error: BaseException) -> str:
    # Unlike `str`, this survives an exception whose own `__str__` raises.
    return traceback.format_exception_only(error)[-1].partition(": ")[2].strip()


def is_out_of_memory(error: BaseException | None) -> bool:
    if isinstance(error, RuntimeError):
        return type(error).__name__ == "OutOfMemoryError" or any(s in message_of(error).lower() for s in _OUT_OF_MEMORY)
    return isinstance(error, MemoryError)


class Guard:
    """The boundary between one run's profiling and its training."""

    def __init__(self) -> None:
        self.warnings: dict[str, str] = {}

    def warn(self, topic: str, message: str) -> None:
        """Warn, the first time that `topic` comes up in this run."""
        if topic in self.warnings:
            return
        self.warnings[topic] = message
        try:
            warnings.warn(f"lightning_prof: {message}", ProfilerWarning, stacklevel=2)
        except ProfilerWarning:  # `-W error` must not end the run
            logging.getLogger("lightning_prof").warning("lightning_prof: %s", message)

    def call(self, job: str, function: Callable[..., object], *args: Any) -> bool:
        """Call `function`, and return whether it succeeded. `job` names it in the warning."""
        try:
            function(*args)
        except Exception as error:  # noqa: BLE001
            self.warn(job, f"{job} failed, and training goes on without it. {type(error).__name__}: {error}")
            return False
        return True


class SilentGuard(Guard):
    def warn(self, topic: str, message: str) -> None:
        pass
