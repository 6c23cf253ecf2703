"""Attaches hooks to libraries for as long as some run needs them.

It imports nothing: a hook waits until the program has imported its module.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from types import FunctionType, ModuleType
from typing import Any

import wrapt

from lightning_prof._errors import Guard, is_from_a_signal_handler, message_of
from lightning_prof._patches import Decorator, Patches

# It gets the module or class that has the target, and the target's name there.
Attach = Callable[[Patches, Any, str], None]


@dataclass(frozen=True, eq=False)
class Hook:
    """One place where the profiler attaches to a library."""

    target: str  # as in "torch.utils.data:DataLoader.__iter__"
    attach: Attach
    reports: str  # what the profiler learns from it
    lost: str  # what is wrong in the report without it, as a clause

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    @property
    def name(self) -> str:
        return self.target.replace(":", ".")

    def locate(self, module: ModuleType) -> tuple[Any, str]:
        """The owner of the target, and its name there. Raises AttributeError if the library has no such name."""
        *owners, attribute = self.target.partition(":")[2].split(".")
        owner: Any = module
        for name in owners:
            owner = getattr(owner, name)
        getattr(owner, attribute)
        return owner, attribute


def wrapping(decorate: Decorator) -> Attach:
    """Replace a module's function, or a class's method, by `decorate` of it."""

    def attach(patches: Patches, owner: Any, name: str) -> None:
        if isinstance(owner, ModuleType):
            patches.wrap_function(owner, name, decorate)
        else:
            patches.wrap_definition(owner, name, decorate)

    return attach


def wrapping_in_subclasses(decorate: Decorator) -> Attach:
    """Wrap a method in its class and wherever a subclass overrides it, also in subclasses that are still to come."""

    def attach(patches: Patches, base: Any, name: str) -> None:
        seen: set[type] = set()
        earlier = vars(base).get("__init_subclass__")

        def wrap_class(kind: type) -> None:
            if kind in seen:
                return
            seen.add(kind)
            if isinstance(vars(kind).get(name), FunctionType):
                patches.wrap_definition(kind, name, decorate)
            subclasses: list[type] = kind.__subclasses__()
            for subclass in subclasses:
                wrap_class(subclass)

        def wrap_new_class(kind: type, /, **options: Any) -> None:
            if earlier is None:
                super(base, kind).__init_subclass__(**options)
            else:
                earlier.__get__(None, kind)(**options)
            wrap_class(kind)

        patches.replace(base, "__init_subclass__", classmethod(wrap_new_class))
        wrap_class(base)

    return attach


def registering(callback: Callable[..., Any]) -> Attach:
    """Give `callback` to a library's own function for hooks, which returns a handle with `remove`."""

    def attach(patches: Patches, owner: Any, name: str) -> None:
        patches.on_undo(getattr(owner, name)(callback).remove)

    return attach


@dataclass
class _Attachment:
    patches: Patches = field(default_factory=Patches)
    failure: str | None = None


_lock = threading.RLock()
_users: dict[Hook, list[Guard]] = {}
_attachments: dict[Hook, _Attachment] = {}  # in the order in which they were made


@contextmanager
def installed(hooks: Sequence[Hook], guard: Guard) -> Iterator[None]:
    """The hooks are process-wide, and come off as the last such block ends. One that fails is a warning of `guard`."""
    with _lock:
        for hook in hooks:
            _users.setdefault(hook, []).append(guard)
    try:
        # No lock is held here, since another thread may be importing one of the modules, and will then need it.
        for module in dict.fromkeys(hook.module for hook in hooks):
            _follow_import(module)
            if sys.modules.get(module) is not None:
                _attach_to(module, sys.modules[module])
        yield
    finally:
        _release(hooks, guard)


@cache
def _follow_import(module: str) -> None:
    wrapt.register_post_import_hook(partial(_attach_to, module), module)


def _attach_to(name: str, module: ModuleType) -> None:
    with _lock:
        for hook, guards in list(_users.items()):
            if hook.module != name:
                continue
            if hook not in _attachments:
                _attach(hook, module)
            failure = _attachments[hook].failure
            if failure is not None:
                for guard in guards:
                    guard.warn(hook.target, f"{hook.name} could not be watched, so {hook.lost}. {failure}")


def _attach(hook: Hook, module: ModuleType) -> None:
    attachment = _attachments[hook] = _Attachment()
    try:
        hook.attach(attachment.patches, *hook.locate(module))
    except Exception as error:
        attachment.patches.undo()
        if is_from_a_signal_handler(error):
            raise
        attachment.failure = f"{type(error).__name__}: {message_of(error)}"


def _release(hooks: Sequence[Hook], guard: Guard) -> None:
    with _lock:
        for hook in hooks:
            _users[hook].remove(guard)
            if not _users[hook]:
                del _users[hook]
        for hook in reversed(list(_attachments)):  # a later hook may have wrapped an earlier one's wrapper
            if hook not in _users:
                _attachments.pop(hook).patches.undo()
