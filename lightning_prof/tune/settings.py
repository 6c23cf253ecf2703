"""The settings that a trial can change, and how a user makes each change for good."""

from collections.abc import Mapping

from lightning_prof.tune.messages import EditSite, Value

LOADER_OPTIONS = ("num_workers", "persistent_workers", "prefetch_factor", "pin_memory")
TRAINER_OPTIONS = ("log_every_n_steps", "enable_progress_bar", "profiler", "precision")
VARIABLES = ("CUDA_LAUNCH_BLOCKING", "PYTHONMALLOC", "PYTORCH_NO_CUDA_MEMORY_CACHING", "TORCH_DISTRIBUTED_DEBUG")
DEBUGGING = ("detect_anomaly", "tracemalloc", "profiler", *VARIABLES)
NUMERIC = ("tf32", "precision", "fused_optimizer", "compile")
NAMES = (
    *LOADER_OPTIONS,
    "val_num_workers",
    "val_persistent_workers",
    "torch_threads",
    "log_every_n_steps",
    "enable_progress_bar",
    *DEBUGGING,
    *NUMERIC,
)


def is_of_a_loader(setting: str) -> bool:
    return setting.removeprefix("val_") in LOADER_OPTIONS


def unset_variables(settings: Mapping[str, Value]) -> set[str]:
    """The environment variables that would undo `settings`."""
    others = {"tracemalloc": "PYTHONTRACEMALLOC", "PYTHONMALLOC": "PYTHONDEVMODE"}
    return {name for name in settings if name in VARIABLES} | {others[name] for name in settings if name in others}


def edit_for(
    setting: str, value: Value, sites: Mapping[str, EditSite], has_trainer: bool
) -> tuple[EditSite | None, str]:
    """Where to make the change, if a line of the script has to do with it, and what to write."""
    own_site = sites.get(setting)
    if is_of_a_loader(setting):
        site = sites.get("val_loader" if setting.startswith("val_") else "loader")
        made = f"the DataLoader that {site.library} makes" if site and site.library else "this DataLoader"
        without = ", and no persistent_workers or prefetch_factor" if value == 0 else ""
        return site, f"Give {made} {setting.removeprefix('val_')}={value!r}{without}."
    if setting in TRAINER_OPTIONS and has_trainer:
        return sites.get("trainer"), f"Give the Trainer {setting}={value!r}."
    match setting:
        case "torch_threads":
            return own_site, f"Call torch.set_num_threads({value}) {'here' if own_site else 'before training'}."
        case "detect_anomaly" | "tracemalloc" if own_site:
            return own_site, f"Do not switch {setting} on here."
        case "tf32":
            return None, "Call torch.set_float32_matmul_precision('high') before training."
        case "precision":
            return None, "Call the model inside torch.autocast(device_type, torch.bfloat16)."
        case "fused_optimizer":
            return sites.get("optimizer"), "Give this optimizer fused=True."
        case "compile" if has_trainer:
            return None, "Compile each network in the LightningModule, as in self.net = torch.compile(self.net)."
        case "compile":
            return None, "Train torch.compile(model) in place of the model."
    variables = " and ".join(sorted(unset_variables({setting: value})))
    return own_site, f"Do not set {setting} here." if own_site else f"Unset {variables}."
