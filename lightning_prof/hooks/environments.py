"""Hooks on `step` and `reset` of every environment class, and on libraries' collectors, for the rollouts' watch."""

import math
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.compiler import is_dynamo_compiling

from lightning_prof._errors import Guard
from lightning_prof._inert import attribute_of, is_declared, own_attribute
from lightning_prof._patches import Decorator, Disposable, around
from lightning_prof.hooks.events import or_shortcut
from lightning_prof.hooks.installer import Hook, bound, hooks_on, wrapping, wrapping_in_subclasses
from lightning_prof.recording.marks import this_thread
from lightning_prof.recording.recorder import EnvWatch, Shortcut, running

_Ending = Callable[[Any, BaseException | None], object]
_NOTHING = Shortcut(None, None)
_MOST_WRAPPERS = 32
# Each passes every call on once and keeps its flags, so the environment inside shows all that there is to see. They are
# most of the layers around an environment, and hooks on them would add about 1% to a tiny RL loop.
_PASSING_ON = (
    "gymnasium.core.Wrapper",
    "gymnasium.vector.vector_env.VectorWrapper",
    "gymnasium.wrappers.common.OrderEnforcing",
    "gymnasium.wrappers.common.PassiveEnvChecker",
    "gymnasium.wrappers.common.RecordEpisodeStatistics",
)
_QUIETLY = Guard(is_silent=True)


class _Actor(threading.local):
    is_in_a_step = False


_actor = _Actor()


def _call_begins(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Ending | None:
    """The general way serves a call that starts a run, and one on a thread that does not train."""
    if is_dynamo_compiling():
        return None
    recorder = this_thread.recorder
    before, after = recorder.in_run().shortcuts.get(method, _NOTHING) if recorder else _NOTHING
    if before is not None:
        return None if before(args[0]) else after
    latest = running[-1:]  # a copy, since the run may end meanwhile
    watch = latest[0].env_watch if latest else None
    if watch is None or _actor.is_in_a_step:
        return None
    watch.actor_calls()
    if method != "step":
        return None
    _actor.is_in_a_step = True
    return partial(_actors_step_ended, watch, envs_in(args[0]))


def envs_in(env: Any) -> int:
    """How many environments one of its steps is for. It is 0 where a library's property fails to say."""
    size_of = _batch_size if library_of_environment(env) == "torchrl" else _num_envs
    return _QUIETLY.ask("counting environments", partial(size_of, env), 0)


def _actors_step_ended(watch: EnvWatch, envs: int, result: Any, error: BaseException | None) -> None:
    _actor.is_in_a_step = False
    if error is None:
        watch.actor_stepped(envs, result)


def _call_ended(ending: _Ending | None, result: Any, error: BaseException | None) -> None:
    if ending is not None:
        ending(result, error)


def _num_envs(env: Any) -> int:
    """How many copies the environment, or one that it wraps, steps at once. 0 where only the user's code can say."""
    for _ in range(_MOST_WRAPPERS):
        if is_declared(env, "num_envs"):
            count = attribute_of(env, "num_envs")
            return int(count) if isinstance(count, int) else 0
        env = own_attribute(env, "env")
        if env is None:
            break
    return 1


def _batch_size(env: Any) -> int:
    return math.prod(attribute_of(env, "batch_size") or ())


def _watched(method: str, function: Callable[..., Any]) -> Callable[..., Any]:
    return around(function, Disposable(_call_begins, method), Disposable(_call_ended))


def _watching(method: str) -> Decorator:
    return or_shortcut(method, partial(_watched, method))


def _hook(target: str, method: str) -> Hook:
    attach = wrapping_in_subclasses(_watching(method), left_out=_PASSING_ON)
    return Hook(target, attach, f"the phase `rollout/env_{method}`", "rollouts need a mark")


_SINGLE_BASES = ("gymnasium.core:Env", "gym.core:Env")
_BASES = (
    *_SINGLE_BASES,
    "gymnasium.vector.vector_env:VectorEnv",
    "stable_baselines3.common.vec_env.base_vec_env:VecEnv",
    "pettingzoo.utils.env:AECEnv",
    "pettingzoo.utils.env:ParallelEnv",
    "torchrl.envs.common:EnvBase",
)
_LIBRARIES = {base.partition(".")[0] for base in _BASES}
_COLLECTORS = hooks_on(
    "tianshou.data.collector:BaseCollector.collect",
    "torchrl.collectors._single:Collector.rollout",
    reports="the ends of a rollout",
    lost="a collector's work before its first step and after its last is not the rollout's",
)
ENVIRONMENT_HOOKS = (
    *(_hook(f"{base}.{method}", method) for base in _BASES for method in ("step", "reset")),
    _hook("torchrl.envs.common:EnvBase.step_and_maybe_reset", "step"),  # ParallelEnv's calls no `step`
    *bound(_COLLECTORS, wrapping(_watching("collect"))),
)
SINGLE_STEP_HOOKS = tuple(hook for hook in ENVIRONMENT_HOOKS if hook.target.removesuffix(".step") in _SINGLE_BASES)


def is_single(env: object) -> bool:
    """Whether it has the base class of what a vector holds."""
    return any(f"{base.__module__}:{base.__name__}" in _SINGLE_BASES for base in type(env).__mro__)


def has_environments() -> bool:
    """Whether the program has imported one of these libraries."""
    return any(hook.module in sys.modules for hook in ENVIRONMENT_HOOKS)


def library_of_environment(env: object) -> str:
    """The library whose base class it has, such as `gymnasium`."""
    packages = (str(base.__module__).partition(".")[0] for base in type(env).__mro__)
    return next((package for package in packages if package in _LIBRARIES), "")


def unwrapped(env: object) -> object:
    """The environment, or the vector of them, that is inside all the wrappers."""
    for _ in range(_MOST_WRAPPERS):
        inner = own_attribute(env, "venv", own_attribute(env, "env"))
        if inner is None:
            break
        env = inner
    return env
