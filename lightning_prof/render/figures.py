"""The figures of a report, for the HTML page, notebooks and W&B. They use no pyplot and leave no global state."""

import io
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from lightning_prof._phases import parent_of, top_of
from lightning_prof._units import duration, printable, size
from lightning_prof.render.phase_rows import phase_rows
from lightning_prof.render.wording.memory import memory_parts
from lightning_prof.render.wording.names import iteration_name
from lightning_prof.report.schema import Report
from lightning_prof.report.shares import timeline_seconds

COLOURS = {
    "rollout": "#d9730d",
    "gradient": "#2f6fdb",
    "inference": "#1596a8",
    "validation": "#1d9a6c",
    "test": "#1d9a6c",
    "predict": "#1d9a6c",
    "checkpoint": "#8b5cd6",
    "logging": "#b8960c",
    "hooks": "#c9458b",
    "rank_wait": "#d13b3b",
}
GREY = "#8a94a3"
_RED = "#d13b3b"
_INCHES = (5.0, 3.1)
_LEVELS = 3
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "lightning_prof",
    "text.parse_math": False,  # a phase may be named "$x$"
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.labelcolor": "#4b5563",
    "xtick.color": "#4b5563",
    "ytick.color": "#4b5563",
    "legend.frameon": False,
}


def colour_of(path: str) -> str:
    return COLOURS.get(top_of(path), GREY)


def _chart(figure: Figure, x_label: str, unit: Callable[[float], str]) -> Axes:
    axes = figure.add_axes((0.15, 0.16, 0.83, 0.73))
    axes.set_xlabel(x_label)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(4))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: unit(value) if value else "0"))
    return axes


def _finish(axes: Axes, highest: float) -> None:
    axes.set_ylim(0, max(highest, 1e-9) * 1.08)
    axes.legend(loc="lower left", bbox_to_anchor=(-0.02, 0.98), ncols=4, handlelength=1.1, columnspacing=1.0)


def _phase_tree(figure: Figure, report: Report) -> None:
    """Each level is a column, and a phase's height is its share of the run."""
    total = timeline_seconds(report.phases)
    rows = [row for row in phase_rows(report.phases, 120) if row.depth < _LEVELS and row.phase.seconds > 0]
    if total <= 0 or not rows:
        return
    axes = figure.add_axes((0, 0, 1, 1))
    levels = 1 + max(row.depth for row in rows)
    room = 54 // levels
    tops = {"": 0.0}  # where the next child of each phase starts
    boxes = []
    for row in rows:
        parent = parent_of(row.path)
        top = tops.get(parent, 0.0)
        share = row.phase.seconds / total
        tops[row.path] = top
        tops[parent] = top + share
        if share > 0.002:
            fade = 0.2 + 0.25 * row.depth + 0.15
            colour = tuple(fade + (1 - fade) * channel for channel in to_rgb(colour_of(row.path)))
            boxes.append((row.depth, top, share, colour))
        if share > 0.048:
            name = printable(row.name)
            if len(name) > room - 4:
                name = name[: room - 5] + "…"
            axes.text(row.depth + 0.04, top + share / 2, f"{name} {share:.0%}", va="center", color="#111827")
    if boxes:
        depths, starts, shares, colours = zip(*boxes, strict=True)
        axes.bar(depths, shares, 1, starts, align="edge", color=colours, edgecolor="white")
    axes.set(xlim=(0, levels), ylim=(1, 0))
    axes.set_axis_off()


def _step_times(figure: Figure, report: Report) -> None:
    blocks = [block for block in report.blocks if block.steps > 0]
    if not blocks:
        return
    axes = _chart(figure, "step", duration)
    steps = [block.last for block in blocks]
    means = [block.step_s / block.steps for block in blocks]
    slowest = [block.max_step_s or mean for block, mean in zip(blocks, means, strict=True)]
    block_size = max(block.steps for block in blocks)
    marker = "." if len(blocks) < 20 else ""
    label = f"mean of {block_size}" if block_size > 1 else "step time"
    axes.plot(steps, means, color=COLOURS["gradient"], lw=1.3, marker=marker, label=label)
    if block_size > 1:
        axes.fill_between(steps, means, slowest, color=COLOURS["gradient"], alpha=0.15, lw=0, label="slowest")
    stalled_steps = [stall.step for stall in report.stalls.steps]
    stall_times = [stall.time_s for stall in report.stalls.steps]
    if stalled_steps:
        axes.plot(stalled_steps, stall_times, "o", ms=4.5, color=_RED, label="stall")
    _finish(axes, max(*slowest, *stall_times, 0))


def _iterations(figure: Figure, report: Report) -> None:
    blocks = [block for block in report.iterations.blocks if block.count > 0]
    if not blocks or (len(blocks) < 2 and "rollout" not in report.phases):
        return
    axes = _chart(figure, iteration_name(report), duration)
    edges = [blocks[0].last - blocks[0].count + 0.5, *(block.last + 0.5 for block in blocks)]
    names = [name for name in ("rollout", "gradient", "inference", "validation") if name in report.phases]
    below = [0.0] * len(blocks)
    for name in [*names, "the rest"]:
        tops = []
        for block, base in zip(blocks, below, strict=True):
            if name == "the rest":
                total_s = sum(seconds for path, seconds in block.phases.items() if "/" not in path)
                tops.append(total_s / block.count)
            else:
                tops.append(base + block.phases.get(name, 0.0) / block.count)
        axes.stairs(tops, edges, baseline=below, fill=True, color=colour_of(name), alpha=0.8, lw=0, label=name)
        below = tops
    if len(blocks) <= 40:
        axes.vlines(edges, 0, max(below), color="white", lw=3)
    axes.set_xlim(min(edges), max(edges) + 1e-6)
    _finish(axes, max(below))


def _memory_over_time(figure: Figure, report: Report) -> None:
    if report.memory is None or len(report.memory.samples) < 2:
        return
    samples = report.memory.samples
    axes = _chart(figure, "step", size)
    steps = [sample.step for sample in samples]
    axes.plot(steps, [sample.used_bytes for sample in samples], color=COLOURS["gradient"], label="after a step")
    axes.plot(steps, [sample.peak_bytes for sample in samples], "--", color=COLOURS["rollout"], label="peak so far")
    highest = max(sample.peak_bytes for sample in samples)
    limit = report.memory.capacity_bytes
    if limit and highest > limit / 3:
        axes.axhline(limit, color=_RED, lw=1, label="limit")
        highest = max(highest, limit)
    _finish(axes, highest)


def _memory_by_part(figure: Figure, report: Report) -> None:
    parts = memory_parts(report.memory) if report.memory else {}
    if not parts:
        return
    axes = figure.add_axes((0.38, 0.04, 0.6, 0.92))
    bars = axes.barh(list(parts), list(map(float, parts.values())), height=0.6, color=COLOURS["gradient"], alpha=0.8)
    axes.bar_label(bars, [size(held) for held in parts.values()], padding=4)
    axes.set(xlim=(0, 1.35 * max(parts.values())), ylim=(max(len(parts), 5) - 0.5, -0.5), xticks=[])
    axes.spines["bottom"].set_visible(False)
    axes.tick_params(length=0)


_FIGURES = {
    "phases": _phase_tree,
    "iterations": _iterations,
    "step_times": _step_times,
    "memory": _memory_over_time,
    "memory_parts": _memory_by_part,
}


def render_figures(report: Report, file_format: str, names: Iterable[str] = _FIGURES) -> dict[str, bytes]:
    """The figures that this report has data for, by name, as "svg" or "png"."""
    rendered = {}
    metadata = dict.fromkeys(("Creator", "Date", "Format", "Type")) if file_format == "svg" else None
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():  # whatever the user's style is
        warnings.simplefilter("ignore")  # glyphs that matplotlib's font lacks are drawn by the browser
        for name in names:
            figure = Figure(figsize=_INCHES, dpi=150)
            _FIGURES[name](figure, report)
            if figure.axes:
                file = io.BytesIO()
                figure.savefig(file, format=file_format, metadata=metadata)
                rendered[name] = file.getvalue()
    return rendered
