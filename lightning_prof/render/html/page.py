"""Fills the templates that make one HTML file, with no script and nothing to fetch."""

from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from lightning_prof._units import line_name, printable
from lightning_prof.render import tables
from lightning_prof.render.figures import colour_of, render_figures
from lightning_prof.render.html import panels
from lightning_prof.render.html.flames import flame_boxes
from lightning_prof.render.wording import findings, memory, names, notes, run, steps
from lightning_prof.report.schema import Report

_MAX_TEXT = 600
_FIGURES = ("iterations", "step_times", "memory")  # the others are drawn as bars, whose text follows the screen


def html_page(report: Report, folder: str = ".") -> bytes:
    """The report as a page. `folder` leads from the page to the report's folder, for the links to captures."""
    return _render("page.html", report, folder).encode()


def html_fragment(report: Report) -> str:
    """The page's content, styled so that it can stand inside a notebook. Its captures are not linked."""
    return _render("report.html", report, None)


def _as_text(value: object) -> Markup:
    """Every value that a template prints passes through here, so users' text stays text, of a bounded length."""
    if isinstance(value, Markup):
        return value
    # Notebooks would typeset what stands between dollar signs in one run of text.
    return escape(_clipped(printable(str(value)), _MAX_TEXT)).replace("$", Markup("<wbr>$"))


def _in_attribute(text: str) -> Markup:
    """An attribute can hold no tag, and notebooks do not typeset it."""
    return escape(printable(text))


def _clipped(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def _link(path: str, folder: str) -> Markup:
    return Markup("./" + quote(f"{folder}/{path}".removeprefix("./"), errors="replace"))


def _percent(share: float) -> str:
    """A length in a style."""
    return f"{min(max(share, 0.0), 1.0):.2%}"


_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    finalize=_as_text,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(findings=findings, memory=memory, names=names, notes=notes, run=run, steps=steps)
_TEMPLATES.filters.update(
    clipped=_clipped, colour=colour_of, link=_link, percent=_percent, line_name=line_name, in_attribute=_in_attribute
)


def _render(template: str, report: Report, folder: str | None) -> str:
    figures = {}
    for name, svg in render_figures(report, "svg", _FIGURES).items():
        figures[name] = Markup(svg[svg.index(b"<svg") :].decode())
    return _TEMPLATES.get_template(template).render(
        report=report,
        title=f"{report.system.module or 'lightning_prof'}: {run.outcome(report)}",
        folder=folder,
        figures=figures,
        flame_boxes=flame_boxes(report),
        panels=panels,
        section_tables=tables.page_tables(report),
        tables=tables,
    )
