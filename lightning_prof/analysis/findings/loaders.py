"""What to change about a loader. Workers are advised only where they can help, and where they are safe."""

import math
from typing import NamedTuple

from lightning_prof._phases import STAGE_PHASE, top_of
from lightning_prof._units import counted
from lightning_prof.analysis import thresholds
from lightning_prof.analysis.account.hotspots import Hotspot, share_of
from lightning_prof.analysis.findings.wording import Advice, calls_of, sentences, specific_advice
from lightning_prof.report.findings import Change
from lightning_prof.report.schema import Report
from lightning_prof.report.shares import cpus_of_a_rank, lines_in, seconds_in, steady_total
from lightning_prof.report.system import DatasetFacts

_FIRST_WORKERS = 4  # the number to begin with
_CHEAPER = "Make each sample cheaper: decode and tokenize ahead of time, cache, or fetch whole batches at once."


class Loader(NamedTuple):
    path: str
    prefix: str  # of its settings' names
    workers: int | None
    persistent: bool | None
    dataset: DatasetFacts

    @classmethod
    def of(cls, report: Report, path: str) -> "Loader":
        """The loader whose fetches are the phase `path`."""
        given = report.settings
        if top_of(path) == STAGE_PHASE[report.stage]:
            return cls(path, "", given.num_workers, given.persistent_workers, given.dataset or DatasetFacts())
        dataset = given.val_dataset or DatasetFacts()
        return cls(path, "val_", given.val_num_workers, given.val_persistent_workers, dataset)


def loader_advice(report: Report, loader: Loader, seconds: float, hotspot: Hotspot | None) -> Advice:
    """`seconds` is the time spent waiting for its batches."""
    about_the_line = specific_advice(hotspot)
    if loader.workers is None:
        return Advice(about_the_line or _CHEAPER)
    if _restarts_are_slow(report, loader, seconds):
        return keeping_workers(loader)
    about_workers = _about_workers(report, loader, seconds)
    if not about_the_line and not about_workers.changes:
        about_the_line = _CHEAPER
    return Advice(sentences(about_the_line, about_workers.text), about_workers.changes)


def keeping_workers(loader: Loader) -> Advice:
    text = f"The loader starts its {counted(loader.workers or 0, 'worker')} anew each epoch. "
    if loader.dataset.changing:
        return Advice(
            f"{text}With persistent_workers=True they would keep their first copy of {loader.dataset.changing[0]}, "
            "which changes during the run. Make the epochs longer, or use fewer workers."
        )
    return Advice(f"{text}Set persistent_workers=True.", (Change(f"{loader.prefix}persistent_workers", True),))


def _restarts_are_slow(report: Report, loader: Loader, seconds: float) -> bool:
    if not loader.workers or loader.persistent:
        return False
    least_s = thresholds.LEAST_SHARE_IN_RESTARTS * seconds
    if seconds_in(report.phases, f"{loader.path}/start") > least_s:
        return True
    # The rest of a restart is in the first fetch and the last, during which no worker is making a batch.
    passes = calls_of(report, f"{loader.path}/start")
    if report.samples is None or passes <= 2 or seconds / passes >= thresholds.LONGEST_RESTART_SECONDS:
        return False
    return sum(line.seconds for line in lines_in(report.lines, loader.path) if line.where == "worker") < least_s


def _about_workers(report: Report, loader: Loader, seconds: float) -> Advice:
    workers, cpus = loader.workers or 0, cpus_of_a_rank(report.system)
    if not workers and loader.dataset.changing:
        return Advice(
            f"The dataset reads {loader.dataset.changing[0]}, which changes during the run. A loader worker would get "
            "a copy of it and miss the changes, so add num_workers only if that does not matter."
        )
    if seconds < thresholds.BATCH_HANDOVER_SECONDS * calls_of(report, loader.path):
        return Advice("A batch takes too little time for workers to gain anything.")

    lines = [line for line in lines_in(report.lines, loader.path) if line.kind != "worker"]
    waiting_share, free_cpus = share_of(lines, "waiting_s"), _free_cpus(report, workers)
    if waiting_share is not None and waiting_share > 0.5:
        more = _enough_waiting_workers(report, workers, seconds)
    elif free_cpus >= 1:
        more = min(max(_FIRST_WORKERS, 2 * workers), max(workers, 1) + free_cpus, cpus)
    else:
        text = f"The loader has num_workers={workers}, for {counted(cpus, 'CPU')}, and none is free for another worker."
        if waiting_share is None:
            text += f" If samples wait for a disk or the network, try num_workers={max(2 * workers, 2)} all the same."
        return Advice(text)

    if loader.dataset.is_unsplit_stream:
        return Advice(
            f"The loader has num_workers={workers}. Each worker would get a copy of this IterableDataset and repeat "
            f"its samples. Split them with torch.utils.data.get_worker_info(), and then try num_workers={more}."
        )
    return _more_workers(report, loader, more)


def _enough_waiting_workers(report: Report, workers: int, seconds: float) -> int:
    """As many as would make a batch in the time that the rest of a step takes."""
    rest_s = max(steady_total(report.phases) - seconds, 1e-9)
    enough = math.ceil(max(workers, 1) * (seconds + rest_s) / rest_s)
    enough = min(max(enough, _FIRST_WORKERS), thresholds.MOST_WAITING_WORKERS)
    return max(enough, 2 * workers)


def _free_cpus(report: Report, workers: int) -> int:
    cpus, use = cpus_of_a_rank(report.system), report.cpu
    if use is None or use.elapsed_s <= 0:
        return cpus - 1 - workers
    if (use.queued_s or 0.0) > thresholds.LEAST_SHARE * use.elapsed_s:  # other processes have them
        return 0
    return round(cpus - use.process_s / use.elapsed_s - workers)


def _more_workers(report: Report, loader: Loader, workers: int) -> Advice:
    settings: dict[str, int] = {"num_workers": workers}
    if report.system.gpu_name and not loader.prefix and report.settings.pin_memory is False:
        settings["pin_memory"] = True
    if not loader.persistent and not loader.dataset.changing:
        settings["persistent_workers"] = True
    arguments = ", ".join(f"{name}={value}" for name, value in settings.items())
    return Advice(
        f"The loader has num_workers={loader.workers}. Try {arguments}. Each worker gets a copy of the dataset, and "
        "draws its own random numbers.",
        tuple(Change(loader.prefix + name, value) for name, value in settings.items()),
    )
