"""Runs a program once, under one kind of protection, and leaves no file or process behind."""

import codecs
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from enum import Enum
from pathlib import Path
from typing import IO, Any

import psutil

import lightning_prof
from lightning_prof.sandbox.files import remove_tree
from lightning_prof.sandbox.messages import ANSWER, ORDER, RUN_FOLDER, SETUP, Setup, receive, send

if sys.platform == "linux":
    from lightning_prof.sandbox.linux.confine import Confinement, Plan
    from lightning_prof.sandbox.refusals import Coverage, Watch

AFTER_A_REFUSAL = (
    "leave that write out for now, or point it into tempfile.gettempdir(). With --allow-writes, it is really made."
)
_POLL_S = 0.05
_OUTPUT_KEPT = 16_000  # characters
_PACKAGE_HOME = str(Path(lightning_prof.__file__).parents[1])
_CONFINE = f"""\
import sys
sys.path.append({_PACKAGE_HOME!r})
from lightning_prof.sandbox.linux.confine import main
main()
"""
_SITECUSTOMIZE = """\
import os, sys

if sys.prefix == {prefix!r}:  # the script may start another Python
    try:
        sys.path.append({home!r})
        from lightning_prof.sandbox.start import start

        start({folder!r})
    except BaseException:  # Python would only warn, and run the script to its end
        __import__("traceback").print_exc()
        os._exit(1)
"""


@dataclass
class Program:
    """A Python command. It finds `order` in the folder of its run, and leaves its answer there."""

    arguments: Sequence[str]  # what follows `python`
    order: object
    success: type  # the type of the answer of a program that did its job
    variables: Mapping[str, str | None] = field(default_factory=dict)  # of the environment; None removes one
    on_start: str | None = None  # the import path of a function that each of its Python processes calls first
    is_interactive: bool = False  # whether it has the command's stdin, and its output goes to stderr as it comes


@dataclass
class Outcome:
    """How one run of a program ended."""

    answer: Any = None
    status: int | None = None  # None if the program had not exited by itself
    output: str = ""  # the end of what it printed
    refused: str | None = None  # the path of a write that it was stopped at, or that it may have failed for
    was_stopped: bool = False

    def ending(self) -> str:
        """A sentence on how a program exited that left no answer."""
        if self.status is None or self.status >= 0:
            return f"It exited with status {self.status}."
        if -self.status == signal.SIGKILL:
            return "It was killed, as the system does when memory runs out."
        return f"It died of {signal.Signals(-self.status).name}."

    def suspicion(self) -> str:
        """A sentence to follow the program's own error, with a leading space; empty if no write was refused."""
        if self.refused is None:
            return ""
        return f" Before that, its write to {self.refused} was refused. If that is the cause, {AFTER_A_REFUSAL}"


class Protection(Enum):
    OVERLAY = "an overlay mount"
    LANDLOCK = "Landlock"  # with what Python writes diverted
    NONE = "none"  # the diversion alone


class UnavailableError(Exception):
    """The system does not allow this kind of protection. The message says why."""


class _Output:
    """What a program prints. It goes through a file, so that the program never waits for a reader."""

    def __init__(self, file: IO[bytes], is_shown: bool) -> None:
        self.end = ""
        self._file = file
        self._is_shown = is_shown
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def take_in(self) -> None:
        text = self._decoder.decode(self._file.read())
        if text and self._is_shown:
            print(text, end="", file=sys.stderr, flush=True)
        self.end = (self.end + text)[-_OUTPUT_KEPT:]


@dataclass
class Launch:
    """One run of a program."""

    program: Program
    folder: Path  # it is made for the run, inside one that lasts for the whole command
    protection: Protection
    writable: list[str]
    overlays: dict[str, list[str]]
    watches_every_write: bool
    watch: "Watch | None" = None  # once it has started, if the kernel shows us its writes

    def run(self, deadline: float) -> Outcome:
        """Run it until it answers, exits, tries a write that is refused, or `time.monotonic` reaches `deadline`."""
        with ExitStack() as stack:
            self.folder.mkdir()
            stack.callback(remove_tree, self.folder)
            self._fill_folder()
            log = stack.enter_context((self.folder / "output").open("ab"))
            output = _Output(stack.enter_context((self.folder / "output").open("rb")), self.program.is_interactive)
            with ExitStack() as running:
                process = self._start(log, running)
                self._wait(process, output, deadline)
                outcome = Outcome(status=process.returncode)
            output.take_in()
            outcome.output = output.end
            if (self.folder / ANSWER).exists():
                outcome.answer = receive(self.folder / ANSWER)
        has_failed = not isinstance(outcome.answer, self.program.success) and time.monotonic() < deadline
        if has_failed and self.watch is not None:
            outcome.refused = self.watch.refused or self.watch.doubtful
            outcome.was_stopped = self.watch.refused is not None
        return outcome

    def _fill_folder(self) -> None:
        for name in ("layers", "shadows", "site", "tmp"):
            (self.folder / name).mkdir()
        text = _SITECUSTOMIZE.format(prefix=sys.prefix, home=_PACKAGE_HOME, folder=str(self.folder / "site"))
        (self.folder / "site" / "sitecustomize.py").write_text(text, encoding="utf-8")
        send(self.folder / ORDER, self.program.order)
        is_diverted = self.protection is not Protection.OVERLAY
        send(self.folder / SETUP, Setup(is_diverted, self.writable, self.program.on_start))

    def _start(self, log: IO[bytes], running: ExitStack) -> "subprocess.Popen[bytes]":
        command = [sys.executable, *self.program.arguments]
        if self.protection is Protection.NONE:
            return self._spawn(command, log, running)
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with ours:
            with theirs:
                layers = str(self.folder / "layers")
                plan = Plan(command, theirs.fileno(), self.writable, self.overlays, layers, self.watches_every_write)
                # Isolated, so that none of the user's code runs before the process is confined.
                confining = [sys.executable, "-I", "-S", "-B", "-c", _CONFINE, json.dumps(asdict(plan))]
                process = self._spawn(confining, log, running, [theirs.fileno()])
            message, listeners, _, _ = socket.recv_fds(ours, 2**16, 1)
        confinement = Confinement(failure="the attempt was ended")
        if message:
            confinement = Confinement(**json.loads(message))
        if confinement.failure is not None:
            raise UnavailableError(f"It does not allow {self.protection.value} ({confinement.failure}).")
        if listeners:
            mounted = {root: self.overlays[root] for root in confinement.overlays}
            self.watch = Watch(listeners[0], Coverage(self.writable, mounted, confinement.is_unprivileged))
        return process

    def _spawn(
        self, command: Sequence[str], log: IO[bytes], running: ExitStack, descriptors: Sequence[int] = ()
    ) -> "subprocess.Popen[bytes]":
        # In a session of its own, Ctrl-C does not reach it, and so starts none of the script's handlers.
        process = subprocess.Popen(
            command,
            env=self._environment(),
            stdin=None if self.program.is_interactive else subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=descriptors,
            start_new_session=True,
        )
        running.callback(self._end, process)
        return process

    def _environment(self) -> dict[str, str]:
        python_path = str(self.folder / "site")
        if os.environ.get("PYTHONPATH"):
            python_path += os.pathsep + os.environ["PYTHONPATH"]
        variables = {
            **os.environ,
            **self.program.variables,
            RUN_FOLDER: str(self.folder),
            "PYTHONPATH": python_path,
            "PYTHONDONTWRITEBYTECODE": "1",
            "WANDB_MODE": "disabled",
            # A command's runs share these, so that only the first pays for compiling, and pays in full.
            "TORCHINDUCTOR_CACHE_DIR": str(self.folder.parent / "inductor"),
            "TRITON_CACHE_DIR": str(self.folder.parent / "triton"),
        }
        if self.protection is not Protection.OVERLAY:  # a compiler needs temporary files that it can see and write
            variables["TMPDIR"] = str(self.folder / "tmp")
        return {name: value for name, value in variables.items() if value is not None}

    def _wait(self, process: "subprocess.Popen[bytes]", output: _Output, deadline: float) -> None:
        while process.poll() is None and not (self.folder / ANSWER).exists() and time.monotonic() < deadline:
            output.take_in()
            if self.watch is None:
                time.sleep(_POLL_S)
            elif self.watch.refused is None:
                self.watch.answer_next(_POLL_S)
            else:
                return

    def _end(self, process: "subprocess.Popen[bytes]") -> None:
        _kill_all(process, self.folder)
        if self.watch is not None:  # only now, or a paused write would fail and start the script's error handling
            self.watch.close()


def _kill_all(root: "subprocess.Popen[bytes]", folder: Path) -> None:
    """End every process that a program has started. Its own goes first, so that it cannot act on another's death."""
    found = []
    if root.poll() is None:
        with suppress(psutil.Error):
            found = psutil.Process(root.pid).children(recursive=True)
    root.kill()
    root.wait()
    # An orphan or a daemon is nobody's child any more, but it still has the program's environment.
    while True:
        candidates = dict.fromkeys([*found, *_marked(folder)])
        found = [process for process in candidates if _kill(process)]
        if not found:
            return
        time.sleep(_POLL_S)


def _marked(folder: Path) -> list[psutil.Process]:
    """The processes whose environment names this run's folder."""
    marked = []
    for process in psutil.process_iter(["environ"]):
        environment = process.info["environ"] or {}
        if environment.get(RUN_FOLDER) == str(folder):
            marked.append(process)
    return marked


def _kill(process: psutil.Process) -> bool:
    """Kill it, and return whether it may still be running. One that is stuck in the kernel dies when it comes out."""
    with suppress(psutil.Error):
        status = process.status()
        process.kill()
        return status not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DISK_SLEEP)
    return False
