"""Short phrases about a run's steps: their number, their time, and what they got done."""

from lightning_prof._units import amount, counted, duration, flops, line_name, size
from lightning_prof.report.schema import Report
from lightning_prof.report.shares import steady_total

_NOTABLE_GARBAGE = 0.01  # of the run
_LEAST_SECONDS_FOR_GOODPUT = 600.0  # imports can take most of a minute on a shared disk
_BREAKS_SHOWN = 2


def rank_count(report: Report) -> int:
    return report.all_ranks.count if report.all_ranks else len(report.ranks)


def rank_facts(report: Report) -> dict[str, list[str]]:
    """The distributions, for a job so large that the table of ranks has only some."""
    if report.all_ranks is None or report.all_ranks.count <= len(report.ranks):
        return {}
    shown = {"work_s": ("Work", duration), "waiting_s": ("Waiting", duration), "peak_bytes": ("Peak", size)}
    facts = {}
    for key, (label, unit) in shown.items():
        if key in report.all_ranks.spreads:
            figures = [f"{name} {unit(value)}" for name, value in vars(report.all_ranks.spreads[key]).items()]
            facts[label] = ["by rank", *figures]
    return facts


def brief_figures(steps: int, samples_per_s: float | None, step_s: float | None, peak_bytes: int | None) -> list[str]:
    """A run's figures, where it has only a line."""
    figures = [counted(steps, "step")]
    if samples_per_s:
        figures.append(f"{amount(samples_per_s)} samples/s")
    elif step_s:
        figures.append(f"{duration(step_s)} per step")
    if peak_bytes:
        figures.append(f"peak {size(peak_bytes)}")
    return figures


def step_facts(report: Report) -> dict[str, list[str]]:
    """Short phrases about the steps, under their labels."""
    facts = {"Steps": _step_counts(report), "Step time": _step_times(report), "Speed": _speeds(report)}
    optional = {
        "Compute": _compute(report),
        "Compile": _compilation(report),
        "Progress": _progress(report),
        "Goodput": _goodput(report),
        "GPU": _gpu_use(report),
    }
    return facts | {name: items for name, items in optional.items() if items} | rank_facts(report)


def _progress(report: Report) -> list[str]:
    progress = report.progress
    if progress is None:
        return []
    facts = []
    done, total = report.steps.count, progress.total_steps
    if total and total > done:
        facts.append(f"step {done:,} of {total:,} ({done / total:.0%})")
    if progress.left_s:
        left = duration(progress.left_s)
        facts.append(f"about {left} left" if report.status == "running" else f"the rest would take about {left}")
    if progress.first_update:
        facts.append(f"resumed after {counted(progress.first_update, 'update')}")
    return facts


def has_telling_goodput(wall_s: float) -> bool:
    """A shorter run's goodput measures little but its imports."""
    return wall_s >= _LEAST_SECONDS_FOR_GOODPUT


def _goodput(report: Report) -> list[str]:
    progress = report.progress
    if progress is None or progress.goodput is None or not has_telling_goodput(report.wall_s):
        return []
    return [f"{progress.goodput:.0%} of the job's {duration(progress.elapsed_s)} went into training"]


def gpu_idle_share(report: Report) -> float | None:
    steady_s = steady_total(report.phases)
    if report.gpu is None or report.gpu.idle_s is None or steady_s <= 0:
        return None
    return min(report.gpu.idle_s / steady_s, 1)


def _gpu_use(report: Report) -> list[str]:
    facts = []
    idle = gpu_idle_share(report)
    if idle is not None and report.gpu is not None:
        facts.append(f"idle {'about' if report.gpu.is_idle_time_measured else 'up to'} {idle:.0%} of the time")
    if report.gpu is None or report.gpu.sensors is None:
        return facts
    sensors = report.gpu.sensors
    if sensors.utilization is not None:
        facts.append(f"utilization {sensors.utilization:.0%}")
    if sensors.power_w:
        facts.append(f"{sensors.power_w:,.0f} W")
    if sensors.energy_j:
        facts.append(f"{sensors.energy_j / 3600:,.3g} Wh")
    if sensors.clock_mhz:
        facts.append(f"{sensors.clock_mhz:,.0f} MHz")
    for reason, share in (sensors.throttled or {}).items():
        facts.append(f"throttled by {reason} {share:.0%} of the time")
    if sensors.other_processes_bytes:
        facts.append(f"other processes hold {size(sensors.other_processes_bytes)}")
    return facts


def _step_counts(report: Report) -> list[str]:
    steps = report.steps
    facts = [f"{steps.count:,}"]
    if steps.warmup:
        facts.append(f"{steps.warmup:,} warm-up")
    if steps.captured:
        facts.append(f"{steps.captured:,} captured")
    if steps.timed != steps.count:
        facts.append(f"{steps.timed:,} timed")
    if report.stalls.count:
        facts.append(f"{report.stalls.count:,} stalled")
    if report.gc_s and report.gc_s >= _NOTABLE_GARBAGE * report.wall_s:
        facts.append(f"garbage collection took {duration(report.gc_s)}")
    if report.startup_s:
        facts.append(f"start-up took {duration(report.startup_s)}")
    return facts


def _step_times(report: Report) -> list[str]:
    steps = report.steps
    if steps.mean_s is None:
        return [f"not measured: {report.unmeasured.get('steps.mean_s', 'no steps')}"]
    figures = {"mean": steps.mean_s, "min": steps.min_s, "p50": steps.p50_s, "p99": steps.p99_s, "max": steps.max_s}
    return [f"{name} {duration(value)}" for name, value in figures.items()]


def _speeds(report: Report) -> list[str]:
    steps = report.steps
    facts = []
    if steps.real_tokens_per_s is not None and steps.padding_share:
        facts += [
            f"{amount(steps.real_tokens_per_s)} real tokens/s",
            f"{steps.padding_share:.0%} of tokens are padding",
        ]
    if steps.samples_per_s is not None:
        facts.append(f"{amount(steps.samples_per_s)} samples/s")
    if steps.tokens_per_s is not None:
        facts.append(f"{amount(steps.tokens_per_s)} tokens/s")
    if rank_count(report) > 1 and steps.samples_per_s:
        facts.append(f"over {rank_count(report):,} ranks")
    return facts


def _compute(report: Report) -> list[str]:
    """Whether the speed is normal: the share of the device's peak, and what holds it down."""
    steps, operators = report.steps, report.operators
    facts = []
    if steps.flops_per_s:
        facts.append(f"{flops(steps.flops_per_s)}/s")
    if steps.mfu is not None:
        facts.append(f"MFU {steps.mfu:.1%}")
    step_s = (steps.mean_s or 0.0) * steps.timed
    if operators is not None and step_s > 0:
        products_s = sum(operators.product_s.values())
        others_s = max(operators.total_s - products_s, 0.0)
        about = "about " if operators.is_estimate else ""
        facts.append(f"{about}{products_s / step_s:.0%} of a step is matrix products")
        facts.append(f"{others_s / step_s:.0%} is other operators")
        facts.append(f"{max(1 - operators.total_s / step_s, 0):.0%} is the rest")
    return facts


def _compilation(report: Report) -> list[str]:
    compiled = report.compile
    if compiled is None:
        return []
    facts = [f"{counted(compiled.graphs, 'graph')} in {duration(compiled.seconds)}"]
    for found in compiled.graph_breaks[:_BREAKS_SHOWN]:
        where = "" if found.place is None else f" at {line_name(found.place.file, found.place.line)}"
        facts.append(f"a graph break{where}")
    if len(compiled.graph_breaks) > _BREAKS_SHOWN:
        facts.append(f"{len(compiled.graph_breaks) - _BREAKS_SHOWN:,} more")
    if compiled.eager_functions:
        facts.append(f"{counted(len(compiled.eager_functions), 'function')} left eager")
    return facts
