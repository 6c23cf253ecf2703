"""Shows an estimate as rich panels."""

import dataclasses
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from lightning_prof._units import amount, flops, printable, size
from lightning_prof.estimator.figures import Figures, Range
from lightning_prof.render.console.screen import WIDTH

_GPUS_SHOWN = 8
_VERDICTS = {"fits": ("Fits", "green"), "marginal": ("Marginal", "yellow"), "does_not_fit": ("Does not fit", "red")}
_PART_NAMES = ("weights", "LoRA", "gradients", "optimizer", "activations", "temporaries")


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _table(rows: Sequence[Sequence[str]], header: Sequence[str] = ()) -> Table:
    """With a header, the columns after the first hold figures, and are set right."""
    table = Table(box=None, show_header=bool(header), header_style="dim", pad_edge=False, expand=bool(header))
    for index in range(len(rows[0])):
        is_figure = bool(header and index)
        table.add_column(header[index] if header else "", justify="right" if is_figure else "left", overflow="fold")
    for cells in rows:
        table.add_row(*map(_text, cells))
    return table


def _panel(title: str, *parts: RenderableType) -> Panel:
    return Panel(Group(*parts), title=Text(title, "bold"), title_align="left", width=WIDTH, border_style="dim")


def _range(rate: Range | None) -> str:
    return "-" if rate is None else " to ".join(amount(float(f"{end:.3g}")) for end in rate)


def _verdict(result: Figures) -> Text:
    needed = size(result.peak_bytes + result.allowance_bytes)
    if result.verdict is None:
        return _text(f"Needs {needed}. No GPU was named or found, so there is no verdict.", "bold")
    words, colour = _VERDICTS[result.verdict]
    if result.verdict == "marginal":
        needed = " to ".join(size(int(end) + result.allowance_bytes) for end in result.peak_range_bytes)
    return _text(f"{words} on {result.gpu}: needs {needed} of {size(result.capacity_bytes)}.", f"bold {colour}")


def _summary(result: Figures) -> Panel:
    run = f"batch size {result.batch_size:,}, {result.precision}"
    rows = [
        ("model", result.model),
        ("parameters", f"{amount(result.parameters)}, of which {amount(result.trainable_parameters)} trainable"),
        ("run", run + (f", on each of {result.devices} devices with {result.strategy}" if result.strategy else "")),
        ("device", f"{result.gpu or 'a recent NVIDIA GPU'} ({result.gpu_source})"),
        ("work", f"{flops(result.flops_per_step)} a step"),
    ]
    rates = (("samples/s", result.samples_per_s), ("tokens/s", result.tokens_per_s))
    rows += [(name, _range(rate)) for name, rate in rates if rate]
    if result.fits is not None:
        best = result.recommended_batch_size
        rows.append(("batch size", f"up to {best:,} fits" if best else "none was found that surely fits"))
    return _panel("Estimate", _verdict(result), _table(rows))


def _memory(result: Figures) -> Panel:
    parts = zip(
        _PART_NAMES, dataclasses.astuple(result.memory), dataclasses.astuple(result.memory_at_peak), strict=True
    )
    rows = [(name, size(most), size(at_peak)) for name, most, at_peak in parts if most or name != "LoRA"]
    rows.append(("peak allocated", "", size(result.peak_bytes)))
    rows.append(("range of the peak", "", " to ".join(size(int(end)) for end in result.peak_range_bytes)))
    if result.allowance_bytes:
        rows.append(("allowance for CUDA context and fragmentation", "", size(result.allowance_bytes)))
    return _panel("Memory of each device", _table(rows, ("", "at most", "at the peak")))


def _remedies(result: Figures) -> Panel:
    rows = [
        (
            each.change,
            size(each.peak_bytes + each.allowance_bytes),
            {"fits": "yes", "does_not_fit": "no"}.get(each.verdict, each.verdict),
        )
        for each in result.remedies
    ]
    return _panel("What would fit", _table(rows, ("change", "needs", "fits")))


def _gpus(result: Figures) -> Panel:
    title = "GPUs that it fits on, smallest first"
    if not result.gpus:
        return _panel(title, _text("None in the table. Name a GPU to see which changes would make it fit."))
    unit = "tokens" if any(gpu.tokens_per_s for gpu in result.gpus) else "samples"
    shown = result.gpus if result.fits is None else result.gpus[:_GPUS_SHOWN]
    names = {gpu.name: gpu.name + (" (marginal)" if gpu.verdict == "marginal" else "") for gpu in result.gpus}
    rows = [(names[gpu.name], size(gpu.capacity_bytes), _range(gpu.tokens_per_s or gpu.samples_per_s)) for gpu in shown]
    others = [names[gpu.name] for gpu in result.gpus[len(shown) :]]
    more = [_text(f"and {', '.join(others)}", "dim")] if others else []
    return _panel(title, _table(rows, ("", "memory", f"{unit}/s")), *more)


def _basis(result: Figures) -> Panel:
    groups = (("traced", result.traced), ("modelled", result.modelled), ("left out", result.left_out))
    rows = [("" if index else name, line) for name, lines in groups for index, line in enumerate(lines)]
    return _panel("How this was estimated", _table(rows))


def panels(result: Figures) -> Iterator[Panel]:
    yield _summary(result)
    yield _memory(result)
    if result.remedies:
        yield _remedies(result)
    if result.gpu != "cpu" and (result.gpus or result.fits is None):
        yield _gpus(result)
    yield _basis(result)
