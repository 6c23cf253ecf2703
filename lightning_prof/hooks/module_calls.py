"""A hook on the calls of all modules, for a watch that needs only the next few of them."""

import sys
from collections.abc import Callable
from traceback import walk_stack
from typing import Any

from torch.nn.modules.module import register_module_forward_pre_hook

_Callback = Callable[[Any, tuple[Any, ...]], None]


def is_inside_a_forward_pass() -> bool:
    """Whether the module that is now being called was called by another."""
    names = [frame.f_code.co_name for frame, _ in walk_stack(sys._getframe())]
    return names.count("_call_impl") > 1 or "forward" in names


class ModuleCallHook:
    """It slows every layer, so it is set and removed many times a step. To register it each time would be dear."""

    def __init__(self) -> None:
        self.is_set = False
        self._hooks: Any = None  # torch's table
        self._key = 0

    def set(self, callback: _Callback) -> None:
        if self._hooks is None:
            handle = register_module_forward_pre_hook(callback)
            self._hooks, self._key = handle.hooks_dict_ref(), handle.id
        self._hooks[self._key] = callback
        self.is_set = True

    def remove(self) -> None:
        if self.is_set:
            self.is_set = False
            self._hooks.pop(self._key, None)
