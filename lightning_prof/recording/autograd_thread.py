"""On an accelerator, backward runs on autograd's thread, which borrows the waiting training thread's recorder."""

import os
from threading import get_ident

import torch

from lightning_prof._phases import is_within
from lightning_prof.recording.recorder import Recorder

# Each recorder has the thread that first borrowed it. With several GPUs there are more, and they run side by side.
lent: dict[Recorder, int | None] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lent.clear)


def lend(recorder: Recorder) -> None:
    lent[recorder] = None


def take_back(recorder: Recorder) -> None:
    lent.pop(recorder, None)


def borrowed() -> Recorder | None:
    """The recorder of the run whose backward pass this thread is running."""
    if not lent or not is_in_backward():
        return None
    for recorder, thread in list(lent.items()):
        awaits_backward = any(is_within(node.path, "gradient/backward") for node in recorder.open_phases())
        if awaits_backward and thread in (None, get_ident()):
            lent[recorder] = get_ident()
            return recorder
    return None


def is_in_backward() -> bool:
    """Whether autograd's engine has called the code that is running."""
    return torch._C._current_graph_task_id() != -1
