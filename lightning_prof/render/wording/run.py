"""What ran, on what, and how it ended."""

from lightning_prof._units import amount, counted, duration, rank_names, size, step_name
from lightning_prof.analysis.findings.hangs import explain_pause
from lightning_prof.report.findings import Failure
from lightning_prof.report.schema import Report
from lightning_prof.report.system import System


def outcome(report: Report) -> str:
    state = {"running": "running for", "finished": "finished in"}.get(report.status, f"{report.status} after")
    return f"{report.stage} {state} {duration(report.wall_s)}"


def device_facts(system: System) -> list[str]:
    facts = []
    if system.gpu_name:
        facts.append(f"{system.gpu_name} ({size(system.gpu_memory_bytes)})")
    elif system.device and system.device != "cpu":
        facts.append(system.device)
    if system.cpu_count is not None:
        facts.append(counted(system.cpu_count, "CPU"))
    return facts


def hardware_facts(system: System) -> list[str]:
    facts = device_facts(system)
    if system.platform:
        facts.append(system.platform)
    for name, version in (("Python", system.python), ("torch", system.torch), ("Lightning", system.lightning)):
        if version:
            facts.append(f"{name} {version}")
    if system.gpu_name and system.cuda:
        facts.append(f"CUDA {system.cuda}")
    return facts


def model_facts(system: System) -> list[str]:
    facts = []
    if system.parameters is not None:
        # With no model's name, the count is of what the optimizers hold.
        noun = "trained parameters" if system.loop == "plain" and system.module is None else "parameters"
        facts.append(f"{amount(system.parameters)} {noun}")
    if system.trainable_parameters not in (None, system.parameters):
        facts.append(f"{amount(system.trainable_parameters)} trainable")
    if system.precision:
        facts.append(system.precision)
    if system.world_size > 1:
        ranks = f"{system.world_size} ranks"
        facts.append(f"{system.strategy}, {ranks}" if system.strategy else ranks)
    return facts


def _failure_text(error: Failure, world_size: int) -> str:
    text = "Out of memory" if error.out_of_memory else error.type
    if error.rank is not None and world_size > 1:
        text += f" on rank {error.rank}"
    if error.phase is None:
        text += " during set-up"
    elif error.phase != "other":
        text += f" in {error.phase}"
    if error.step is not None:
        text += f" at step {step_name(error.step, error.logger_step)}"
    if error.message:
        text += f": {error.message[:150]}"
    return text


def troubles(report: Report) -> dict[str, str]:
    """Why the run stopped, or where it is stuck."""
    found = {}
    if report.error is not None:
        found["Stopped"] = _failure_text(report.error, report.system.world_size)
        silent = report.all_ranks.silent if report.all_ranks else []
        if report.error.is_consequence and report.status == "failed" and silent:
            found["Lost"] = (
                f"No ending was saved by {rank_names(silent)}. A process that is killed, as for lack of memory, leaves "
                "none, and the others then lose their connection to it."
            )
    if report.status == "killed":
        found["Killed"] = "The run left no ending, as when memory or a job's time runs out. This is what it last saved."
    pause = explain_pause(report)
    if pause is not None and not any(finding.kind == "hang" for finding in report.findings):
        found["Paused"] = pause.finding.evidence
    return found
