"""How a run ended, from the exception that ended it."""

import traceback
from typing import TYPE_CHECKING

from lightning_prof.report.schema import Status
from lightning_prof.report.sections import Failure

if TYPE_CHECKING:
    from lightning_prof.callbacks.session import Session

# The CPU and MPS allocators, cuBLAS and cuDNN raise a plain RuntimeError.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "_alloc_failed")


def status_after(error: BaseException | None) -> Status:
    if error is None:
        return "finished"
    return "interrupted" if isinstance(error, KeyboardInterrupt | SystemExit) else "failed"  # SIGTERM is a SystemExit


def _message(error: BaseException) -> str:
    # Unlike `str`, this survives an exception whose own `__str__` raises.
    return traceback.format_exception_only(error)[-1].partition(": ")[2].strip()


def is_out_of_memory(error: BaseException | None) -> bool:
    if isinstance(error, RuntimeError):
        return type(error).__name__ == "OutOfMemoryError" or any(s in _message(error).lower() for s in _OUT_OF_MEMORY)
    return isinstance(error, MemoryError)


def describe_failure(error: BaseException, session: "Session") -> Failure:
    failure = Failure(type(error).__name__, _message(error)[:1000], out_of_memory=is_out_of_memory(error))
    if session.recording:
        failure.phase = session.recorder.phase_of(error)
        failure.step, failure.logger_step = session.open_step()
    return failure
