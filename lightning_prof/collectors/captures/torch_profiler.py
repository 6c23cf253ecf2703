"""Shares torch's one profiler slot. Two profilers at once can crash the process, so ours always gives way."""

import gc
import json
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
import torch.autograd.profiler as autograd_profiler

from lightning_prof._errors import Guard
from lightning_prof._patches import between
from lightning_prof._phases import leaf_of
from lightning_prof.hooks.installer import bound, installed, wrapping
from lightning_prof.hooks.torch import OTHER_PROFILER_STARTS
from lightning_prof.recording.recorder import Listener
from lightning_prof.recording.tree import Node

_PLAIN_NAME = re.compile(r"[\w /.#-]*", re.ASCII)
_STAND_IN = re.compile(rb'"(lightning_prof\.name\.\w+)"')


@dataclass
class ProfilerSlot:
    loops_profiler: str | None = None  # the class of the Lightning profiler that the user gave the Trainer
    lodgers: list[Callable[[], None]] = field(default_factory=list)  # each frees the slot, if its collector has it

    def why_taken(self) -> str | None:
        if self.loops_profiler == "PyTorchProfiler":
            return "the Trainer has profiler='pytorch', and torch runs one profiler at a time. Remove one of the two"
        if torch._C._autograd._profiler_enabled() or _a_scheduled_profiler_waits():
            return "another torch profiler is running, and torch runs one at a time. Remove one of the two"
        return None

    def claim(self) -> str | None:
        """Free the slot for a capture, or say why that cannot be done."""
        for give_way in self.lodgers:
            give_way()
        return self.why_taken()


def _a_scheduled_profiler_waits() -> bool:
    """torch has no flag for a profiler in its wait or warm-up steps, so look for the object itself."""
    if "ProfilerStep" not in autograd_profiler.KinetoStepTracker._step_dict:
        return False
    kinds = (torch.profiler.profile, *torch.profiler.profile.__subclasses__())
    return any(type(holder) in kinds and getattr(holder, "step_rec_fn", None) for holder in gc.get_referrers(*kinds))


def before_another_starts(give_way: Callable[[], None], guard: Guard) -> ExitStack:
    """Have `give_way` called just before any torch profiler starts, until the result is closed."""
    hooks = ExitStack()
    hooks.enter_context(installed(bound(OTHER_PROFILER_STARTS, wrapping(between(give_way))), guard))
    return hooks


class TraceRanges(Listener):
    """A `record_function` range for each phase. One costs 9 µs, so they exist only while a profiler listens.

    What a policy's call was shows only at the next step of its environment. So wherever time may be filed anew, a range
    is opened under a number, and gets its name in the exported trace.
    """

    job = "marking phases in the trace"

    def __init__(self) -> None:
        self._open: list[torch.profiler.record_function] = []
        self._names: dict[str, str] = {}  # by what torch is given in their place
        self._paths: list[str] = []  # of the open ranges
        self._stretch: tuple[str, torch.profiler.record_function] | None = None

    def push(self, name: str) -> None:
        self._end_stretch(None)
        self._paths.append(name)
        # torch writes a name into its JSON unescaped, and alters some, so an unusual one waits for `with_names`.
        if not _PLAIN_NAME.fullmatch(name):
            stand_in = f"lightning_prof.name.{name.encode().hex()}"
            self._names[stand_in] = name
            name = stand_in
        self._open.append(torch.profiler.record_function(name))
        self._open[-1].__enter__()

    def with_names(self, trace: bytes) -> bytes:
        def named(found: re.Match[bytes]) -> bytes:
            return json.dumps(self._names.get(found[1].decode(), "")).encode()

        return _STAND_IN.sub(named, trace)

    def pop(self) -> None:
        self._end_stretch(None)
        if self._open:
            self._paths.pop()
            self._open.pop().__exit__(None, None, None)

    def _begin_stretch(self) -> None:
        stand_in = f"lightning_prof.name.stretch{len(self._names)}"
        self._stretch = stand_in, torch.profiler.record_function(stand_in)
        self._stretch[1].__enter__()

    def _end_stretch(self, path: str | None) -> None:
        """With no `path`, it was part of the phase that is open."""
        if self._stretch is not None:
            (stand_in, stretch), self._stretch = self._stretch, None
            stretch.__exit__(None, None, None)
            phases = [name for name in self._paths if not name.startswith("ProfilerStep#")]
            self._names[stand_in] = path or (phases[-1] if phases else "other")

    def restart(self, names: list[str]) -> None:
        """End every range, and open these."""
        self._end_stretch(None)
        while self._open:
            self.pop()
        for name in names:
            self.push(name)

    def entered(self, node: Node) -> None:
        self.push(node.path)

    def left(self, node: Node) -> None:
        self.pop()
        if leaf_of(node.path) in ("env_step", "env_reset"):
            self._begin_stretch()

    def refiled(self, node: Node) -> None:
        self._end_stretch(node.path)
        self._begin_stretch()
