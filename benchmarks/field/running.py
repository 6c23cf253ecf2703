"""Runs one of the programs in a new process and folder, with or without the profiler."""

import ast
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
TIMEOUT_S = 300
# One thread, so that the weights repeat and a second CPU is free for workers. Nothing is fetched or uploaded.
VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_OFFLINE": "1",
    "WANDB_MODE": "disabled",
}


class RunError(Exception):
    """A program failed, or left no account."""


@dataclass
class Run:
    truth: dict
    reports: list  # of the fits, oldest first; a grid search has several
    output: str
    process_s: float  # from its start to its exit

    @property
    def seconds(self):
        """The length of the training, by the program's own clock."""
        return sum(self.truth["seconds"].values())


def run(program, remedies=(), is_profiled=False):
    with tempfile.TemporaryDirectory() as root:
        folder, packages = Path(root, "project"), Path(root, "site-packages")
        folder.mkdir()
        packages.mkdir()
        for helper in ("truth.py", "corpus.py"):
            shutil.copy(HERE / helper, packages)
        (folder / "train.py").write_text(_without_docstring(HERE / "programs" / f"{program}.py"))
        command = [sys.executable, "train.py", *remedies]
        if is_profiled:
            command[1:1] = ["-m", "lightning_prof", "run", "--dirpath", "profile"]
        caches = {"HF_HOME": f"{root}/hf", "TORCHINDUCTOR_CACHE_DIR": f"{root}/inductor"}
        path = os.pathsep.join([str(packages), str(HERE.parents[1])])
        began = time.perf_counter()
        output = _output_of(command, folder, {**os.environ, **VARIABLES, **caches, "PYTHONPATH": path})
        process_s = time.perf_counter() - began
        if not (folder / "truth.json").exists():
            raise RunError(f"{program} did not call truth.finish")
        reports = [json.loads(file.read_text()) for file in folder.glob("profile/**/report.json")]
        reports.sort(key=lambda report: report["saved_at"])
        return Run(json.loads((folder / "truth.json").read_text()), reports, output, process_s)


def _without_docstring(file):
    """With its lines kept in place. The docstring says what is wasteful, and a report could quote it."""
    text = file.read_text()
    length = ast.parse(text).body[0].end_lineno
    return "\n" * length + "".join(text.splitlines(keepends=True)[length:])


def _output_of(command, folder, environment):
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True, **streams)
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(TIMEOUT_S)
        finally:
            with suppress(ProcessLookupError):  # a worker that is left behind would slow the next run
                os.killpg(process.pid, signal.SIGKILL)
        status = process.wait()
        log.seek(0)
        output = log.read()
    if status:
        raise RunError(f"exit status {status}:\n{output[-3000:]}")
    return output


if __name__ == "__main__":
    name, *words = sys.argv[1:]
    result = run(name, [word for word in words if word != "--bare"], is_profiled="--bare" not in words)
    print(result.output[-6000:], json.dumps(result.truth, indent=2), sep="\n")
