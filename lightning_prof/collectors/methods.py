"""Files the methods that the `methods` option names under phases."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from lightning_prof._errors import Guard, InputError, did_you_mean
from lightning_prof._patches import Patches
from lightning_prof.collectors.base import Collector
from lightning_prof.recording.marks import phase
from lightning_prof.recording.timeline import Timeline


@dataclass
class MarkedMethods(Collector):
    job = "timing `methods`"

    methods: Mapping[str, str]
    owners: Callable[[], Sequence[object]]
    timeline: Timeline
    guard: Guard
    _wrapped: set[str] = field(default_factory=set)
    _patches: Patches = field(default_factory=Patches)

    def refuse_typos(self) -> None:
        """Stop the run before it has cost anything. A dotted name has until the first step, as attributes come late."""
        for name in self.methods:
            if "." not in name and self._locate(name) is None:
                raise InputError(self._not_found(name))

    def set_up(self) -> None:
        """Wrap the named methods. This runs before `train_dataloader`, because a dataset may keep a reference."""
        self.start()

    def start(self) -> None:
        for name, label in self.methods.items():
            found = None if name in self._wrapped else self._locate(name)
            if found is not None:
                self._wrapped.add(name)
                self._patches.wrap(*found, phase(label))

    def epoch_begins(self, epoch: int) -> None:
        self.start()
        for name in self.methods:
            if name not in self._wrapped and self.timeline.recorder.tree.stage == "fit":
                self.guard.warn(f"methods {name}", self._not_found(name))

    def stop(self, error: BaseException | None) -> None:
        self._patches.undo()
        timeline, tree = self.timeline, self.timeline.recorder.tree
        if error is not None or tree.stage != "fit" or timeline.steps_done <= timeline.warmup_steps:
            return
        for name in sorted(self._wrapped):
            ending = f"/{phase(self.methods[name]).name}"
            if not any(node.calls and f"/{node.path}".endswith(ending) for node in tree.nodes):
                self.guard.warn(
                    f"methods {name}",
                    f"methods names {name!r}, but no call of it was seen. If it runs in compiled code, in a worker "
                    "or through a reference taken before the run, it cannot be wrapped: mark its caller with phase().",
                )

    def _locate(self, name: str) -> tuple[object, str] | None:
        *attributes, method = name.split(".")
        owner: Any
        for owner in self.owners():
            for attribute in attributes:
                owner = getattr(owner, attribute, None)
            target = getattr(owner, method, None)
            if isinstance(target, nn.Module):
                return target, "forward"
            if callable(target) and isinstance(getattr(owner, "__dict__", None), dict):
                return owner, method
        return None

    def _not_found(self, name: str) -> str:
        owners = self.owners()
        if not owners:
            return f"methods names {name!r}, but there is no model to look in. Pass the model, or use phase()."
        hint = did_you_mean(name, dir(owners[0])) or " Correct the name, or mark the code with phase()."
        return f"methods names {name!r}, but {type(owners[0]).__name__} has no such method that can be timed.{hint}"
