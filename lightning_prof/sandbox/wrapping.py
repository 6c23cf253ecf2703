"""Wraps a library's functions as soon as the script imports it. The script may first set variables that it reads."""

import inspect
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import wrapt

from lightning_prof._patches import Patches

TRAINER_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
FABRIC_PACKAGES = ("lightning.fabric", "lightning_fabric")


def on_import(module: str, action: Callable[[Any], object]) -> None:
    wrapt.register_post_import_hook(action, module)


def wrap_on_import(path: str, wrapper: Callable[..., Any]) -> None:
    """`path` is like `package.module:Class.method`. `wrapper` is called with the function, and then its arguments."""
    module, _, name = path.partition(":")
    *owners, attribute = name.split(".")

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: wrapper(function, *args, **kwargs)

    def wrap(home: ModuleType) -> None:
        for owner in owners:
            home = getattr(home, owner)
        Patches().wrap_definition(home, attribute, decorate)

    on_import(module, wrap)


def edit_arguments(path: str, edit: Callable[[dict[str, Any]], object]) -> None:
    """`edit` may change the arguments of each call, which it gets by name, however they were passed."""
    wrap_on_import(path, partial(_call_edited, edit))


def _call_edited(
    edit: Callable[[dict[str, Any]], object], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    call = inspect.signature(function).bind(*args, **kwargs)
    edit(call.arguments)
    positional = dict(zip(call.signature.parameters, args, strict=False))
    # What came by keyword stays so, as a decorator's `**kwargs` may expect.
    given = [call.arguments.pop(name) for name in positional]
    rest = next((one.name for one in call.signature.parameters.values() if one.kind is one.VAR_KEYWORD), "")
    return function(*given, **call.arguments.pop(rest, {}), **call.arguments)
