"""Reads the training thread's stack from another thread."""

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from traceback import walk_stack

from lightning_prof._origins import users_frame
from lightning_prof.report.sections import Place


@dataclass
class StackSampler:
    """Make it on the thread that it is to read."""

    home: Callable[[], tuple[str, ...]]  # installed code that counts as the user's
    entry_function: str | None = None  # the loop's outermost function; beyond it is only the call that started it
    _thread: int = field(default_factory=threading.get_ident)

    def stack(self) -> list[Place]:
        """Innermost first."""
        frame = sys._current_frames().get(self._thread)
        frames = walk_stack(frame) if frame is not None else ()
        return [Place(one.f_code.co_filename, line or 0, one.f_code.co_name) for one, line in frames]

    def users_place(self, stack: list[Place]) -> Place | None:
        inside = list(takewhile(lambda place: place.function != self.entry_function, stack))
        index = users_frame([place.file for place in inside], self.home())
        return None if index is None else inside[index]
