"""The phase tree: rollout against gradient, and all below them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from lightning_prof._errors import InputError, did_you_mean
from lightning_prof._patches import Patches
from lightning_prof._phases import parent_of
from lightning_prof.callbacks.base import ProfilerCallback
from lightning_prof.callbacks.options import require
from lightning_prof.callbacks.session import Session
from lightning_prof.callbacks.tool import Tool
from lightning_prof.recording.marks import phase
from lightning_prof.recording.rows import minus

_MAX_GRADIENT_METRICS = 16


class PhaseBreakdown(ProfilerCallback):
    """Reports where the time goes, phase by phase.

    Args:
        methods: Files each call of a method under a phase, without a change to the code. A key names a method of
            the module or the datamodule, a submodule, or with dots a method of an attribute, such as `"env.step"`.
        dirpath: The folder for the report. Like the next two options, it is shared by all the profiler's callbacks.
        warmup_steps: How many first steps stay out of the statistics; 3 when unset.
        sync_device: Wait for the device at each phase boundary.

    Example::

        Trainer(callbacks=[PhaseBreakdown(methods={"collect": "rollout", "env.step": "env_step"})])
    """

    def __init__(
        self,
        *,
        methods: Mapping[str, str] | None = None,
        dirpath: str | Path | None = None,
        warmup_steps: int | None = None,
        sync_device: bool | None = None,
    ) -> None:
        super().__init__(dirpath=dirpath, warmup_steps=warmup_steps, sync_device=sync_device)
        holds = methods is None or (
            isinstance(methods, Mapping)
            and all(isinstance(name, str) and name.strip("/ ") for pair in methods.items() for name in pair)
        )
        require(self, "methods", methods, holds, 'a mapping from method to phase, such as {"collect": "rollout"}')
        self.methods = dict(methods or {})

    def _tools(self, session: Session) -> list[Tool]:
        return [_MarkedMethods(session, self.methods), _PhaseMetrics(session)]


class _MarkedMethods(Tool):
    job = "timing `methods`"

    def __init__(self, session: Session, methods: dict[str, str]) -> None:
        super().__init__(session)
        self._methods = methods
        self._waiting = dict(methods)
        self._patches = Patches()
        # A plain name that the class lacks is a typo, and stops the run before it has cost anything. Submodules and
        # attributes may be made later, in `setup` or `configure_model`, so those get until the first step.
        if session.stage == "fit" and not self._may_gain_attributes():
            for name in methods:
                if "." not in name and self._locate(name) is None:
                    raise InputError(self._not_found(name))

    def _may_gain_attributes(self) -> bool:
        hooks = ("setup", "configure_model", "on_fit_start", "on_train_start")
        return any(self.session.probe.module_overrides(hook) for hook in hooks)

    def set_up(self) -> None:
        """Before `train_dataloader`, which may hand a method to its dataset."""
        self.start()

    def start(self) -> None:
        for name in list(self._waiting):
            if (found := self._locate(name)) is not None:
                self._patches.wrap(*found, phase(self._waiting.pop(name)))

    def epoch_begins(self, epoch: int) -> None:
        self.start()
        if self.session.stage == "fit":
            for name in self._waiting:
                self.session.guard.warn(f"methods {name}", self._not_found(name))

    def stop(self, error: BaseException | None) -> None:
        self._patches.undo()
        session = self.session
        if error is None and session.stage == "fit" and session.steps_done:
            for name, label in self._methods.items():
                ending = f"/{phase(label).name}"
                ran = any(node.calls and f"/{node.path}".endswith(ending) for node in session.recorder.tree.nodes)
                if not ran and name not in self._waiting and session.steps_done > session.options.warmup_steps:
                    session.guard.warn(
                        f"methods {name}",
                        f"methods names {name!r}, but no call of it was seen. If it runs in compiled code, in a worker "
                        "or through a reference taken before fit, it cannot be wrapped: mark its caller with phase().",
                    )

    def _locate(self, name: str) -> tuple[object, str] | None:
        *attributes, method = name.split(".")
        owner: Any
        for owner in (self.session.module, self.session.trainer.datamodule):
            for attribute in attributes:
                owner = getattr(owner, attribute, None)
            target = getattr(owner, method, None)
            if isinstance(target, nn.Module):
                return target, "forward"
            if callable(target) and isinstance(getattr(owner, "__dict__", None), dict):
                return owner, method
        return None

    def _not_found(self, name: str) -> str:
        module = self.session.module
        hint = did_you_mean(name, dir(module)) or " Correct the name, or mark the code with phase()."
        return f"methods names {name!r}, but {type(module).__name__} has no such method that can be timed.{hint}"


class _PhaseMetrics(Tool):
    job = "logging phase shares"

    def start(self) -> None:
        self._totals: list[float] = []
        self._steps = 0

    def add_metrics(self, metrics: dict[str, float]) -> None:
        ledger, tree = self.session.ledger, self.session.recorder.tree
        totals, steps = ledger.totals(), ledger.timed.steps + ledger.untimed.steps - ledger.warmup_steps
        row, new_steps = minus(totals, self._totals), steps - self._steps
        elapsed = sum(row)
        if not elapsed:
            return
        self._totals, self._steps = totals, steps
        ever, lately = tree.with_children(totals), tree.with_children(row)
        for path, seconds in lately.items():
            if "/" not in path and ever[path]:
                metrics[f"prof/share/{path}"] = min(seconds / elapsed, 1.0)
        children = [path for path in lately if parent_of(path) == "gradient" and ever[path]] if new_steps else []
        for path in children[:_MAX_GRADIENT_METRICS]:
            metrics[f"prof/{path}_s"] = lately[path] / new_steps
