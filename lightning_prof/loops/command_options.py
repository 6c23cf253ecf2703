"""What a command asks of the script's runs. It travels in the environment, and so reaches the other ranks."""

import json
import os
import pkgutil
from dataclasses import asdict, dataclass, field
from typing import Any, cast, get_args

from lightning_prof.engine.config import Kind, Options

RUN_OPTIONS = "LIGHTNING_PROF_RUN_OPTIONS"  # not for users
Entry = tuple[str, dict[str, Any]]  # a callback's class path and its arguments, as in a LightningCLI config


def is_under_a_command() -> bool:
    """Whether `run` or `tune` has started this process, or one of its ancestors."""
    return bool(json.loads(os.environ.get(RUN_OPTIONS, "{}")))


def entry_for(kind: str, **arguments: Any) -> Entry:
    """That of one of the profiler's own callbacks."""
    return f"lightning_prof.{kind}", arguments


@dataclass
class CommandOptions:
    dirpath: str | None = None
    callbacks: list[Entry] = field(default_factory=lambda: [entry_for("ProfilerSuite")])
    marks: dict[str, str] = field(default_factory=dict)
    is_trial: bool = False  # of `tune`

    @classmethod
    def from_environment(cls) -> "CommandOptions":
        return cls(**json.loads(os.environ.get(RUN_OPTIONS, "{}")))

    def as_variables(self) -> dict[str, str]:
        return {RUN_OPTIONS: json.dumps(asdict(self))}

    def requested(self, as_callbacks: bool) -> list[Any]:
        """Only a Trainer needs real callbacks, and they import Lightning, which a plain script should be spared."""
        requested = []
        for class_path, arguments in self.callbacks:
            kind = class_path.removeprefix("lightning_prof.")
            if kind in get_args(Kind) and not as_callbacks:
                options = Options(cast(Kind, kind), **_with_functions(arguments))
            else:
                options = configured_callback(class_path, arguments)
            options.dirpath = self.dirpath or options.dirpath
            options._is_automatic, options._is_for_a_trial = True, self.is_trial
            requested.append(options)
        return requested


def configured_callback(class_path: str, arguments: dict[str, Any]) -> Any:
    return pkgutil.resolve_name(class_path)(**_with_functions(arguments))


def _with_functions(arguments: dict[str, Any]) -> dict[str, Any]:
    """As in LightningCLI, a function is given by its import path."""
    resolved = dict(arguments)
    for name, value in arguments.items():
        if name.endswith("_fn") and isinstance(value, str):
            resolved[name] = pkgutil.resolve_name(value)
    return resolved
