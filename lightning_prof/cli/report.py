"""`lightning-prof report`: show a saved report."""

import argparse
import json
import os
from pathlib import Path

from lightning_prof._errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a report file, or the folder that holds it")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--html", metavar="FILE", help="also write it as a web page")


def run(arguments: argparse.Namespace) -> int:
    from lightning_prof.analysis.loading import find_report

    report, folder, source = find_report(arguments.path)
    if arguments.html is not None:
        from lightning_prof.render.html.page import html_page

        page = Path(arguments.html)
        if page.suffix.lower() == ".json":
            raise InputError(
                f"--html {page} would replace a JSON file with a web page. Give a name that ends in .html."
            )
        try:
            page.parent.mkdir(parents=True, exist_ok=True)
            page.write_bytes(html_page(report, Path(os.path.relpath(folder, page.parent)).as_posix()))
        except OSError as error:
            raise InputError(f"--html {page} cannot be written: {error.strerror}. Choose another file.") from None
    if arguments.json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        from lightning_prof.render.console.report import print_report

        print_report(report, arguments.html or source)
    return 0
