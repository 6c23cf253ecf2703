"""What to change about a loader. Workers are advised only where they can help, and where they are safe."""

import math
from typing import NamedTuple

from lightning_prof._phases import STAGE_PHASE, top_of
from lightning_prof._units import counted
from lightning_prof.analysis.findings.culprits import Advice, Culprit, lines_in, share_of, specific_advice
from lightning_prof.analysis.findings.floors import LEAST_SHARE
from lightning_prof.report.findings import Change
from lightning_prof.report.schema import Report
from lightning_prof.report.shares import cpus_of_a_rank, seconds_in, steady_total
from lightning_prof.report.system import DatasetFacts
from lightning_prof.report.times import Phase

_HANDOVER_S = 0.002  # about what it costs to pass a batch between processes
MOST_WAITING_WORKERS = 16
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


def loader_advice(report: Report, loader: Loader, seconds: float, culprit: Culprit | None) -> Advice:
    """`seconds` is the time spent waiting for its batches."""
    cheaper = specific_advice(culprit)
    if loader.workers is None:
        return Advice(cheaper or _CHEAPER)
    if _restarts_are_slow(report, loader, seconds):
        return keeping_workers(loader)
    workers = _about_workers(report, loader, seconds)
    first = cheaper or (None if workers.changes else _CHEAPER)
    return Advice(" ".join(filter(None, (first, workers.text))), workers.changes)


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
    if seconds_in(report.phases, f"{loader.path}/start") > seconds / 3:
        return True
    # The rest of a restart is in the first fetch and the last, during which no worker is making a batch.
    passes = report.phases.get(f"{loader.path}/start", Phase()).calls
    at_work_s = sum(line.seconds for line in lines_in(report.lines, loader.path) if line.where == "worker")
    return report.samples is not None and passes > 2 and at_work_s < seconds / 3 and seconds / passes < 10


def _about_workers(report: Report, loader: Loader, seconds: float) -> Advice:
    workers, cpus = loader.workers or 0, cpus_of_a_rank(report.system)
    lines = [line for line in lines_in(report.lines, loader.path) if line.kind != "worker"]
    waiting_share = share_of(lines, "waiting_s")
    has = f"The loader has num_workers={workers}"
    if not workers and loader.dataset.changing:
        return Advice(
            f"The dataset reads {loader.dataset.changing[0]}, which changes during the run. A loader worker would get "
            "a copy of it and miss the changes, so add num_workers only if that does not matter."
        )
    if seconds < _HANDOVER_S * report.phases[loader.path].calls:
        return Advice("A batch takes too little time for workers to gain anything.")
    if (waiting_share or 0.0) > 0.5:
        rest_s = max(steady_total(report.phases) - seconds, 1e-9)
        enough = math.ceil(max(workers, 1) * (seconds + rest_s) / rest_s)
        more = max(min(max(enough, 4), MOST_WAITING_WORKERS), 2 * workers)
    else:
        if (free := _free_cpus(report, workers)) < 1:
            unknown = f" If samples wait for a disk or the network, try num_workers={max(2 * workers, 2)} all the same."
            full = f"{has}, for {counted(cpus, 'CPU')}, and none is free for another worker."
            return Advice(full + (unknown if waiting_share is None else ""))
        more = min(max(4, 2 * workers), max(workers, 1) + free, cpus)
    if loader.dataset.is_unsplit_stream:
        return Advice(
            f"{has}. Each worker would get a copy of this IterableDataset and repeat its samples. Split them with "
            f"torch.utils.data.get_worker_info(), and then try num_workers={more}."
        )
    return _more_workers(report, loader, more)


def _free_cpus(report: Report, workers: int) -> int:
    cpus, use = cpus_of_a_rank(report.system), report.cpu
    if use is None or use.elapsed_s <= 0:
        return cpus - 1 - workers
    if (use.queued_s or 0.0) > LEAST_SHARE * use.elapsed_s:  # other processes have them
        return 0
    return round(cpus - use.process_s / use.elapsed_s - workers)


def _more_workers(report: Report, loader: Loader, workers: int) -> Advice:
    settings: dict[str, int] = {"num_workers": workers}
    if report.system.gpu_name and not loader.prefix and report.settings.pin_memory is False:
        settings["pin_memory"] = True
    if not loader.persistent and not loader.dataset.changing:
        settings["persistent_workers"] = True
    return Advice(
        f"The loader has num_workers={loader.workers}. Try {', '.join(f'{n}={v}' for n, v in settings.items())}. "
        "Each worker gets a copy of the dataset, and draws its own random numbers.",
        tuple(Change(loader.prefix + name, value) for name, value in settings.items()),
    )
