"""What the host and its program tell each other, through files in the folder of one run."""

import os
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

RUN_FOLDER = "LIGHTNING_PROF_SANDBOX"  # not for users; it also marks each process that the program has started
SETUP, ORDER, ANSWER = "setup.pickle", "order.pickle", "answer.pickle"


@dataclass
class Setup:
    """What each of the program's Python processes does before its first line."""

    is_diverted: bool
    writable: list[str]
    on_start: str | None  # the import path of a function to call


def run_folder() -> Path:
    return Path(os.environ[RUN_FOLDER])


def send(path: Path, message: object) -> None:
    """The file appears whole, even if several ranks write it at once."""
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_bytes(pickle.dumps(message))
    draft.replace(path)


def receive(path: Path) -> Any:
    return pickle.loads(path.read_bytes())
