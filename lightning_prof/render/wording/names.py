"""What a report's lines, phases, iterations, counters and captures are called."""

from lightning_prof._phases import top_of
from lightning_prof._units import amount, line_name
from lightning_prof.report.captures import Capture
from lightning_prof.report.lines import Place
from lightning_prof.report.rollouts import Count
from lightning_prof.report.schema import Report

_COUNTS_OF_ROLLOUTS = ("env_steps", "episodes", "generated_tokens")


def place_name(place: Place) -> str:
    return f"{place.file}:{place.line} in {place.function}"


def phase_names(paths: list[str]) -> str:
    """Where the phases lie under several top-level ones, those say enough."""
    tops = list(dict.fromkeys(map(top_of, paths)))
    return ", ".join(tops if len(tops) > 1 else paths)


def line_label(place: Place, source: str | None) -> str:
    return f"{line_name(place.file, place.line)}  {source or place.function}"


def source_at(report: Report, place: Place) -> str | None:
    """The source text of the line at `place`, from whichever section of the report has it."""
    hangs = report.all_ranks.hangs if report.all_ranks else [report.hang]
    for hang in hangs:
        if hang and hang.place == place:
            return hang.source
    lines = list(report.lines)
    for rank in report.ranks:
        lines += rank.lines
    for line in lines:
        if line.place == place:
            return line.source
    rival = report.samples.rival if report.samples else None
    if rival and rival.place == place:
        return rival.source
    return report.sources.get(f"{place.file}:{place.line}")


def has_iterations(report: Report) -> bool:
    """Whether a phase's time in one iteration says anything that its total does not."""
    return report.iterations.count > 1


def iteration_name(report: Report) -> str:
    """A run that collects its own data has iterations. Any other has epochs."""
    if report.iterations.epochs is None and "rollout" not in report.phases:
        return "epoch"
    return "iteration"


def figure(value: float | None) -> str:
    """A count or a rate, which keeps its digits however small it is."""
    return f"{value:.3g}" if value is not None and abs(value) < 1 else amount(value)


def own_counts(report: Report) -> dict[str, Count]:
    """The counters that the figures of the rollouts do not give already."""
    given = _COUNTS_OF_ROLLOUTS if report.rollouts else ()
    return {name: count for name, count in report.counts.items() if name not in given}


def window_name(capture: Capture) -> str:
    if capture.epoch is not None:
        return f"epoch {capture.epoch}"
    if capture.first_step is None:
        return "an unfinished step"
    last = capture.first_step + capture.steps - 1
    return f"step {last}" if capture.steps == 1 else f"steps {capture.first_step} to {last}"
