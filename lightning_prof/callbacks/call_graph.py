"""A cProfile call graph of a window."""

import cProfile
import marshal
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from threading import get_ident
from typing import Any

import lightning_prof
from lightning_prof._phases import OWN_WORK
from lightning_prof.callbacks.options import check_count
from lightning_prof.callbacks.probe import is_a
from lightning_prof.callbacks.session import Session
from lightning_prof.callbacks.tool import Tool
from lightning_prof.callbacks.window import WindowCallback, WindowTool
from lightning_prof.recording.recorder import Listener
from lightning_prof.recording.tree import Node
from lightning_prof.report.sections import Capture, Cost

_MAX_TOP = 200
_OUR_FILES = tuple(
    os.path.join(os.path.dirname(lightning_prof.__file__), name) for name in ("callbacks", "recording", "_errors.py")
)
_LIGHTNING = re.compile(r"[/\\](lightning[/\\](pytorch|fabric)|pytorch_lightning|lightning_fabric)[/\\]")
_TORCH = re.compile(r"-packages[/\\]torch[/\\]")
_TAKEN = "another Python profiler is active, and Python runs one at a time. Remove one of the two"


class CallGraph(WindowCallback):
    """Runs cProfile over a window, lists the costliest functions, and saves a `.prof` file for pstats or snakeviz.

    Args:
        start_step: The window's first step, counted in batches from 0. When unset, the first after warm-up.
        num_steps: How many steps it holds; 1 when unset, and -1 for all that follow.
        every_n_steps: Open it again this many steps after each start.
        epoch: In place of the three above, one whole epoch with its rollouts.
        top: How many functions to list, by cumulative time. The report keeps at most 200.
        dirpath: The folder for the report. Like the next two options, it is shared by all the profiler's callbacks.
        warmup_steps: How many first steps stay out of the statistics; 3 when unset.
        sync_device: Wait for the device at each phase boundary.

    Example::

        Trainer(callbacks=[CallGraph(epoch=1, top=10)])
    """

    _default_num_steps = 1

    def __init__(
        self,
        *,
        start_step: int | None = None,
        num_steps: int | None = None,
        every_n_steps: int | None = None,
        epoch: int | None = None,
        top: int = 25,
        dirpath: str | Path | None = None,
        warmup_steps: int | None = None,
        sync_device: bool | None = None,
    ) -> None:
        super().__init__(
            start_step=start_step,
            num_steps=num_steps,
            every_n_steps=every_n_steps,
            epoch=epoch,
            dirpath=dirpath,
            warmup_steps=warmup_steps,
            sync_device=sync_device,
        )
        check_count(self, "top", top, 1)
        self._top = min(top, _MAX_TOP)

    def _tools(self, session: Session) -> list[Tool]:
        return [_CallProfiler(session, self)]


def _python_profiler_is_active() -> bool:
    monitoring = getattr(sys, "monitoring", None)  # cProfile uses it from Python 3.12 on
    return sys.getprofile() is not None or bool(monitoring and monitoring.get_tool(monitoring.PROFILER_ID))


def _keep_to_this_thread() -> None:
    """From Python 3.12 on, cProfile hears every thread, and mixes their calls into one stack."""
    monitoring = getattr(sys, "monitoring", None)
    if monitoring is None:
        return
    tool, thread = monitoring.PROFILER_ID, get_ident()

    def on_this_thread(callback: Callable[..., object]) -> Callable[..., object]:
        return lambda *args: callback(*args) if get_ident() == thread else None

    events = monitoring.get_events(tool)
    monitoring.set_events(tool, 0)
    for event in filter(None, vars(monitoring.events).values()):
        if (callback := monitoring.register_callback(tool, event, None)) is not None:
            monitoring.register_callback(tool, event, on_this_thread(callback))
    monitoring.set_events(tool, events)


class _CallProfiler(WindowTool, Listener):
    def __init__(self, session: Session, callback: CallGraph) -> None:
        super().__init__(session, callback)
        self._top = callback._top
        self._profile: cProfile.Profile | None = None
        self._running = False

    def prepare(self) -> bool:
        if _python_profiler_is_active() or is_a(self.session.probe.user_profiler, "AdvancedProfiler"):
            return self.stand_aside(_TAKEN)
        return True

    def begin(self) -> None:
        self._profile = cProfile.Profile()
        self.session.recorder.listen(self)
        self._resume()

    def end(self, failed: bool) -> None:
        self._pause()
        self.session.recorder.unlisten(self)

    # Another capture's start and export are not the user's code.

    def entered(self, node: Node) -> None:
        if node.path == OWN_WORK:
            self._pause()

    def left(self, node: Node) -> None:
        if node.path == OWN_WORK:
            self._resume()

    def _resume(self) -> None:
        if _python_profiler_is_active():
            self.stand_aside(_TAKEN)
        elif self._profile is not None:
            self._running = True
            self._profile.enable()
            _keep_to_this_thread()

    def _pause(self) -> None:
        if self._running and self._profile is not None:
            self._running = False
            active: object = sys.getprofile()
            if active in (self._profile, None):  # else another has taken over, and this would stop it
                self._profile.disable()
            else:
                self.stand_aside(_TAKEN)

    def export(self, capture: Capture, name: str) -> None:
        profile, self._profile = self._profile, None
        assert profile is not None
        profile.snapshot_stats()
        stats = profile.stats
        wrappers = _wrappers(stats)
        theirs = [key for key in stats if not key[0].startswith(_OUR_FILES) and key not in wrappers]
        for key in sorted(theirs, key=lambda key: -stats[key][3])[: self._top]:
            _, calls, self_s, total_s, _ = stats[key]
            capture.functions.append(Cost(_function_name(*key), calls, self_s, total_s))
        if theirs:
            self.session.output.add_artifact("callgraph", f"{name}.prof", marshal.dumps(stats))


def _wrappers(stats: dict[Any, Any]) -> set[tuple[str, int, str]]:
    """Lightning's and torch's functions that only pass a call on. They would fill the whole list."""
    in_longest_callee: dict[Any, float] = {}
    for *_, callers in stats.values():
        for caller, (*_, total_s) in callers.items():
            in_longest_callee[caller] = max(in_longest_callee.get(caller, 0.0), total_s)
    return {
        key
        for key, (_, _, self_s, total_s, _) in stats.items()
        if (_LIGHTNING.search(key[0]) and self_s < 0.1 * total_s)
        or (_TORCH.search(key[0]) and in_longest_callee.get(key, 0.0) > 0.9 * total_s)
    }


def _function_name(file: str, line: int, function: str) -> str:
    if file == "~":  # a function written in C
        return function[:200]
    return f"{function} ({'/'.join(Path(file).parts[-2:])}:{line})"[:200]
