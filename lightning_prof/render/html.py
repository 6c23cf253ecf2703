"""The report as one HTML file, with no script and nothing to fetch. All users' text passes through `_text`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from html import escape
from importlib.resources import files
from urllib.parse import quote

from lightning_prof._phases import leaf_of
from lightning_prof._units import amount, counted, duration, printable, size, step_name
from lightning_prof.render import wording
from lightning_prof.render.figures import colour_of, render_figures
from lightning_prof.render.memory_facts import memory_facts
from lightning_prof.render.phase_rows import phase_rows
from lightning_prof.render.tables import latest_call_graph, latest_trace, own_time_column, phase_table, rank_table
from lightning_prof.report.schema import Report
from lightning_prof.report.sections import Cost

_MAX_TEXT = 600
_MAX_ROWS = 64
_PHASES_SHOWN = 22
_SLOWEST_SHOWN = 5
_OPENS_WITH = {
    "trace": "open in Perfetto or TensorBoard",
    "callgraph": "open with snakeviz or pstats",
    "snapshot": "open in PyTorch's memory viewer",
}


def html_page(report: Report, folder: str = ".") -> bytes:
    """`folder` leads from the page to the report's folder, for the links to captures."""
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"<title>{_text(_title(report))}</title></head>\n"
        f'<body style="margin:0">{html_fragment(report, folder)}</body></html>\n'
    ).encode()


def html_fragment(report: Report, folder: str | None = None) -> str:
    """The page's content, styled so that it can stand inside a notebook. Without `folder`, captures are not linked."""
    figures = {name: svg[svg.index(b"<svg") :].decode() for name, svg in render_figures(report, "svg").items()}
    sections = {
        "Findings": _findings(report),
        "Where the time goes": _time(report, figures),
        "Steps": _steps(report, figures),
        "Memory": _memory(report, figures),
        "Ranks": _ranks(report),
        "Captures": _captures(report, folder),
        "Notes": _list(map(_text, [*wording.gaps(report), *report.warnings])),
    }
    system = (
        wording.hardware_facts(report.system),
        [*wording.model_facts(replace(report.system, module=None)), report.started_at or ""],
    )
    return (
        f'<div class="lightning-prof"><style>{files(__package__).joinpath("report.css").read_text()}</style>\n'
        f"<h1>{_text(_title(report))}</h1>"
        + "".join(f'<p class="quiet">{_text(" · ".join(filter(None, facts)))}</p>' for facts in system)
        + "".join(f"\n<h2>{title}</h2>{content}" for title, content in sections.items() if content)
        + "\n</div>"
    )


def _text(value: object, limit: int = _MAX_TEXT) -> str:
    text = printable(str(value))
    # Notebooks would typeset what stands between dollar signs in one run of text.
    return escape(text if len(text) <= limit else text[: limit - 1] + "…").replace("$", "<wbr>$") if text else ""


def _title(report: Report) -> str:
    return f"{report.system.module or 'lightning_prof'}: {wording.outcome(report)}"


def _list(items: Iterable[str]) -> str:
    content = "".join(f"<li>{item}</li>" for item in items)
    return f"<ul>{content}</ul>" if content else ""


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]], kind: str = "") -> str:
    """Cells are HTML already."""
    head = "".join(f"<th>{name}</th>" for name in columns)
    body = "\n".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>" for cells in rows)
    return f'<div class="scrolls"><table class="{kind}"><tr>{head}</tr>{body}</table></div>' if body else ""


def _facts(facts: dict[str, list[str]]) -> str:
    entries = (
        f"<dt>{name}</dt><dd>{' '.join(f'<span>{_text(item)}</span>' for item in items)}</dd>"
        for name, items in facts.items()
        if items
    )
    return f"<dl>{''.join(entries)}</dl>" if facts else ""


def _figure(figures: dict[str, str], name: str, caption: str) -> str:
    return f"<figure><figcaption>{caption}</figcaption>{figures[name]}</figure>" if name in figures else ""


def _pair(*parts: str) -> str:
    return f'<div class="pair">{"".join(parts)}</div>' if any(parts) else ""


def _findings(report: Report) -> str:
    cards = [
        f'<div class="card threat"><h3>{name}</h3>{_text(text)}</div>'
        for name, text in wording.troubles(report).items()
    ]
    cards += [
        f'<div class="card{" threat" if finding.seconds_lost is None else ""}">'
        f"<h3>{_text(wording.finding_title(finding))}</h3>"
        f"<p>{_text(finding.evidence)}</p><p><b>Try:</b> {_text(finding.advice)}</p></div>"
        for finding in report.findings[:_MAX_ROWS]
    ]
    if all_well := wording.no_findings(report):
        cards.append(f'<div class="card well">{all_well}</div>')
    return "".join(cards)


def _time(report: Report, figures: dict[str, str]) -> str:
    rows = {}
    for path, total_s, iteration_s, calls, call_s, share in phase_table(report).rows:
        depth, name = min(path.count("/"), 8), _text(leaf_of(path), 80)
        bar = f'<span class="bar"><i style="width:{min(share, 1):.1%};background:{colour_of(path)}"></i></span>'
        cells = [duration(total_s), duration(iteration_s) if iteration_s else "", f"{calls:,}" if calls else ""]
        cells += [duration(call_s) if calls else "", f"{share:.1%}{bar}"]
        rows[path] = [f'<div style="padding-left:{depth}em">{name}</div>' if depth else f"<b>{name}</b>", *cells]
    columns = ("phase", "total", "iteration", "calls", "a call", "share")
    table = _table(columns, (rows[row.path] for row in phase_rows(report.phases, _PHASES_SHOWN)), "phases")
    if len(rows) > _PHASES_SHOWN:
        table += (
            f"<details><summary>All {len(rows)} phases</summary>{_table(columns, rows.values(), 'phases')}</details>"
        )
    timeline = "device" if report.timeline == "device" else "wall"
    each = "Rollout against gradient" if "rollout" in report.phases else "Time"
    iterations = report.iterations
    note = f"Iteration: the mean of {iterations.averaged:,} of {counted(iterations.count, 'epoch')}, without warm-up."
    return (
        _pair(
            _figure(figures, "phases", f"Share of {timeline} time"),
            _figure(figures, "iterations", f"{each}, by iteration"),
        )
        + table
        + (f'<p class="quiet">{note}</p>' if iterations.averaged < iterations.count else "")
    )


def _steps(report: Report, figures: dict[str, str]) -> str:
    facts = {
        "Steps": wording.step_counts(report),
        "Step time": wording.step_times(report),
        "Speed": wording.speeds(report),
    }
    slowest = [
        (step_name(step.step, step.logger_step), duration(step.time_s), _text(step.phase, 40))
        for step in report.steps.slowest[:_SLOWEST_SHOWN]
    ]
    details = f"<div>{_facts(facts)}{_table(('slowest steps', 'time', 'slow in'), slowest)}</div>"
    return _pair(_figure(figures, "step_times", "Step time"), details)


def _memory(report: Report, figures: dict[str, str]) -> str:
    facts = {name: items for name, items in memory_facts(report).items() if name != "Made of"}
    pictures = (_figure(figures, "memory", "Over time"), _figure(figures, "memory_parts", "What the peak is made of"))
    return _facts(facts) + _pair(*pictures)


def _ranks(report: Report) -> str:
    if len(report.ranks) < 2:
        return ""
    rows = [
        (
            str(rank),
            duration(work_s),
            duration(waiting_s),
            f"{steps:,}",
            duration(step_s),
            size(peak_bytes),
            _text(status),
        )
        for rank, work_s, waiting_s, steps, step_s, peak_bytes, status in rank_table(report).rows[:_MAX_ROWS]
    ]
    note = f'<p class="quiet">The {_MAX_ROWS} of {len(report.ranks)} ranks with the most work.</p>'
    columns = ("rank", "work", "waiting", "steps", "a step", "peak memory", "status")
    return _table(columns, rows) + (note if len(report.ranks) > _MAX_ROWS else "")


def _cost_cells(cost: Cost) -> tuple[str, ...]:
    return _text(cost.name, 120), amount(cost.calls), duration(cost.seconds), duration(cost.total_s)


def _captures(report: Report, folder: str | None) -> str:
    links = []
    for artifact in report.artifacts[-3 * _MAX_ROWS :]:
        name = _text(leaf_of(artifact.path), 120)
        if folder is not None:
            name = f'<a href="./{quote(f"{folder}/{artifact.path}".removeprefix("./"), errors="replace")}">{name}</a>'
        links.append(f'{name} <span class="quiet">{_OPENS_WITH.get(artifact.kind, _text(artifact.kind, 40))}</span>')
    content = _list(links)
    if trace := latest_trace(report):
        rows: list[Sequence[str]] = []
        for path, costs in trace.operators.items():
            rows += [(f"<b>{_text(path, 120)}</b>", "", "", ""), *map(_cost_cells, costs[:5])]
        own = own_time_column(trace)
        content += _table((f"costliest operators, {wording.window_name(trace)}", "calls", own, "total"), rows)
    if graph := latest_call_graph(report):
        columns = (f"costliest functions, {wording.window_name(graph)}", "calls", "self", "total")
        content += _table(columns, map(_cost_cells, graph.functions))
    return content
