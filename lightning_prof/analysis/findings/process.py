"""What slows the whole process: a debugging aid that was left on, or the lack of a CPU or of the GIL."""

from collections.abc import Iterator
from typing import NamedTuple

from lightning_prof._phases import STAGE_PHASE, is_within, top_of
from lightning_prof._units import counted, line_name
from lightning_prof.analysis import thresholds
from lightning_prof.analysis.account.costs import Account
from lightning_prof.analysis.account.runs import AIDS_THAT_SLOW_PYTHON
from lightning_prof.report.findings import Change, Finding
from lightning_prof.report.lines import Samples
from lightning_prof.report.shares import cpus_of_a_rank, seconds_in


class _Aid(NamedTuple):
    effect: str
    remedy: str
    off: bool | None = None  # the value that switches it off; None unsets it


_AIDS = {
    "detect_anomaly": _Aid(
        "detect_anomaly is on, so torch records a stack for each operation and checks each gradient for NaN.",
        "Remove detect_anomaly=True, torch.autograd.set_detect_anomaly(True) or torch.autograd.detect_anomaly().",
        off=False,
    ),
    "tracemalloc": _Aid(
        "tracemalloc is on, and records each of Python's allocations.",
        "Remove tracemalloc.start(), and unset PYTHONTRACEMALLOC.",
        off=False,
    ),
    "tracer": _Aid(
        "A tracer, such as a debugger or coverage, follows each line of Python (sys.settrace).",
        "Run without the debugger or coverage.",
    ),
    "profiler": _Aid(
        "Another profiler, such as cProfile or profiler='advanced', follows each call.",
        "Run without that profiler.",
    ),
    "PYTHONMALLOC": _Aid(
        "Python checks each allocation, because of PYTHONMALLOC=debug or -X dev.",
        "Unset PYTHONMALLOC and PYTHONDEVMODE, and leave out -X dev.",
    ),
    "CUDA_LAUNCH_BLOCKING": _Aid(
        "CUDA_LAUNCH_BLOCKING is set, so the host waits for each kernel.", "Unset CUDA_LAUNCH_BLOCKING."
    ),
    "PYTORCH_NO_CUDA_MEMORY_CACHING": _Aid(
        "PYTORCH_NO_CUDA_MEMORY_CACHING is set, so each tensor's memory comes from the driver.",
        "Unset PYTORCH_NO_CUDA_MEMORY_CACHING.",
    ),
    "TORCH_DISTRIBUTED_DEBUG": _Aid(
        "TORCH_DISTRIBUTED_DEBUG is DETAIL, so the ranks compare each collective before they make it.",
        "Unset TORCH_DISTRIBUTED_DEBUG.",
    ),
}


def debug_setting(account: Account) -> Iterator[Finding]:
    if account.total_s < thresholds.LEAST_SECONDS:
        return
    samples, names = account.report.samples or Samples(), list(account.report.settings.debugging)
    if samples.kinds.get("anomaly") and "detect_anomaly" not in names:  # a block inside the step switches it on
        names.append("detect_anomaly")
    in_python = account.unclaimed().caused_by("debugging")
    for name in names:
        if name not in _AIDS:
            continue
        aid = _AIDS[name]
        finding = Finding("debug_setting", evidence=aid.effect, advice=aid.remedy, changes=[Change(name, aid.off)])
        if name in AIDS_THAT_SLOW_PYTHON and samples.python_s is not None:
            if not account.matters(in_python.seconds):
                continue
            if in_python[0].finding is None:  # of two such aids, the first has the cost
                finding.evidence += f" Python ran for {account.in_words(in_python.seconds)}."
                account.claim(in_python, finding)
        yield finding


def cpu_contention(account: Account) -> Iterator[Finding]:
    finding = _gil_held_by_another_thread(account) or _too_many_threads(account) or _cpus_taken(account)
    if finding is not None:
        yield finding


def _gil_held_by_another_thread(account: Account) -> Finding | None:
    holder, costs = (account.report.samples or Samples()).rival, account.unclaimed().caused_by("blocked")
    if holder is None or not account.matters(min(costs.seconds, holder.seconds)):
        return None
    evidence = (
        f"Training waited for the GIL for {account.in_words(costs.seconds)}, while another thread ran "
        f"{line_name(holder.place.file, holder.place.line)}."
    )
    advice = "Move that thread's work to a process, such as a DataLoader's worker, or make it cheaper."
    return account.claim(costs, Finding("cpu_contention", evidence=evidence, advice=advice, place=holder.place))


def _too_many_threads(account: Account) -> Finding | None:
    system, costs = account.report.system, account.unclaimed().caused_by("no_cpu", "blocked")
    cpus, threads = cpus_of_a_rank(system), system.torch_threads or 1
    if threads <= cpus or system.device != "cpu" or not account.matters(costs.seconds):
        return None
    evidence = (
        f"torch uses {threads} threads on {counted(cpus, 'CPU')}{' a rank' if system.world_size > 1 else ''}. "
        f"Training waited for a CPU, or for those threads, for {account.in_words(costs.seconds)}."
    )
    advice = f"Call torch.set_num_threads({cpus}), or set OMP_NUM_THREADS={cpus}. Sums may then round differently."
    changes = [Change("torch_threads", cpus)]
    return account.claim(costs, Finding("cpu_contention", evidence=evidence, advice=advice, changes=changes))


def _cpus_taken(account: Account) -> Finding | None:
    report, costs = account.report, account.unclaimed().caused_by("no_cpu")
    if report.cpu is None:
        return None
    if costs.seconds < max(thresholds.LEAST_QUEUED_SECONDS, thresholds.LEAST_QUEUED_SHARE * report.cpu.elapsed_s):
        return None
    workers = report.settings.num_workers
    if workers and account.matters(seconds_in(report.phases, f"{STAGE_PHASE[report.stage]}/data"), account.steps):
        return None  # it is the loader's own workers that have the CPUs, and they are too slow even so

    cpus, threads = cpus_of_a_rank(report.system), report.system.torch_threads or 1
    is_its_own_doing = report.cpu.process_s > thresholds.NEARLY_ALL_CPU_TIME * cpus * report.cpu.elapsed_s
    if is_its_own_doing:
        # A hook or a loader that wakes a library's threads would take its own waiting with it, if it were mended.
        step = STAGE_PHASE[report.stage]
        costs = costs.where(
            lambda cost: top_of(cost.phase) in (step, "other") and not is_within(cost.phase, f"{step}/data")
        )
        if not account.matters(costs.seconds):
            return None
    users, fewer = counted(threads, "thread"), ""
    if workers:
        users += f" and num_workers={workers}"
        fewer += ", or lower num_workers"
    if threads > 1:
        fewer += ", or lower torch.set_num_threads"
    evidence = (
        f"Training was ready to run but had no CPU for {account.in_words(costs.seconds)}. It has "
        f"{counted(cpus, 'CPU')}, for {users}."
    )
    advice = f"Look for other processes on these CPUs, or ask for more CPUs{fewer}."
    if is_its_own_doing:
        evidence += " The process's own threads took nearly all of the CPU time."
        advice = (
            "Libraries such as NumPy and OpenCV keep threads of their own beside torch's. Limit those, as with "
            f"OPENBLAS_NUM_THREADS=1 or cv2.setNumThreads(0){fewer}."
        )
    return account.claim(costs, Finding("cpu_contention", evidence=evidence, advice=advice))
