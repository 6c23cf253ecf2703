"""Hooks on `step` and `reset` of every environment class, which tell the thread's run of each call."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.compiler import is_dynamo_compiling

from lightning_prof._patches import Disposable, around
from lightning_prof.hooks.installer import Hook, wrapping_in_subclasses
from lightning_prof.recording.marks import this_thread
from lightning_prof.recording.recorder import EnvWatch

_Call = tuple[EnvWatch, Any]  # the watch, and its own token


def _call_begins(method: str, is_vector: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
    if is_dynamo_compiling():
        return None
    recorder = this_thread.recorder
    watch = recorder.in_run().env_watch if recorder else None
    if watch is None or not watch.follows(method):
        return None
    environments = getattr(args[0], "num_envs", 1) if is_vector else 1
    return watch, watch.call_begins(method, environments)


def _call_ended(call: _Call | None, result: Any, error: BaseException | None) -> None:
    if call is not None:
        watch, token = call
        watch.call_ended(token, result, error)


def _watched(method: str, is_vector: bool, function: Callable[..., Any]) -> Callable[..., Any]:
    return around(function, Disposable(_call_begins, method, is_vector), Disposable(_call_ended))


def _hooks(base: str, is_vector: bool) -> list[Hook]:
    """One step of a vector is a step of each of its `num_envs` environments."""
    hooks = []
    for method in ("step", "reset"):
        attach = wrapping_in_subclasses(partial(_watched, method, is_vector))
        hooks.append(Hook(f"{base}.{method}", attach, f"the phase `rollout/env_{method}`", "rollouts need a mark"))
    return hooks


ENVIRONMENT_HOOKS = (
    *_hooks("gymnasium.core:Env", is_vector=False),
    *_hooks("gymnasium.vector.vector_env:VectorEnv", is_vector=True),
    *_hooks("stable_baselines3.common.vec_env.base_vec_env:VecEnv", is_vector=True),
)
