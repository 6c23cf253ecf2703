"""Training that is ready to run and cannot: it lacks a CPU, or the GIL."""

from collections.abc import Iterator

from lightning_prof._phases import STAGE_PHASE
from lightning_prof._units import counted, line_name
from lightning_prof.analysis.findings.floors import LEAST_QUEUED, NEARLY_ALL_CPU_TIME, cost, matters
from lightning_prof.report.findings import Change, Finding
from lightning_prof.report.lines import Samples
from lightning_prof.report.schema import Report
from lightning_prof.report.shares import cpus_of_a_rank, seconds_in, steady_total
from lightning_prof.report.times import CpuUse


def cpu_contention(report: Report) -> Iterator[Finding]:
    if (cpu := report.cpu) is not None and cpu.elapsed_s > 0:
        queued_s = min((cpu.queued_s or 0.0), steady_total(report.phases))
        blocked_s = min(_blocked_seconds(report, cpu), steady_total(report.phases) - queued_s)
        if report.gpu is not None and report.gpu.idle_s is not None:
            blocked_s = min(blocked_s, report.gpu.idle_s)
        found = _rival(report, blocked_s) or _threads(report, queued_s + blocked_s) or _queued(report, cpu, queued_s)
        if found is not None:
            yield found


def _blocked_seconds(report: Report, cpu: CpuUse) -> float:
    """The time asleep that no line's own waiting explains. It went to the GIL, or to torch's other threads."""
    if report.samples is None or report.samples.waiting_s is None or cpu.thread_s is None:
        return 0.0
    # On a device, another thread runs backward.
    backward_s = 0.0 if report.system.device == "cpu" else seconds_in(report.phases, "gradient/backward")
    return max(cpu.elapsed_s - cpu.thread_s - (cpu.queued_s or 0.0) - report.samples.waiting_s - backward_s, 0.0)


def _rival(report: Report, seconds: float) -> Finding | None:
    rival = (report.samples or Samples()).rival
    if rival is None or not matters(report, min(seconds, rival.seconds)):
        return None
    evidence = (
        f"Training waited for the GIL for {cost(report, seconds)}, while another thread ran "
        f"{line_name(rival.place.file, rival.place.line)}."
    )
    advice = "Move that thread's work to a process, such as a DataLoader's worker, or make it cheaper."
    return Finding("cpu_contention", None, None, seconds, evidence, advice, rival.place)


def _threads(report: Report, seconds: float) -> Finding | None:
    system = report.system
    cpus, threads = cpus_of_a_rank(system), system.torch_threads or 1
    if threads <= cpus or system.device != "cpu" or not matters(report, seconds):
        return None
    evidence = (
        f"torch uses {threads} threads on {counted(cpus, 'CPU')}{' a rank' if system.world_size > 1 else ''}. "
        f"Training waited for a CPU, or for those threads, for {cost(report, seconds)}."
    )
    advice = f"Call torch.set_num_threads({cpus}), or set OMP_NUM_THREADS={cpus}. Sums may then round differently."
    return Finding("cpu_contention", None, None, seconds, evidence, advice, None, [Change("torch_threads", cpus)])


def _queued(report: Report, cpu: CpuUse, seconds: float) -> Finding | None:
    system, workers = report.system, report.settings.num_workers
    loading_s = seconds_in(report.phases, f"{STAGE_PHASE[report.stage]}/data")
    if workers and matters(report, loading_s, max(report.steps.timed, 1)):
        return None  # the busy workers are the one cause, and `input_bound` names it
    least_s, least_share = LEAST_QUEUED
    if seconds < max(least_s, least_share * cpu.elapsed_s):
        return None
    evidence = (
        f"Training was ready to run but had no CPU for {cost(report, seconds)}. It has "
        f"{counted(cpus_of_a_rank(system), 'CPU')}, for {counted(system.torch_threads or 1, 'thread')}"
        f"{f' and num_workers={workers}' if workers else ''}."
    )
    fewer = ", or lower num_workers" if workers else ""
    fewer += ", or lower torch.set_num_threads" if (system.torch_threads or 1) > 1 else ""
    advice = f"Look for other processes on these CPUs, or ask for more CPUs{fewer}."
    if cpu.process_s > NEARLY_ALL_CPU_TIME * cpus_of_a_rank(system) * cpu.elapsed_s:
        evidence += " The process's own threads took nearly all of the CPU time."
        advice = (
            "Libraries such as NumPy and OpenCV keep threads of their own beside torch's. Limit those, as with "
            f"OPENBLAS_NUM_THREADS=1 or cv2.setNumThreads(0){fewer}."
        )
    return Finding("cpu_contention", None, None, seconds, evidence, advice)
