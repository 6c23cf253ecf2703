"""Calls a function in the sandbox, and brings its result back."""

import os
from collections.abc import Callable, Sequence
from typing import TypeVar

from lightning_prof._errors import InputError
from lightning_prof.sandbox.host import open_host
from lightning_prof.sandbox.messages import ANSWER, ORDER, receive, run_folder, send
from lightning_prof.sandbox.program import Program

_Result = TypeVar("_Result")
# Python would look for our own imports in the working folder first, and find a `random.py` of the user's there.
_ENTRY = (
    "import sys; sys.path[0] = sys.path[0] or sys.path[1]; from lightning_prof.sandbox.call import answer; answer()"
)


def call_in_sandbox(
    job: Callable[[], _Result], kind: type[_Result], name: str, users_folders: Sequence[str], allows_writes: bool
) -> _Result:
    """Return what `job` returns, which is of type `kind`. Both must pickle. Messages call the job `name`."""
    program = Program(["-c", _ENTRY], job, kind, {"PYTHONUNBUFFERED": "1"}, is_interactive=True)
    with open_host(users_folders, allows_writes) as host:
        outcome = host.run(program)
    if isinstance(outcome.answer, kind):
        return outcome.answer
    problem = outcome.answer or f"{name} ended before there was a result. {outcome.ending()}"
    raise InputError(f"{problem}{outcome.suspicion()}")


def answer() -> None:
    """The sandbox's side. The host ends the process as soon as it has the answer."""
    folder = run_folder()
    job = receive(folder / ORDER)
    try:
        result = job()
    except InputError as error:
        result = str(error)
    send(folder / ANSWER, result)
    os._exit(0)  # the script's threads and `atexit` handlers are no part of the job
