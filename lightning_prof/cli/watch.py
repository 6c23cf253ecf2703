"""`lightning-prof watch`: follow a running job."""

import argparse
import time

_FRAME_S = 2.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the folder that the job saves its report in")
    parser.add_argument("--once", action="store_true", help="print one frame, and end")


def run(arguments: argparse.Namespace) -> int:
    from lightning_prof.cli.job import Job
    from lightning_prof.render.console.live import frames_in_place, live_frame

    try:
        with Job(arguments.folder).asking() as job, frames_in_place() as show:
            earlier = job.saved()
            while True:
                due = time.monotonic() + _FRAME_S
                state = job.look(earlier)
                show(live_frame(state.report, earlier, state.silent, state.silence))
                if arguments.once or state.is_over:
                    return 0
                earlier = state.report
                time.sleep(max(due - time.monotonic(), 0.0))
    except KeyboardInterrupt:  # it is the usual way to stop watching
        return 0
