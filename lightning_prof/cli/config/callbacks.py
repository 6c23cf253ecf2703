"""Takes the profiler's callbacks out of a LightningCLI config, for `run --config`."""

import inspect
import json
import pkgutil
import sys
from contextlib import suppress
from typing import Any

import lightning_prof
from lightning_prof._errors import InputError, did_you_mean
from lightning_prof.cli.config.loading import as_list, load_config
from lightning_prof.engine.config import Options
from lightning_prof.loops.command_options import configured_callback


def configured_callbacks(paths: list[str]) -> list[tuple[str, dict[str, Any]]]:
    """The profiler's callbacks in these LightningCLI configs. The rest would change the run, so it is not used."""

    config, source = load_config(paths), ", ".join(paths)
    trainer = config.get("trainer")
    entries = as_list(trainer.get("callbacks")) if isinstance(trainer, dict) else []
    found = [
        _checked_callback(entry if isinstance(entry, dict) else {"class_path": entry}, source) for entry in entries
    ]
    if not any(found):
        raise InputError(f"{source} lists none of lightning_prof's callbacks under trainer.callbacks. Add one.")
    if not all(found) or len(config) > 1 or len(trainer or ()) > 1:
        print(f"lightning-prof: `run` takes only the profiler's callbacks from {source}.", file=sys.stderr)
    return list(filter(None, found))


def _checked_callback(entry: dict[str, Any], source: str) -> tuple[str, dict[str, Any]] | None:
    path, given = str(entry.get("class_path")), entry.get("init_args") or {}
    unknown = [key for key in entry if key not in ("class_path", "init_args")]
    if unknown:
        raise InputError(f"{source}: a callback has the key {unknown[0]!r}. Give only class_path and init_args.")
    package, _, name = path.rpartition(".")
    if not package and name not in lightning_prof.__all__:
        return None  # LightningCLI's short name for one of Lightning's own
    path = path if package else f"lightning_prof.{name}"
    try:
        kind = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError):
        hint = did_you_mean(name, lightning_prof.__all__) or " Correct the class_path."
        raise InputError(f"{source}: there is no class {path}.{hint}") from None
    if not (isinstance(kind, type) and issubclass(kind, Options)):
        return None
    if not isinstance(given, dict):
        raise InputError(f"{source}: the init_args of {name} should hold `key: value` lines.")
    # A number in quotes, or from `${oc.env:...}`, arrives as text. LightningCLI reads it as a number too.
    given = {key: _unquoted(value) if key != "dirpath" else value for key, value in given.items()}
    try:
        configured_callback(path, given)
    except (TypeError, ImportError, AttributeError, ValueError) as error:
        known = inspect.signature(kind).parameters
        hint = "".join(did_you_mean(str(key), known) for key in given if key not in known)
        raise InputError(f"{source}: {str(error).rstrip('.')}.{hint}") from None
    return path, given


def _unquoted(value: Any) -> Any:
    with suppress(TypeError, ValueError):
        return json.loads(value)
    return value
