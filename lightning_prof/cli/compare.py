"""`lightning-prof compare`: a regression gate."""

import argparse
import json

from lightning_prof._errors import InputError


def percentage(text: str) -> float:
    return float(text.strip().removesuffix("%"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", metavar="BASE", nargs="?", help="the report, or its folder, to compare against")
    parser.add_argument("second", metavar="NEW", nargs="?", help="the report of the code under test")
    for side in ("base", "new"):
        more = f"several {side} reports, in place of {side.upper()}"
        parser.add_argument(f"--{side}", metavar="PATH", nargs="+", action="extend", default=[], help=more)
    parser.add_argument(
        "--fail-above", metavar="PERCENT", type=percentage, default=5.0, help="the slowdown that counts (default: 5)"
    )
    parser.add_argument("--fail-memory-above", metavar="PERCENT", type=percentage, help="also limit peak memory's rise")
    parser.add_argument("--per", metavar="COUNTER", help="measure the work by this counter, such as env_steps")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print the comparison as JSON")
    formats.add_argument("--markdown", action="store_true", help="print Markdown, for a pull request")
    parser.epilog = "Exit status: 0 not slower, 1 slower or past the memory limit, 2 bad input, 3 cannot say."


def run(arguments: argparse.Namespace) -> int:
    from lightning_prof.analysis.comparison import compare
    from lightning_prof.render.comparison import comparison_markdown
    from lightning_prof.render.console.comparison import print_comparison

    paths = [path for path in (arguments.first, arguments.second) if path is not None]
    if len(paths) == 2 and not arguments.base and not arguments.new:
        base, new = paths
    elif arguments.base and arguments.new and not paths:
        base, new = arguments.base, arguments.new
    else:
        raise InputError("give two reports, BASE NEW, or several a side with --base PATH... --new PATH...")
    comparison = compare(
        base,
        new,
        fail_above=arguments.fail_above,
        fail_memory_above=arguments.fail_memory_above,
        per=arguments.per,
    )
    if arguments.json:
        print(json.dumps(comparison.to_dict(), indent=2))
    elif arguments.markdown:
        print(comparison_markdown(comparison), end="")
    else:
        print_comparison(comparison)
    return comparison.exit_status
