"""What may follow a recorder's phases, or the calls of its environments."""

from collections.abc import Callable
from typing import Any, Protocol

from lightning_prof.recording.ledger import Span
from lightning_prof.recording.tree import Node


class Listener:
    """Is told of each phase boundary, just before the host clock is read."""

    job = "following phases"

    def entered(self, node: Node) -> None:
        pass

    def left(self, node: Node) -> None:
        pass

    def cut(self, span: Span) -> None:
        pass

    def refiled(self, node: Node) -> None:
        """The time since the last boundary belongs to `node`. The open phase goes on."""

    def edit_row(self, edit: Callable[[list[float]], None]) -> None:
        """A listener that keeps a row of its own must call `edit` on it, as it stands at this instant."""


class EnvWatch(Protocol):
    """Is told of each call of an environment's `step` and `reset`."""

    def follows(self, name: str) -> bool: ...

    def call_begins(self, name: str, envs: int) -> Any: ...

    def call_ended(self, token: Any, result: Any, error: BaseException | None) -> None: ...
