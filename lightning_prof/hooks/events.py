"""Carries what the hooks see of a plain loop to whoever follows the loop on that thread.

| event | arguments |
|---|---|
| `optimizer_made` | the optimizer |
| `iter_begins`, `fetch_begins`, `backward_begins` | the loader, its iterator, and the loss |
| `update_begins` | the optimizer, and whether it has a closure |
| `capture_begins`, `replay_begins` | the CUDA graph |
| `compile_begins` | the backend, where it is given by position |
| each of those with `_ended` | the result, and the error |
| `gradients_off` | the frame that enters the block |
| `gradients_on` | none. It is also sent as a gap begins in which a rollout may end |
| `drawing_a_batch` | none |
| `saving` | the object that `torch.save` writes to a file |

The hooks that every step calls have two ways. The general one keeps Dynamo out and looks for the follower. While
nothing is compiled, the follower's own thread has shortcuts.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

from torch.compiler import is_dynamo_compiling

from lightning_prof._patches import Decorator, Disposable, inside, with_shortcut
from lightning_prof.hooks.dynamo import uses_compile
from lightning_prof.hooks.installer import Attach, Hook, wrapping
from lightning_prof.recording.marks import Mark, automatic_phase, this_thread
from lightning_prof.recording.recorder import Recorder, Shortcut

# The names of hooks, for their shortcuts and for the phases that ignore them
BLOCKS = "no_grad"
_PAIRED_EVENTS = ("fetch", "backward")
STEP_PHASES = {
    path: automatic_phase(path, ignores=(path, BLOCKS))
    for path in ("gradient/zero_grad", "gradient/clip", "gradient/scheduler", "gradient/scaler")
}


class Follower(Protocol):
    def on_event(self, event: str, *args: Any) -> None: ...

    def takes_marks(self) -> bool: ...


# A follower hears a thread only while its recorder is that thread's, so a Trainer or an extra pass inside is not heard.
_followers: dict[Recorder | None, Follower] = {}


@contextmanager
def following(recorder: Recorder, follower: Follower, takes_shortcuts: bool = True) -> Iterator[None]:
    """One that may hand the thread over to another in the middle of a call must take no shortcuts."""
    _followers[recorder] = follower
    if takes_shortcuts and not uses_compile():
        recorder.send_directly = follower.on_event
        recorder.shortcuts.update(_shortcuts_to(follower, recorder))
    try:
        yield
    finally:
        _close_shortcuts(recorder)
        del _followers[recorder]


def close_all_shortcuts() -> None:
    """Dynamo is about to be used, on whichever thread, and would trace them."""
    for recorder in list(_followers):
        if recorder is not None:
            _close_shortcuts(recorder)


def _close_shortcuts(recorder: Recorder) -> None:
    recorder.send_directly = None
    for name in (*_PAIRED_EVENTS, *STEP_PHASES):
        recorder.shortcuts.pop(name, None)


def _shortcuts_to(follower: Follower, recorder: Recorder) -> dict[str, Shortcut]:
    shortcuts = {}
    for event in _PAIRED_EVENTS:
        shortcuts[event] = Shortcut(
            partial(follower.on_event, f"{event}_begins"), partial(follower.on_event, f"{event}_ended")
        )
    for path, mark in STEP_PHASES.items():
        shortcuts[path] = Shortcut(partial(_enter_if_taken, follower, recorder, mark), partial(recorder.leave, mark))
    return shortcuts


def _enter_if_taken(follower: Follower, recorder: Recorder, mark: Mark, _: object) -> bool:
    if not follower.takes_marks():
        return True
    recorder.enter(mark)
    return False


def or_shortcut(name: str, decorate: Decorator) -> Decorator:
    """`decorate` makes the hook's general way."""
    return lambda function: with_shortcut(function, decorate(function), name, this_thread, is_dynamo_compiling)


def send(event: str, *args: Any) -> None:
    """Call it from a function that is `outside_dynamo`. Dynamo breaks its graph at each hooked call anyway."""
    follower = _followers.get(this_thread.recorder)
    if follower is not None:
        follower.on_event(event, *args)


def takes_marks() -> bool:
    """Whether a call on this thread is now a phase of a plain loop."""
    follower = _followers.get(this_thread.recorder)
    return follower is not None and follower.takes_marks()


def phase_hook(target: str, path: str, attach: Callable[[Decorator], Attach] = wrapping) -> Hook:
    """A hook that files each of a plain loop's calls of `target` under the phase `path`."""
    return Hook(target, attach(_as_phase(path)), f"the phase `{path}`", "its time may go to another phase")


def _as_phase(path: str) -> Decorator:
    mark = STEP_PHASES.get(path) or automatic_phase(path)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        return inside(function, Disposable(_mark_if_taken, mark))

    return or_shortcut(path, decorate) if path in STEP_PHASES else decorate


def _mark_if_taken(mark: Mark) -> Mark | None:
    if is_dynamo_compiling() or not takes_marks():
        return None
    return mark
