"""Keeps the hooks and `torch.compile` out of each other's way, in a program that may never load Dynamo."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet

from torch._compile import _disable_dynamo  # unlike the public one, it imports Dynamo only at the first call

from lightning_prof.hooks.installer import on_import

_DYNAMO = "torch._dynamo"
_waiting_for_dynamo: WeakSet[partial[Any]] = WeakSet()


def uses_compile() -> bool:
    """Compiled code is guarded on the hooks of all modules, and would be compiled anew for each one that is set."""
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    if dynamo is None:
        return False
    return any(dynamo.cached_backends.values()) or sys.modules["torch._dynamo.convert_frame"].FRAME_COUNTER > 0


def outside_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that Dynamo neither traces nor compiles.

    To import Dynamo takes a second, so the function is called as it is until the program has done that. It is held in
    a `partial`, because Dynamo would compile a function of ours that chose between the two.
    """
    if _DYNAMO in sys.modules:
        return partial(_disable_dynamo(function))
    holder = partial(function)
    _waiting_for_dynamo.add(holder)
    return holder


def _keep_dynamo_out(dynamo: object) -> None:
    holder: Any
    for holder in list(_waiting_for_dynamo):
        holder.__setstate__((_disable_dynamo(holder.func), holder.args, holder.keywords, None))


on_import(_DYNAMO, _keep_dynamo_out)
