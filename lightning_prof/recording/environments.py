"""Wraps `step` and `reset` of every environment class, and tells the thread's run of each call.

Nothing is imported: a library's classes are wrapped when the script loads it. The wrappers are process-wide, and come
off when the last run that needs them has ended.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import FunctionType, ModuleType
from typing import Any

import wrapt
from torch.compiler import is_dynamo_compiling

from lightning_prof._patches import Patches
from lightning_prof.recording.listeners import EnvWatch
from lightning_prof.recording.marks import this_thread

# Each base class by its module, and whether one of its steps is a step of each of `num_envs` environments.
_BASES = (
    ("gymnasium.core", "Env", False),
    ("gymnasium.vector.vector_env", "VectorEnv", True),
    ("stable_baselines3.common.vec_env.base_vec_env", "VecEnv", True),
)

_patches = Patches()
_lock = threading.RLock()
_loaded: dict[type, bool] = {}
_wrapped: set[type] = set()
_watchers: list[object] = []


@contextmanager
def watching_environments() -> Iterator[None]:
    _follow_imports()
    with _lock:
        _watchers.append(token := object())
        for base, is_vector in list(_loaded.items()):
            _wrap_family(base, is_vector)
    try:
        yield
    finally:
        with _lock:
            _watchers.remove(token)
            if not _watchers:
                _patches.undo()
                _wrapped.clear()


@cache
def _follow_imports() -> None:
    for module, name, is_vector in _BASES:
        wrapt.register_post_import_hook(partial(_base_loaded, name, is_vector), module)


def _base_loaded(name: str, is_vector: bool, module: ModuleType) -> None:
    with _lock:
        if isinstance(base := getattr(module, name, None), type):
            _loaded[base] = is_vector
            if _watchers:
                _wrap_family(base, is_vector)


def _wrap_family(base: Any, is_vector: bool) -> None:
    """Also the subclasses that are still to come, since `gymnasium.make` imports an environment only when asked."""

    def wrap_new_class(kind: type, /, **kwargs: Any) -> None:
        super(base, kind).__init_subclass__(**kwargs)
        _wrap_class(kind, is_vector)

    if base not in _wrapped:
        _patches.replace(base, "__init_subclass__", classmethod(wrap_new_class))
        _wrap_class(base, is_vector)


def _wrap_class(kind: Any, is_vector: bool) -> None:
    if kind not in _wrapped:
        _wrapped.add(kind)
        for name in ("step", "reset"):
            if isinstance(vars(kind).get(name), FunctionType):
                _patches.wrap_definition(kind, name, partial(_reported, name, is_vector))
        for subclass in kind.__subclasses__():
            _wrap_class(subclass, is_vector)


def _reported(name: str, is_vector: bool, method: Callable[..., Any]) -> Callable[..., Any]:
    # cloudpickle sends a script's class to a worker with its methods, so this one must name nothing that cannot go.
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if (watch := None if is_dynamo_compiling() else _watch_for(name)) is None:
            return method(*args, **kwargs)
        token = watch.call_begins(name, getattr(args[0], "num_envs", 1) if is_vector else 1)
        try:
            result = method(*args, **kwargs)
        except BaseException as error:
            watch.call_ended(token, None, error)
            raise
        watch.call_ended(token, result, None)
        return result

    return wrapped


def _watch_for(name: str) -> EnvWatch | None:
    recorder = this_thread.recorder
    watch = recorder.in_run().env_watch if recorder else None
    return watch if watch and watch.follows(name) else None
