"""Runs the user's program under the best protection that the system allows and that the program can work under."""

import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from lightning_prof._errors import InputError
from lightning_prof._printing import say
from lightning_prof._secrets import masked_text
from lightning_prof._units import printable
from lightning_prof.sandbox.files import SYSTEM_FOLDERS, caches, is_inside, nearest_folder, remove_tree
from lightning_prof.sandbox.launch import AFTER_A_REFUSAL, Launch, Outcome, Program, Protection, UnavailableError
from lightning_prof.sandbox.linux import mounts
from lightning_prof.sandbox.messages import ANSWER, ORDER, receive, run_folder, send

_MOST_FOLDERS_ADDED = 4  # each costs a restart
_Result = TypeVar("_Result")
# Python would look for our own imports in the working folder first, and find a `random.py` of the user's there.
_ENTRY = (
    "import sys; sys.path[0] = sys.path[0] or sys.path[1]; from lightning_prof.sandbox.host import answer; answer()"
)


class Host:
    """One command's sandbox. Every run in it starts from the user's files as they are."""

    def __init__(self, scratch: Path, users_folders: Sequence[str], allows_writes: bool) -> None:
        self.run_folder = scratch / "run"
        expected = [os.getcwd(), *users_folders, os.path.expanduser("~"), tempfile.gettempdir()]
        self._expected_folders = [os.path.realpath(folder) for folder in expected if os.path.isdir(folder)]
        self._added_folders: list[str] = []
        self._writable = [*SYSTEM_FOLDERS, *caches(self._expected_folders), str(scratch)]
        self._protections = [Protection.OVERLAY, Protection.LANDLOCK]  # those that are left, the best first
        if allows_writes:
            self._protections.append(Protection.NONE)
        self._has_run = False

    @property
    def protection(self) -> Protection:
        return self._protections[0]

    def run(self, program: Program, limit_s: float = math.inf) -> Outcome:
        """Run `program` until it answers, exits or runs out of time.

        Raises:
            InputError: If the user's files cannot be protected, or the program needs a write that is refused.
        """
        deadline = time.monotonic() + limit_s
        outcome = None
        reasons = []
        while True:
            try:
                launch = self._new_launch(program)
                outcome = launch.run(deadline)
            except UnavailableError as reason:
                reasons.append(str(reason))
            else:
                if outcome.refused is None:
                    break
                if self._add_overlay(outcome.refused, launch):
                    continue
            if len(self._protections) == 1:
                break
            del self._protections[0]
            if outcome is not None and self.protection is Protection.NONE:
                notice = f"The write to {outcome.refused} was refused, so the script starts again with no protection."
                say(f"lightning-prof: {printable(masked_text(notice))}", sys.stderr)
        if outcome is None:
            raise InputError(
                f"the script was not run, because this system cannot protect your files from it. {' '.join(reasons)} "
                "With --allow-writes it runs anyway: what Python writes is diverted, but native code and other "
                "programs can change your files, so work on a copy of any that matter."
            )
        if outcome.was_stopped:
            raise InputError(
                f"the script was stopped as it tried to change {outcome.refused}. Here that write can only be "
                f"refused, and not diverted. None of your files has changed. To go on, {AFTER_A_REFUSAL}"
            )
        self._has_run = True
        return outcome

    def _new_launch(self, program: Program) -> Launch:
        if self.protection is not Protection.NONE:
            if sys.platform != "linux":
                raise UnavailableError(f"Only Linux has {self.protection.value}.")
            if is_inside(self._expected_folders[0], "/dev"):
                raise UnavailableError(
                    f"Under {self.protection.value}, this folder stays writable, as all of /dev does."
                )
        overlays = {}
        if self.protection is Protection.OVERLAY:
            overlays = self._overlays(self._added_folders)
            if not overlays:
                raise UnavailableError("Each folder that needs an overlay mount has another mount below it.")
        # A later run makes the same writes as the first, and it is timed, so it is not paused at each of them.
        watches_every_write = not self._has_run
        return Launch(program, self.run_folder, self.protection, self._writable, overlays, watches_every_write)

    def _overlays(self, added_folders: Sequence[str]) -> dict[str, list[str]]:
        """The roots to overlay, each with the folders below it that the program writes in."""
        points = mounts.mount_points()
        overlays: dict[str, list[str]] = {}
        for folder in (*self._expected_folders, *added_folders):
            root = mounts.overlay_root(folder, points)
            if root is not None and not any(is_inside(folder, kept) for kept in self._writable):
                overlays.setdefault(root, []).append(folder)
        return overlays

    def _add_overlay(self, path: str, launch: Launch) -> bool:
        """Cover `path` from the next run on, and return True, if an overlay of its folder can do that.

        To overlay every folder from the start would touch each network disk, and some may not answer.
        """
        folder = nearest_folder(path)
        if launch.watch is None or not launch.overlays or len(self._added_folders) == _MOST_FOLDERS_ADDED:
            return False
        if folder in self._expected_folders or folder in self._added_folders:
            return False
        wider = replace(launch.watch.coverage, overlays=self._overlays([*self._added_folders, folder]))
        if not wider.covers(path):
            return False
        self._added_folders.append(folder)
        return True


@contextmanager
def open_host(users_folders: Sequence[str], allows_writes: bool) -> Iterator[Host]:
    """A host for a program that is expected to write in `users_folders`, as well as the working folder."""
    scratch = Path(tempfile.mkdtemp(prefix="prof-")).resolve()
    try:
        if os.pathsep in str(scratch):
            raise InputError(
                f"{scratch.parent} cannot go on Python's path. Set TMPDIR to a folder with no {os.pathsep!r}."
            )
        with _signals_as_ctrl_c():
            yield Host(scratch, users_folders, allows_writes)
    finally:
        remove_tree(scratch)


@contextmanager
def _signals_as_ctrl_c() -> Iterator[None]:
    """Treat a scheduler's SIGTERM, or a closed terminal, as Ctrl-C, so that neither leaves the program running."""
    with ExitStack() as stack:
        for number in signal.Signals:
            if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) == signal.SIG_DFL:
                previous = signal.signal(number, signal.default_int_handler)
                stack.callback(signal.signal, number, previous)
        yield


def call_in_sandbox(
    job: Callable[[], _Result], kind: type[_Result], name: str, users_folders: Sequence[str], allows_writes: bool
) -> _Result:
    """Call `job` in the sandbox, and return its result, of type `kind`. Both must pickle. Messages call it `name`."""
    program = Program(["-c", _ENTRY], job, kind, {"PYTHONUNBUFFERED": "1"}, is_interactive=True)
    with open_host(users_folders, allows_writes) as host:
        outcome = host.run(program)
    if isinstance(outcome.answer, kind):
        return outcome.answer
    problem = outcome.answer or f"{name} ended before there was a result. {outcome.ending()}"
    raise InputError(f"{problem}{outcome.suspicion()}")


def answer() -> None:
    """The sandbox's side of `call_in_sandbox`. The host ends the process as soon as it has the answer."""
    folder = run_folder()
    job = receive(folder / ORDER)
    try:
        result = job()
    except InputError as error:
        result = str(error)
    send(folder / ANSWER, result)
    os._exit(0)  # the script's threads and `atexit` handlers are no part of the job
