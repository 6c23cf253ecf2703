"""What the profiler adds to the training of each of the field benchmark's programs. See README.md for the method."""

import argparse
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from side_by_side import with_error
from turns import TURN_S, Turns, family_of

FIELD = Path(__file__).resolve().parents[1] / "field"
sys.path.append(str(FIELD))

from running import run  # noqa: E402


def one_round(program):
    """A bare run and a profiled one, made at the same time."""
    turns = Turns()
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(run, program), pool.submit(run, program, is_profiled=True)]
        while not all(future.done() for future in runs):
            children = sorted(psutil.Process().children(), key=lambda child: child.pid)
            families = [family_of(child) for child in children]
            turns.swap([*families, [], []][:2])
            time.sleep(TURN_S)
        return [future.result() for future in runs]


def main():
    programs = sorted(file.stem for file in (FIELD / "programs").glob("*.py"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=programs, default=programs, metavar="PROGRAM")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print("| program | bare training | added | its own `overhead_share` | bare process | added to that |")
    print("|---|--:|--:|--:|--:|--:|")
    means, of_processes = [], []
    for program in arguments.only:
        rounds = [one_round(program) for _ in range(arguments.rounds)]
        bare_s = statistics.mean(bare.seconds for bare, _ in rounds)
        shares = [profiled.seconds / bare.seconds - 1 for bare, profiled in rounds]
        estimate = statistics.mean(report["overhead_share"] for _, profiled in rounds for report in profiled.reports)
        means.append(statistics.mean(shares))
        process_s = statistics.mean(bare.process_s for bare, _ in rounds)
        added_s = statistics.mean(profiled.process_s for _, profiled in rounds) - process_s
        of_processes.append(added_s / process_s)
        cells = [f"{bare_s:.1f} s", with_error(shares), f"{estimate:.1%}", f"{process_s:.1f} s", f"{added_s:.2f} s"]
        print(f"| {program} | {' | '.join(cells)} |", flush=True)
    print(f"\nThe median is {statistics.median(means):.1%}, and the worst {max(means):.1%}.")
    print(f"Of whole processes, they are {statistics.median(of_processes):.1%} and {max(of_processes):.1%}.")


if __name__ == "__main__":
    main()
