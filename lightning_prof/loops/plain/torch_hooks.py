"""Wraps the few calls to torch that every training loop makes, and tells the thread's driver of each.

The wrappers are process-wide, and come off when the last run that needs them has ended.
"""

import io
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Protocol

import torch
from torch._compile import _disable_dynamo as _outside_dynamo  # unlike the public one, it imports Dynamo late
from torch.compiler import is_dynamo_compiling
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from lightning_prof._patches import Patches
from lightning_prof.recording.marks import automatic_phase, this_thread
from lightning_prof.recording.recorder import Recorder

_CLOSURE = automatic_phase("gradient/forward")
_GRAD_MODES: list[type] = [torch.no_grad, torch.inference_mode, torch.set_grad_enabled]
_CLIPPING = ("clip_grad_norm_", "clip_grad_value_", "get_total_norm", "clip_grads_with_norm_")
_MARKED: list[tuple[Any, str, str]] = [
    (torch.optim.Optimizer, "zero_grad", "gradient/zero_grad"),
    *((torch.nn.utils, name, "gradient/clip") for name in _CLIPPING),
    # These are the parts of `clip_grad_norm_`, for a script that imported it by name before the run.
    *((torch.nn.utils.clip_grad, name, "gradient/clip") for name in ("_get_total_norm", "_clip_grads_with_norm_")),
    (torch.amp.GradScaler, "unscale_", "gradient/scaler"),
    (torch.amp.GradScaler, "update", "gradient/scaler"),
]


class Follower(Protocol):
    def on_event(self, event: str, *args: Any) -> None: ...

    def takes_marks(self) -> bool: ...


# A follower hears a thread only while its recorder is that thread's, so a Trainer or an extra pass inside is not heard.
_followers: dict[Recorder | None, Follower] = {}
_installed = ExitStack()
_lock = threading.RLock()


@contextmanager
def following(recorder: Recorder, follower: Follower) -> Iterator[None]:
    with _lock:
        if not _followers:
            _install()
        _followers[recorder] = follower
    try:
        yield
    finally:
        with _lock:
            del _followers[recorder]
            if not _followers:
                _installed.close()


# Dynamo breaks its graph at each of the wrapped calls anyway, so this adds no break.
@_outside_dynamo
def _notify(event: str, *args: Any) -> None:
    if (follower := _followers.get(this_thread.recorder)) is not None:
        follower.on_event(event, *args)


def _reported(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The follower gets the call's arguments before it, and after it the result and the error as well."""
    begins, ended = f"{name}_begins", f"{name}_ended"

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        arguments = (*args, *kwargs.values())
        _notify(begins, arguments)
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            _notify(ended, arguments, None, error)
            raise
        _notify(ended, arguments, result, None)
        return result

    return wrapped


def _reporting_gradients_on(leave: Callable[..., None]) -> Callable[..., None]:
    """Validation ends where gradients are on again."""

    def wrapped(*args: Any) -> None:
        leave(*args)
        if torch.is_grad_enabled():
            _notify("gradients_on")

    return _outside_dynamo(wrapped)


def _takes_marks() -> bool:
    follower = _followers.get(this_thread.recorder)
    return follower is not None and follower.takes_marks()


def marked(path: str, function: Callable[..., Any]) -> Callable[..., Any]:
    mark = automatic_phase(path)

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with nullcontext() if is_dynamo_compiling() or not _takes_marks() else mark:
            return function(*args, **kwargs)

    return wrapped


def _as_checkpoint(save: Callable[..., Any]) -> Callable[..., Any]:
    to_file = marked("checkpoint", save)

    def wrapped(obj: object, f: Any, *args: Any, **kwargs: Any) -> Any:
        # Pickling a tensor saves it to a buffer, and that is no checkpoint.
        return (save if isinstance(f, io.BytesIO) else to_file)(obj, f, *args, **kwargs)

    return wrapped


@_outside_dynamo
def _before_update(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    _notify("update_begins", (None, optimizer, *args[1:], *kwargs.values()))
    if not _takes_marks():
        return None
    # A closure, as for LBFGS, runs forward and backward inside the update.
    if callable(closure := kwargs.get("closure")):
        return args, {**kwargs, "closure": _CLOSURE(closure)}
    return ((args[0], _CLOSURE(args[1]), *args[2:]), kwargs) if len(args) > 1 and callable(args[1]) else None


def _after_update(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    _notify("update_ended", (None, optimizer), None, None)


def _install() -> None:
    patches = Patches()
    _installed.callback(patches.undo)
    patches.wrap_definition(DataLoader, "__iter__", partial(_reported, "iter"))
    patches.wrap_definition(_BaseDataLoaderIter, "__next__", partial(_reported, "fetch"))
    patches.wrap_definition(torch.autograd, "backward", partial(_reported, "backward"))
    patches.wrap_definition(torch.optim.Optimizer, "__init__", partial(_reported, "new_optimizer"))
    patches.wrap_definition(torch.amp.GradScaler, "step", partial(_reported, "update"))  # it may skip the optimizer
    patches.wrap_definition(torch, "save", _as_checkpoint)
    for home, name, path in _MARKED:
        patches.wrap_definition(home, name, partial(marked, path))
    for context in _GRAD_MODES:
        patches.wrap_definition(context, "__exit__", _reporting_gradients_on)
    schedulers: list[type] = [LRScheduler, *LRScheduler.__subclasses__()]
    for scheduler in schedulers:
        if "step" in vars(scheduler):
            patches.wrap_definition(scheduler, "step", partial(marked, "gradient/scheduler"))
    _installed.enter_context(register_optimizer_step_pre_hook(_before_update))
    _installed.enter_context(register_optimizer_step_post_hook(_after_update))
