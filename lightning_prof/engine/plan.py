"""Makes one plan of the options of all of a run's callbacks."""

from collections.abc import Sequence
from typing import Any, TypeVar

from lightning_prof._errors import Guard, InputError
from lightning_prof._storage import absolute
from lightning_prof.engine.options import DEFAULT_WINDOW_STEPS, Kind, Options

_Options = TypeVar("_Options", bound=Options)
_DEFAULT_WARMUP_STEPS = 3
_SET_BY_A_COMMAND = ("dirpath", "total_steps", "price_per_hour", "_experiment")


def without_second_set(requested: Sequence[_Options]) -> list[_Options]:
    """Leave out what a command added where the script has one of that kind. The command's flags still win."""
    if supervised := [one for one in requested if one._supervisor]:
        return supervised[:1]  # the script's own captures and extra passes would only disturb a trial
    kept = [one for one in requested if not one._is_automatic]
    added = [one for one in requested if one._is_automatic]
    flags = {name: value for name in _SET_BY_A_COMMAND if (value := _first(added, name))}
    for one in requested:
        vars(one).update(flags)
        one.detect_envs &= detects_envs(added)
    kinds = {one._kind for one in kept}
    for automatic in (one for one in added if one._kind not in kinds):
        kept.append(automatic)
        kinds |= {automatic._kind} - DEFAULT_WINDOW_STEPS.keys()
    return [one for one in requested if one in kept]


def detects_envs(requested: Sequence[Options]) -> bool:
    return all(one.detect_envs for one in requested)


class Plan:
    def __init__(self, requested: Sequence[Options], guard: Guard) -> None:
        self.dirpath: str | None = _agreed(requested, "dirpath", None)
        self.warmup_steps: int = _agreed(requested, "warmup_steps", _DEFAULT_WARMUP_STEPS)
        self.sync_device: bool = _agreed(requested, "sync_device", False)
        self.sample_stacks: bool = _agreed(requested, "sample_stacks", True)
        self.upload_artifacts = all(one.upload_artifacts for one in requested)
        self.detect_envs = detects_envs(requested)
        self.total_steps: int | None = _first(requested, "total_steps")
        self.price_per_hour: float | None = _first(requested, "price_per_hour")
        self.experiment: dict[str, Any] | None = _first(requested, "_experiment")
        self.supervisors = [one._supervisor for one in requested if one._supervisor]
        self.windows = [one for one in dict.fromkeys(requested) if one._kind in DEFAULT_WINDOW_STEPS]
        self._by_kind: dict[Kind, Options] = {}
        for one in requested:
            if one not in self.windows and self._by_kind.setdefault(one._kind, one) is not one:
                guard.warn(f"two of {one._kind}", f"the run has two {one._kind} callbacks. Only the first is used.")

    def part(self, kind: Kind) -> Options | None:
        """The options of one of the suite's parts: its own callback's if that is given, or else the suite's."""
        return self._by_kind.get(kind) or self._by_kind.get("ProfilerSuite")


def _first(requested: Sequence[Options], name: str) -> Any:
    return next(filter(None, (getattr(one, name) for one in requested)), None)


def _agreed(requested: Sequence[Options], name: str, default: Any) -> Any:
    """An option that all callbacks share, as any of them set it."""
    setters = [one for one in requested if getattr(one, name) is not None]
    for one in setters:
        if _comparable(getattr(one, name)) != _comparable(getattr(setters[0], name)):
            both = (f"{each._name}({name}={getattr(each, name)!r})" for each in (setters[0], one))
            raise InputError(f"{' and '.join(both)} disagree. All callbacks share {name}: set it on one only.")
    return getattr(setters[-1], name) if setters else default


def _comparable(value: object) -> object:
    return absolute(value) if isinstance(value, str) else value
