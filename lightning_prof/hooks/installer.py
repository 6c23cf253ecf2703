"""Attaches hooks to libraries for as long as some run needs them.

It imports nothing: a hook waits until the program has imported its module.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from types import FunctionType, ModuleType
from typing import Any

import wrapt

from lightning_prof._errors import Guard, is_from_a_signal_handler, message_of
from lightning_prof._patches import Decorator, Patches

# It gets the module, class or object that has the target, and the target's name there.
Attach = Callable[[Patches, Any, str], None]


@dataclass(frozen=True, eq=False)
class Hook:
    """One place where the profiler attaches to a library."""

    target: str  # as in "torch.utils.data:DataLoader.__iter__" or, for `attach_to`, "Trainer:fit_loop.setup_data"
    attach: Attach | None  # None where its user says that, through `bound`
    reports: str  # what the profiler learns from it, or does with it
    lost: str = "the command cannot go on"  # what is wrong without it, as a clause

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    @property
    def name(self) -> str:
        return self.target.replace(":", ".")

    def locate(self, module: object) -> tuple[Any, str]:
        """The owner of the target, and its name there. Raises AttributeError if the library has no such name."""
        *owners, attribute = self.target.partition(":")[2].split(".")
        owner: Any = module
        for name in owners:
            owner = getattr(owner, name)
        getattr(owner, attribute)
        return owner, attribute


def hooks_on(*targets: str, reports: str, lost: str = Hook.lost) -> tuple[Hook, ...]:
    """Hooks that share their purpose, and whose user says how they are attached."""
    return tuple(Hook(target, None, reports, lost) for target in targets)


def bound(hooks: Iterable[Hook], attach: Attach) -> list[Hook]:
    return [replace(hook, attach=attach) for hook in hooks]


# Ways to attach


def wrapping(decorate: Decorator) -> Attach:
    """Replace a module's function, a class's method or one object's method by `decorate` of it."""

    def attach(patches: Patches, owner: Any, name: str) -> None:
        if isinstance(owner, ModuleType):
            patches.wrap_function(owner, name, decorate)
        elif isinstance(owner, type):
            patches.wrap_definition(owner, name, decorate)
        else:
            patches.wrap(owner, name, decorate, is_scriptable=False)

    return attach


def calling(substitute: Callable[..., Any]) -> Attach:
    """Call `substitute` in the function's place, with that function and then its arguments."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: substitute(function, *args, **kwargs)

    return lambda patches, owner, name: patches.wrap_definition(owner, name, decorate)


def editing(edit: Callable[[dict[str, Any]], object]) -> Attach:
    """Let `edit` change the arguments of each call, which it gets by name, however they were passed."""

    def call_edited(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(function).bind(*args, **kwargs)
        edit(call.arguments)
        # What came by keyword stays so, as a decorator's `**kwargs` may expect.
        positional = [call.arguments.pop(name) for name in list(call.signature.parameters)[: len(args)]]
        keywords = {}
        for name, value in call.arguments.items():
            parameter = call.signature.parameters.get(name)
            if parameter is not None and parameter.kind is parameter.VAR_KEYWORD:
                keywords.update(value)
            else:
                keywords[name] = value
        return function(*positional, **keywords)

    return calling(call_edited)


def replacing(value: object) -> Attach:
    return lambda patches, owner, name: patches.replace(owner, name, value)


def wrapping_in_subclasses(decorate: Decorator, left_out: Collection[str] = ()) -> Attach:
    """Wrap a method in its class and wherever a subclass overrides it, also in subclasses that are still to come.

    `left_out` has the full names of classes whose own method is not wrapped.
    """

    def attach(patches: Patches, base: Any, name: str) -> None:
        seen: set[type] = set()
        earlier = vars(base).get("__init_subclass__")

        def wrap_class(kind: type) -> None:
            if kind in seen:
                return
            seen.add(kind)
            method = vars(kind).get(name)
            # A coroutine function returns before its work, and would no longer be known for one.
            is_ordinary = isinstance(method, FunctionType) and not inspect.iscoroutinefunction(method)
            if is_ordinary and f"{kind.__module__}.{kind.__qualname__}" not in left_out:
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


# Installing


class _Refusing(Guard):
    """For a hook without which a command would give a wrong answer, or touch what it must not."""

    def warn(self, topic: str, message: str) -> None:
        raise RuntimeError(message)


@dataclass
class _Attachment:
    patches: Patches = field(default_factory=Patches)
    failure: str | None = None


_lock = threading.RLock()
_users: dict[Hook, list[Guard]] = {}
_attachments: dict[Hook, _Attachment] = {}  # in the order in which they were made


@contextmanager
def installed(hooks: Sequence[Hook], guard: Guard | None = None) -> Iterator[None]:
    """The hooks are process-wide, and come off as the last such block ends.

    One that fails is a warning of `guard`. With no guard it is an error.
    """
    guard = guard or _Refusing()
    try:
        _install(hooks, guard)
        yield
    finally:
        _release(hooks, guard)


def install_for_good(hooks: Sequence[Hook]) -> None:
    """For a process that `tune` or `estimate` has started. A hook that fails is an error."""
    _install(hooks, _Refusing())


def take_off(hooks: Collection[Hook], group: Collection[Hook]) -> None:
    """Take off hooks that are in use, until `put_back` or their next user.

    The others of their `group` may have wrapped them, and so come off too and go on anew.
    """
    with _lock:
        _detach([hook for hook in _attachments if hook in group], staying=set(_users).difference(hooks))


def put_back(hooks: Iterable[Hook]) -> None:
    """Attach those that are in use and not attached, where the program has imported their module."""
    for module in dict.fromkeys(hook.module for hook in hooks):
        if sys.modules.get(module) is not None:
            _attach_to_module(module, sys.modules[module])


def attach_to(root: object, hooks: Iterable[Hook], patches: Patches, guard: Guard) -> None:
    """Attach hooks to one object, such as a Trainer, until `patches` are undone. Their targets start from it."""
    for hook in hooks:
        attachment = _Attachment()
        _attach(hook, root, attachment)
        patches.on_undo(attachment.patches.undo)
        _warn_if_failed(hook, attachment, guard)


def on_import(module: str, action: Callable[[Any], object]) -> None:
    """Call `action` with the module as soon as the program has imported it, which may be at once."""
    wrapt.register_post_import_hook(action, module)


def _install(hooks: Sequence[Hook], guard: Guard) -> None:
    with _lock:
        for hook in hooks:
            _users.setdefault(hook, []).append(guard)
    # No lock is held here, since another thread may be importing one of the modules, and will then need it.
    for module in dict.fromkeys(hook.module for hook in hooks):
        _follow_import(module)
    put_back(hooks)


@cache
def _follow_import(module: str) -> None:
    on_import(module, partial(_attach_to_module, module))


def _attach_to_module(name: str, module: ModuleType) -> None:
    with _lock:
        for hook, guards in list(_users.items()):
            if hook.module != name:
                continue
            if hook not in _attachments:
                _attachments[hook] = _Attachment()
                _attach(hook, module, _attachments[hook])
            for guard in guards:
                _warn_if_failed(hook, _attachments[hook], guard)


def _warn_if_failed(hook: Hook, attachment: _Attachment, guard: Guard) -> None:
    if attachment.failure is not None:
        guard.warn(hook.target, f"{hook.name} could not be watched, so {hook.lost}. {attachment.failure}")


def _attach(hook: Hook, root: object, attachment: _Attachment) -> None:
    assert hook.attach is not None, "the hook must be bound"
    try:
        hook.attach(attachment.patches, *hook.locate(root))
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
        # A later hook may have wrapped an earlier one's wrapper. It comes off first and, if in use, goes on anew.
        leaving, freed_targets = [], set()
        for hook in _attachments:
            if hook not in _users or hook.target in freed_targets:
                leaving.append(hook)
                freed_targets.add(hook.target)
        _detach(leaving, staying=_users)


def _detach(hooks: Sequence[Hook], staying: Collection[Hook]) -> None:
    """They are in the order in which they were attached. Those that are `staying` are attached anew."""
    for hook in reversed(hooks):
        _attachments.pop(hook).patches.undo()
    for hook in hooks:
        if hook in staying:
            _attachments[hook] = _Attachment()
            _attach(hook, sys.modules.get(hook.module), _attachments[hook])
