"""Hooks on torch's `no_grad` blocks and their like.

A policy's every call has a block, and so has each of torch's own helpers. So these wrappers are written out, with the
methods' own arguments, and send nothing inside a phase that ignores blocks or in a rollout's quiet gap.
"""

import sys
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any

from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling

from lightning_prof._origins import PROFILER, library_of
from lightning_prof.hooks.dynamo import outside_dynamo
from lightning_prof.hooks.events import BLOCKS, send
from lightning_prof.hooks.installer import Hook, wrapping
from lightning_prof.recording.marks import this_thread

_Method = Callable[..., None]


def _sending_gradients_off(enter: _Method) -> _Method:
    @outside_dynamo
    def general_way(block: object) -> None:
        if is_grad_enabled():
            send("gradients_off", sys._getframe(1))
        enter(block)

    def wrapped(block: object) -> None:
        recorder = None if is_dynamo_compiling() else this_thread.recorder
        if recorder is None:
            general_way(block)
            return
        recorder.hooked_calls += 1
        send_directly = recorder.send_directly
        if BLOCKS in recorder.frame.ignores:
            enter(block)
        elif send_directly is None:
            general_way(block)
        else:
            if is_grad_enabled():
                recorder.is_block_skipped = recorder.quiet_gap == recorder.last
                if not recorder.is_block_skipped:
                    send_directly("gradients_off", sys._getframe(1))
            enter(block)

    return wrapped


def _sending_gradients_on(leave: _Method) -> _Method:
    @outside_dynamo
    def general_way(*args: Any) -> None:
        leave(*args)
        if is_grad_enabled():
            send("gradients_on")

    def wrapped(block: object, exc_type: object, exc_value: object, traceback: object) -> None:
        recorder = None if is_dynamo_compiling() else this_thread.recorder
        if recorder is None:
            general_way(block, exc_type, exc_value, traceback)
            return
        recorder.hooked_calls += 1
        send_directly = recorder.send_directly
        if BLOCKS in recorder.frame.ignores or (recorder.is_block_skipped and recorder.quiet_gap == recorder.last):
            leave(block, exc_type, exc_value, traceback)
        elif send_directly is None:
            general_way(block, exc_type, exc_value, traceback)
        else:
            leave(block, exc_type, exc_value, traceback)
            if is_grad_enabled():
                send_directly("gradients_on")

    return wrapped


def entered_block(frame: FrameType) -> tuple[Hashable, str]:
    """What tells the `no_grad` block that is being entered from the others, and the name of its function."""
    while frame.f_back is not None and library_of(frame.f_code.co_filename) in ("torch", PROFILER):
        if frame.f_code.co_name == "decorate_context":  # the block is a whole function, which is still to run
            break
        frame = frame.f_back
    code = frame.f_code
    if code.co_name == "decorate_context":
        code = getattr(frame.f_locals.get("func"), "__code__", code)
    return (id(code), frame.f_lasti), code.co_name


def _block_begins(name: str) -> Hook:
    attach = wrapping(_sending_gradients_off)
    return Hook(f"torch:{name}.__enter__", attach, "model calls that no update follows", "they count as forward")


def _block_ends(name: str) -> Hook:
    attach = wrapping(_sending_gradients_on)
    return Hook(f"torch:{name}.__exit__", attach, "where validation ends", "validation may end late")


BLOCK_HOOKS = (
    _block_begins("no_grad"),
    _block_begins("inference_mode"),
    _block_ends("no_grad"),
    _block_ends("inference_mode"),
)
GRADIENTS_SET = _block_ends("set_grad_enabled")
