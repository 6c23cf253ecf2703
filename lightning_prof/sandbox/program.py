"""What the host is asked to run, and what came of it."""

import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

AFTER_A_REFUSAL = (
    "leave that write out for now, or point it into tempfile.gettempdir(). With --allow-writes, it is really made."
)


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
