"""Resolves a config's `${...}` within limits, and remembers which values came from the environment."""

from collections.abc import Callable
from typing import Any

from omegaconf import Container, DictConfig, OmegaConf

from lightning_prof._errors import InputError
from lightning_prof._secrets import masked_config
from lightning_prof.hooks.commands import CONFIG_REFERENCES
from lightning_prof.hooks.installer import bound, installed, wrapping

MAX_VALUES = 10_000  # with aliases written out; references may make ten times as many
_MAX_TEXT = 2**20
_CLASS_KEYS = ("init_args", "dict_kwargs")

Path = tuple[Any, ...]


class Config(dict[str, Any]):
    """A resolved config. `from_environment` has the text, as it was written, of each value that read a variable."""

    from_environment: dict[Path, str]

    def shareable(self, completed: Any) -> Any:
        """`completed`, which is this config with LightningCLI's defaults, less secrets and the environment's values."""
        return masked_config(self._unresolved(completed, ()))

    def _unresolved(self, value: Any, path: Path) -> Any:
        text = self.from_environment.get(_plain(path))
        if text is not None:
            return text
        if isinstance(value, dict):
            return {key: self._unresolved(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [self._unresolved(item, (*path, index)) for index, item in enumerate(value)]
        return value


def _plain(path: Path) -> Path:
    """LightningCLI adds `init_args` where it was left out, and makes a list of a single callback or logger."""
    return tuple(part for key in path for part in str(key).split(".") if part not in (*_CLASS_KEYS, "0"))


class _Resolution:
    def __init__(self, written_references: int) -> None:
        self.from_environment: dict[Path, str] = {}
        self.is_past_limit = False
        self._reads_of_environment = 0
        # Following a reference is slow, so a few of them cannot be allowed as many steps as there may be values.
        self._left = {
            "values": 10 * MAX_VALUES,
            "references": 1000 + 10 * written_references,
            "characters": 8 * _MAX_TEXT,
        }

    def counted(self, resolve: Callable[..., Any]) -> Callable[..., Any]:
        """Every reference passes through here, whichever resolver follows it."""

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            self._spend("references")
            if "oc.env" in kwargs["parse_tree"].getText():
                self._reads_of_environment += 1
            node = resolve(*args, **kwargs)
            if node is not None and isinstance(node._value(), str):
                self._spend("characters", len(node._value()))
            return node

        return wrapped

    def _spend(self, kind: str, amount: int = 1) -> None:
        self._left[kind] -= amount
        self.is_past_limit |= self._left[kind] < 0
        if self.is_past_limit:
            raise ValueError(f"too many {kind}")

    def resolved(self, container: Any, path: Path) -> Any:
        """It goes one value at a time, because a reference to a long list costs nothing until the list is copied."""
        written: Any = OmegaConf.to_container(container)
        keys = list(written) if isinstance(written, dict) else range(len(written))
        for key in keys:
            self._spend("values")
            reads, value = self._reads_of_environment, container[key]
            if self._reads_of_environment > reads:
                self.from_environment[_plain((*path, key))] = written[key]
            written[key] = self.resolved(value, (*path, key)) if isinstance(value, Container) else value
        return written


def resolve(config: DictConfig, source: str) -> Config:
    resolution = _Resolution(str(config).count("${"))
    try:
        with installed(bound(CONFIG_REFERENCES, wrapping(resolution.counted))):
            result = Config(resolution.resolved(config, ()))
    except Exception as error:
        if resolution.is_past_limit or "recursi" in f"{type(error).__name__} {error}".lower():
            message = f"{source}: its ${{...}} references go in a circle, or expand too far."
            raise InputError(f"{message} Remove some.") from None
        raise
    result.from_environment = resolution.from_environment
    return result
