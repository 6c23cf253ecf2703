"""Phrases that the console and the HTML page share."""

from lightning_prof._units import amount, counted, duration, flops, line_name, rank_names, size, small_amount, step_name
from lightning_prof.analysis.findings.hangs import explain_pause
from lightning_prof.report.captures import Capture
from lightning_prof.report.findings import Finding
from lightning_prof.report.gpu import GpuUse, Sensors
from lightning_prof.report.lines import Place
from lightning_prof.report.progress import Progress
from lightning_prof.report.ranks import AllRanks
from lightning_prof.report.schema import Report
from lightning_prof.report.shares import steady_total
from lightning_prof.report.system import System


def present(*phrases: object) -> list[str]:
    """The phrases that apply. One that does not is None, or whatever else made its condition false."""
    return [phrase for phrase in phrases if phrase and isinstance(phrase, str)]


def outcome(report: Report) -> str:
    state = {"running": "running for", "finished": "finished in"}.get(report.status, f"{report.status} after")
    return f"{report.stage} {state} {duration(report.wall_s)}"


def hardware_facts(system: System) -> list[str]:
    return present(
        system.gpu_name and f"{system.gpu_name} ({size(system.gpu_memory_bytes)})",
        None if system.gpu_name or system.device == "cpu" else system.device,
        None if system.cpu_count is None else counted(system.cpu_count, "CPU"),
        system.platform,
        system.python and f"Python {system.python}",
        system.torch and f"torch {system.torch}",
        system.lightning and f"Lightning {system.lightning}",
        system.gpu_name and system.cuda and f"CUDA {system.cuda}",
    )


def model_facts(system: System) -> list[str]:
    frozen = system.trainable_parameters not in (None, system.parameters)
    # With no model's name, the count is of what the optimizers hold.
    counted_ones = "trained parameters" if system.loop == "plain" and system.module is None else "parameters"
    return present(
        None if system.parameters is None else f"{amount(system.parameters)} {counted_ones}",
        f"{amount(system.trainable_parameters)} trainable" if frozen else None,
        system.precision,
        ", ".join(present(system.strategy, f"{system.world_size} ranks")) if system.world_size > 1 else None,
    )


def _at_step(step: int | None, logger_step: int | None) -> str:
    return "" if step is None else f" at step {step_name(step, logger_step)}"


def troubles(report: Report) -> dict[str, str]:
    """Why the run stopped, or where it is stuck."""
    found = {}
    if (error := report.error) is not None:
        where = {None: " during set-up", "other": ""}.get(error.phase, f" in {error.phase}")
        where += _at_step(error.step, error.logger_step)
        what = "Out of memory" if error.out_of_memory else error.type
        rank = f" on rank {error.rank}" if error.rank is not None and report.system.world_size > 1 else ""
        found["Stopped"] = f"{what}{rank}{where}" + (f": {error.message[:150]}" if error.message else "")
        if error.is_consequence and report.status == "failed" and (silent := (report.all_ranks or AllRanks()).silent):
            found["Lost"] = (
                f"No ending was saved by {rank_names(silent)}. A process that is killed, as for lack of memory, leaves "
                "none, and the others then lose their connection to it."
            )
    if report.status == "killed":
        found["Killed"] = "The run left no ending, as when memory or a job's time runs out. This is what it last saved."
    if (pause := explain_pause(report)) is not None and not any(one.kind == "hang" for one in report.findings):
        found["Paused"] = pause.finding.evidence
    return found


def rank_count(report: Report) -> int:
    return report.all_ranks.count if report.all_ranks else len(report.ranks)


def rank_facts(report: Report) -> dict[str, list[str]]:
    """The distributions, for a job so large that the table of ranks has only some."""
    spreads = report.all_ranks.spreads if report.all_ranks and rank_count(report) > len(report.ranks) else {}
    shown = {"work_s": ("Work", duration), "waiting_s": ("Waiting", duration), "peak_bytes": ("Peak", size)}
    return {
        label: ["by rank", *(f"{name} {unit(value)}" for name, value in vars(spreads[key]).items())]
        for key, (label, unit) in shown.items()
        if key in spreads
    }


def is_threat(finding: Finding) -> bool:
    return finding.seconds_lost is None and finding.kind != "debug_setting"


def finding_title(finding: Finding) -> str:
    unknown = "a threat to the run" if is_threat(finding) else "slows every step"
    gain = unknown if finding.seconds_lost is None else f"up to {duration(finding.seconds_lost)} to gain"
    return f"{finding.kind}{'' if finding.rank is None else f' on rank {finding.rank}'}: {gain}"


def finding_cost(finding: Finding) -> str | None:
    if finding.device_hours is None:
        return None
    money = "" if finding.cost is None else f", which cost {small_amount(finding.cost)}"
    return f"Over the whole run that is {small_amount(finding.device_hours)} device-hours{money}."


def finding_text(finding: Finding) -> str:
    return " ".join(present(finding.evidence, finding_cost(finding)))


def brief_finding(finding: Finding) -> str:
    return finding.kind + (f" at {line_name(finding.place.file, finding.place.line)}" if finding.place else "")


def brief_figures(steps: int, samples_per_s: float | None, step_s: float | None, peak_bytes: int | None) -> list[str]:
    """A run's figures, where it has only a line."""
    speed = f"{amount(samples_per_s)} samples/s" if samples_per_s else step_s and f"{duration(step_s)} a step"
    return present(counted(steps, "step"), speed, peak_bytes and f"peak {size(peak_bytes)}")


def place_name(place: Place) -> str:
    return f"{place.file}:{place.line} in {place.function}"


def line_label(place: Place, source: str | None) -> str:
    return f"{line_name(place.file, place.line)}  {source or place.function}"


def source_at(report: Report, place: Place) -> str | None:
    rival = report.samples and report.samples.rival
    lines = (*report.lines, *(line for rank in report.ranks for line in rank.lines), *([rival] if rival else ()))
    hangs = report.all_ranks.hangs if report.all_ranks else [report.hang] if report.hang else []
    saved = report.sources.get(f"{place.file}:{place.line}")
    return next((one.source for one in (*hangs, *lines) if one.place == place), saved)


def no_findings(report: Report) -> str | None:
    """What to say in place of findings, if the run was long enough to say anything."""
    if report.findings or report.steps.timed <= 0 or report.error or report.hang:
        return None
    return "No findings: no avoidable cost stands out."


def averaged_epochs(report: Report) -> str | None:
    """What the iteration column is the mean of, if that is not every epoch."""
    averaged, count = report.iterations.averaged, report.iterations.count
    return f"the mean of {averaged:,} of {counted(count, 'epoch')}" if averaged < count else None


def step_facts(report: Report) -> dict[str, list[str]]:
    facts = {"Steps": _step_counts(report), "Step time": _step_times(report), "Speed": _speeds(report)}
    optional = {"Progress": _progress(report), "Goodput": _goodput(report), "GPU": _gpu_use(report)}
    return facts | {name: items for name, items in optional.items() if items} | rank_facts(report)


def _progress(report: Report) -> list[str]:
    progress, done = report.progress or Progress(), report.steps.count
    total = progress.total_steps
    left = "about {} left" if report.status == "running" else "the rest would take about {}"
    return present(
        f"step {done:,} of {total:,} ({done / total:.0%})" if total and total > done else None,
        left.format(duration(progress.left_s)) if progress.left_s else None,
        f"resumed after {counted(progress.first_update, 'update')}" if progress.first_update else None,
    )


def _goodput(report: Report) -> list[str]:
    if (progress := report.progress) is None or progress.goodput is None:
        return []
    return [f"{progress.goodput:.0%} of the job's {duration(progress.elapsed_s)} went into training"]


def gpu_idle_share(report: Report) -> float | None:
    idle_s, seconds = (report.gpu or GpuUse()).idle_s, steady_total(report.phases)
    return min(idle_s / seconds, 1) if idle_s is not None and seconds > 0 else None


def _gpu_use(report: Report) -> list[str]:
    sensors, idle = (report.gpu or GpuUse()).sensors or Sensors(), gpu_idle_share(report)
    return present(
        None if idle is None else f"idle up to {idle:.0%}",
        None if sensors.utilization is None else f"utilization {sensors.utilization:.0%}",
        f"{sensors.power_w:,.0f} W" if sensors.power_w else None,
        f"{sensors.energy_j / 3600:,.3g} Wh" if sensors.energy_j else None,
        f"{sensors.clock_mhz:,.0f} MHz" if sensors.clock_mhz else None,
        *(f"throttled by {reason} {share:.0%} of the time" for reason, share in (sensors.throttled or {}).items()),
        f"other processes hold {size(sensors.other_processes_bytes)}" if sensors.other_processes_bytes else None,
    )


def _step_counts(report: Report) -> list[str]:
    steps = report.steps
    return present(
        f"{steps.count:,}",
        f"{steps.warmup:,} warm-up" if steps.warmup else None,
        f"{steps.captured:,} captured" if steps.captured else None,
        f"{steps.timed:,} timed" if steps.timed != steps.count else None,
        f"{report.stalls.count:,} stalled" if report.stalls.count else None,
        f"start-up took {duration(report.startup_s)}" if report.startup_s else None,
    )


def _step_times(report: Report) -> list[str]:
    steps = report.steps
    if steps.mean_s is None:
        return [f"not measured: {report.unmeasured.get('steps.mean_s', 'no steps')}"]
    figures = {"mean": steps.mean_s, "min": steps.min_s, "p50": steps.p50_s, "p99": steps.p99_s, "max": steps.max_s}
    return [f"{name} {duration(value)}" for name, value in figures.items()]


def _speeds(report: Report) -> list[str]:
    steps = report.steps
    return present(
        None if steps.samples_per_s is None else f"{amount(steps.samples_per_s)} samples/s",
        None if steps.tokens_per_s is None else f"{amount(steps.tokens_per_s)} tokens/s",
        None if steps.flops_per_s is None else f"{flops(steps.flops_per_s)}/s",
        None if steps.mfu is None else f"MFU {steps.mfu:.1%}",
        f"over {rank_count(report):,} ranks" if rank_count(report) > 1 and steps.samples_per_s else None,
    )


def gaps(report: Report) -> list[str]:
    """What a reader might expect and will not find, and why."""
    speed = "rollouts.policy_batch" if "env_steps" in report.counts else "steps.samples_per_s"
    shown = [speed, "steps.flops_per_step", "memory.max_batch_size", "ranks"]
    if report.system.device != "cpu":
        shown += ["device_s", "gpu.idle_s"]
    notes = [f"{key}: {report.unmeasured[key]}" for key in shown if key in report.unmeasured]
    if report.steps.uncounted_operators:
        notes.append(f"FLOPs leave out {', '.join(report.steps.uncounted_operators[:5])}")
    return notes + (report.memory.notes if report.memory else [])


def window_name(capture: Capture) -> str:
    if capture.epoch is not None:
        return f"epoch {capture.epoch}"
    if capture.first_step is None:
        return "an unfinished step"
    last = capture.first_step + capture.steps - 1
    return f"step {last}" if capture.steps == 1 else f"steps {capture.first_step} to {last}"
