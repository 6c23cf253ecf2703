"""Runs Python in a process of its own.

To import torch and Lightning takes seconds, so the process is forked from one that has them. Ask for a `cold` start
where that could hide a fault: the order of imports, a variable that is read during one, or how Python itself starts.
"""

import atexit
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from contextlib import contextmanager, suppress
from functools import cache
from multiprocessing import Pipe
from pathlib import Path

from tests.toys import ROOT

TIMEOUT_S = 240
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
_OURS = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
_BEFORE_ANY_TEST = dict(os.environ)


@cache
def _warm_python():
    ours, theirs = Pipe()
    command = [sys.executable, ROOT / "tests/warm_python.py", str(theirs.fileno())]
    with theirs:
        server = subprocess.Popen(command, cwd=ROOT, env={**_BEFORE_ANY_TEST, **_OURS}, pass_fds=[theirs.fileno()])
    atexit.register(server.kill)
    return ours


class Job:
    """A forked process. It leads a process group, which holds all that it starts."""

    def __init__(self, arguments, environment, folder):
        self.stdout, self.stderr = Path(folder, "stdout"), Path(folder, "stderr")
        self._connection, self._status = _warm_python(), None
        self._connection.send((list(map(str, arguments)), os.getcwd(), environment, (self.stdout, self.stderr)))
        self.pid = self._connection.recv()

    def wait(self):
        if self._status is None:
            assert self._connection.poll(TIMEOUT_S), f"it is still running, and has printed: {self.stderr.read_text()}"
            self._status = self._connection.recv()
        return self._status


@contextmanager
def started(*arguments, environment=None):
    """`python ARGUMENTS` in the background, one at a time. What is left of it is killed at the end of the block."""
    with tempfile.TemporaryDirectory() as folder:
        job = Job(arguments, {**os.environ, **_OURS, **(environment or {})}, folder)
        try:
            yield job
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
            job.wait()


def python(*arguments, environment=None, status=0, cold=False):
    """Run `python ARGUMENTS` to its end, and check its exit status unless `status` is None."""
    if cold:
        variables = {**os.environ, **_OURS, **(environment or {})}
        result = subprocess.run(
            [sys.executable, *arguments], env=variables, capture_output=True, text=True, timeout=TIMEOUT_S
        )
    else:
        with started(*arguments, environment=environment) as job:
            result = subprocess.CompletedProcess(arguments, job.wait(), job.stdout.read_text(), job.stderr.read_text())
    assert status in (None, result.returncode), result.stdout + result.stderr
    return result


def run_script(source, *arguments, **options):
    """Run `source` as train.py, which can import the tests' modules."""
    Path("train.py").write_text(textwrap.dedent(source))
    return python("train.py", *arguments, **options)
