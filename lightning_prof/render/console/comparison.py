"""A comparison as about one screen of text."""

from lightning_prof.analysis.comparison import Comparison
from lightning_prof.render.comparison import comparison_table, line_tables, verdict
from lightning_prof.render.console.screen import Screen


def print_comparison(comparison: Comparison) -> None:
    screen = Screen()
    screen.heading("lightning_prof: compare")
    style = {0: "bold green", 1: "bold red"}.get(comparison.exit_status, "bold yellow")
    screen.wrapped(verdict(comparison), style=style)
    for table in (*line_tables(comparison), comparison_table(comparison)):
        screen.table(table)
    if comparison.warnings:
        screen.gap()
    for warning in comparison.warnings:
        screen.wrapped(warning, "Warning  ", "yellow")
    screen.show()
