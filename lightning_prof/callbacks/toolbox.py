"""Passes a run's events on to its tools, and keeps their faults away from training."""

from collections import Counter
from collections.abc import Callable

from lightning_prof._errors import Guard
from lightning_prof.callbacks.tool import NEVER, Tool

_EVENTS = [name for name, value in vars(Tool).items() if callable(value) and name not in ("__init__", "sleep_until")]
_STEP_EVENTS = ("step_begins", "batch_done", "step_ended")
_EVEN_AFTER_A_FAULT = ("stop", "describe", "publish")


class Toolbox:
    def __init__(self, guard: Guard) -> None:
        self.step_bounds_due: float = NEVER  # the first step whose beginning or end a tool waits for
        self._guard = guard
        self._followers: dict[str, list[tuple[Tool, Callable[..., object]]]] = {event: [] for event in _EVENTS}
        self._awake: dict[str, list[tuple[float, Tool, Callable[..., object]]]] = {}
        self._numbers: Counter[str] = Counter()

    def add(self, tools: list[Tool]) -> None:
        for event, followers in self._followers.items():
            overriding = [tool for tool in tools if getattr(type(tool), event) is not getattr(Tool, event)]
            followers += [(tool, getattr(tool, event)) for tool in overriding]
        self._followers["stop"].reverse()
        self.reschedule()

    def reschedule(self) -> None:
        self._awake = {
            event: [
                (tool.idle_until, tool, method) for tool, method in self._followers[event] if tool.idle_until < NEVER
            ]
            for event in _STEP_EVENTS
        }
        bounds = self._awake["step_begins"] + self._awake["step_ended"]
        self.step_bounds_due = min([due for due, _, _ in bounds], default=NEVER)

    def tell(self, event: str, *args: object) -> None:
        for tool, method in self._followers[event]:
            if not self._guard.call(tool.job, method, *args):
                self._drop(tool)

    def tell_awake(self, step: int, event: str, argument: object) -> None:
        for due, tool, method in self._awake[event]:
            if step >= due:
                try:
                    method(argument)
                except Exception as error:  # noqa: BLE001 - `Guard.call`, less a call on every step
                    self._guard.warn_of_fault(tool.job, error)
                    self._drop(tool)

    def number_for(self, kind: str) -> int:
        """1 for the first tool of a kind, 2 for the second, and so on."""
        self._numbers[kind] += 1
        return self._numbers[kind]

    def _drop(self, tool: Tool) -> None:
        self._followers = {
            event: [entry for entry in entries if entry[0] is not tool or event in _EVEN_AFTER_A_FAULT]
            for event, entries in self._followers.items()
        }
        self.reschedule()
