"""Changes a script's settings from outside, as an edit would, and notes the line at which each edit belongs."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lightning_prof.hooks import commands as hooks
from lightning_prof.hooks.installer import bound, calling, editing, install_for_good, on_import
from lightning_prof.tune.messages import EditSite, Order, Settings
from lightning_prof.tune.settings import LOADER_OPTIONS, TRAINER_OPTIONS, VARIABLES
from lightning_prof.tune.trial.sites import SITE_OF_A_LOADER, Sites, calling_library, site_of_a_new_loader


class Overrides:
    def __init__(self, settings: Settings, known_sites: dict[str, EditSite], sites: Sites) -> None:
        """`known_sites` say which loader is which, and `sites` takes those that this trial comes across."""
        self._settings, self._known_sites, self._sites = settings, known_sites, sites

    def install(self) -> None:
        install_for_good(bound(hooks.NEW_LOADER, editing(self._edit_loader)))
        install_for_good(bound(hooks.NEW_TRAINER, editing(self._edit_trainer)))
        install_for_good(bound(hooks.NEW_OPTIMIZER, editing(lambda _: self._sites.note("optimizer"))))
        if self._settings.get("fused_optimizer"):
            fuse = editing(lambda arguments: arguments.update(fused=True, foreach=None))
            install_for_good(bound(hooks.NEW_FUSABLE_OPTIMIZER, fuse))
        on_import("torch", self._set_up_torch)
        install_for_good(bound(hooks.ANOMALY_MODE, calling(self._set_anomaly_mode)))
        install_for_good(bound(hooks.TRACEMALLOC, calling(self._start_tracemalloc)))
        install_for_good(bound(hooks.ENVIRONMENT_VARIABLES, calling(self._set_variable)))

    def change_models(self, modules: Sequence[Any], device_type: str, has_trainer: bool) -> None:
        """A plain loop's models are known only once it trains."""
        for module in modules:
            if self._settings.get("precision") and not has_trainer:
                module.forward = partial(_under_autocast, module.forward, device_type)
            if self._settings.get("compile"):
                (_compile_children if has_trainer else _compile_in_place)(module)

    def _edit_loader(self, arguments: dict[str, Any]) -> None:
        site = site_of_a_new_loader()
        if site is None:
            return
        vars(arguments["self"])[SITE_OF_A_LOADER] = site
        for prefix in ("", "val_"):
            if self._known_sites.get(f"{prefix}loader") == site:
                given = (name for name in LOADER_OPTIONS if prefix + name in self._settings)
                arguments.update({name: self._settings[prefix + name] for name in given})
                if self._settings.get(f"{prefix}num_workers") == 0:
                    arguments.update(persistent_workers=False, prefetch_factor=None, multiprocessing_context=None)

    def _edit_trainer(self, arguments: dict[str, Any]) -> None:
        self._sites.note("trainer")
        if arguments.get("detect_anomaly"):
            self._sites.note("detect_anomaly")
        arguments.update({name: self._settings[name] for name in TRAINER_OPTIONS if name in self._settings})

    def _set_up_torch(self, torch: Any) -> None:
        threads = self._settings.get("torch_threads")
        if threads:
            torch.set_num_threads(threads)
        install_for_good(bound(hooks.THREADS, calling(self._set_threads)))
        if self._settings.get("tf32"):
            torch.set_float32_matmul_precision("high")

    def _set_threads(self, set_threads: Callable[[Any], None], count: int) -> None:
        # A loader's worker limits itself to one thread, and must still do so.
        if calling_library() == "torch" or sys.modules["torch.utils.data"].get_worker_info() is not None:
            set_threads(count)
        else:
            self._sites.note("torch_threads")
            set_threads(self._settings.get("torch_threads", count))

    def _set_anomaly_mode(self, set_mode: Callable[..., None], enabled: bool, *args: Any, **kwargs: Any) -> None:
        if enabled:
            self._sites.note("detect_anomaly")
        set_mode(enabled and "detect_anomaly" not in self._settings, *args, **kwargs)

    def _start_tracemalloc(self, start: Callable[..., None], *args: Any) -> None:
        self._sites.note("tracemalloc")
        if "tracemalloc" not in self._settings:
            start(*args)

    def _set_variable(self, assign: Callable[..., None], variables: object, name: str, value: str) -> None:
        if name in VARIABLES:
            self._sites.note(name)
        if name not in VARIABLES or name not in self._settings:
            assign(variables, name, value)


def _compile_children(module: Any) -> None:
    """A LightningModule's own methods are left alone, since `self.log` breaks the graph or fails in it."""
    import torch

    for name, child in list(module.named_children()):
        if isinstance(child, torch.nn.ModuleList | torch.nn.ModuleDict):
            _compile_children(child)
        elif any(True for _ in child.parameters()):
            setattr(module, name, torch.compile(child))


def _compile_in_place(module: Any) -> None:
    """`Module.compile` passes over torch's own classes, such as `Sequential`."""
    import torch

    forward = module.forward
    module.forward = torch.compile(lambda *args, **kwargs: forward(*args, **kwargs))


def _under_autocast(forward: Callable[..., Any], device_type: str, /, *args: Any, **kwargs: Any) -> Any:
    """The outputs come back in float32, as under Fabric and Accelerate, since the loss is computed outside."""
    import torch
    from torch.utils._pytree import tree_map_only

    with torch.autocast(device_type, torch.bfloat16):
        outputs = forward(*args, **kwargs)
    return tree_map_only(
        torch.Tensor, lambda tensor: tensor.float() if tensor.dtype == torch.bfloat16 else tensor, outputs
    )


@dataclass
class Trial:
    """What each of a trial's processes knows of it."""

    folder: Path
    order: Order
    sites: Sites
    overrides: Overrides
