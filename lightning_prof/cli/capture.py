"""`lightning-prof capture`: ask a running job to trace its next steps."""

import argparse
import math
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import msgspec

from lightning_prof._errors import InputError
from lightning_prof._storage import Folder
from lightning_prof._units import counted, printable, rank_names
from lightning_prof.analysis.loading import saved_ranks
from lightning_prof.cli.job import Job
from lightning_prof.engine.config import DEFAULT_WINDOW_STEPS
from lightning_prof.report.reading import parse_brief
from lightning_prof.report.requests import CAPTURE_FILE, MAX_STEPS, Answer, CaptureRequest, polling_pause_s
from lightning_prof.report.schema import Report

_NOTICE_S = 3.0  # for every rank to hear of the request before its first step
_TAKEN_WITHIN_S = 15.0
_LONGEST_SILENCE_S = 120.0  # torch holds the GIL while it writes a trace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the folder that the job saves its report in")
    parser.add_argument("--num-steps", type=int, metavar="N", help="how many steps: 3 for a trace, 1 for a call graph")
    parser.add_argument("--ranks", type=int, nargs="+", metavar="RANK", help="the ranks that record; all when unset")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--with-stack", action="store_true", help="record Python calls in the trace")
    kind.add_argument("--call-graph", action="store_true", help="make a cProfile call graph in place of a trace")


def run(arguments: argparse.Namespace) -> int:
    if arguments.num_steps is not None and not 1 <= arguments.num_steps <= MAX_STEPS:
        raise InputError(f"--num-steps is {arguments.num_steps}. Give a number from 1 to {MAX_STEPS}.")
    try:
        with Job(arguments.folder).asking() as job:
            report = _answering(job)
            request = _request(arguments, report)
            with _posted(job, request), _progress(request.num_steps) as show:
                answers = _follow(job, report, request, show)
    except KeyboardInterrupt:
        return 130
    for answer in answers.values():
        for path in answer.paths:
            print(printable(str(job.path / path)))
    for rank, answer in answers.items():
        if not answer.paths:
            raise InputError(f"rank {rank} captured nothing: {answer.refusal or 'see the warnings of the job'}.")
    return 0


def _answering(job: Job) -> Report:
    """The job's report as of now, or an error if the job does not answer."""
    state = job.look()
    if state.silence is not None:
        raise InputError(f"no job answers in {job.path}. {state.silence}")
    if state.is_over:
        raise InputError(f"no job answers in {job.path}. Its run has {_ending(state.report)}.")
    return state.report


def _ending(report: Report) -> str:
    if report.status in ("killed", "interrupted"):
        return f"been {report.status}"
    return report.status


def _request(arguments: argparse.Namespace, report: Report) -> CaptureRequest:
    world_size = report.system.world_size
    for rank in arguments.ranks or ():
        if not 0 <= rank < world_size:
            raise InputError(f"--ranks names {rank}, but the job has {rank_names(range(world_size))}.")
    tool = "CallGraph" if arguments.call_graph else "TraceCapture"
    num_steps = arguments.num_steps or DEFAULT_WINDOW_STEPS[tool]
    request = CaptureRequest(uuid.uuid4().hex, time.time(), tool, num_steps)  # type: ignore[arg-type]
    request.ranks = arguments.ranks
    request.with_stack = arguments.with_stack
    if world_size > 1 and report.steps.p50_s:  # the ranks' traces are of most use if they hold the same steps
        notice_s = _NOTICE_S + polling_pause_s(world_size)
        request.start_step = report.steps.count + 1 + math.ceil(notice_s / report.steps.p50_s)
    return request


@contextmanager
def _posted(job: Job, request: CaptureRequest) -> Iterator[None]:
    """Keeps the request in the job's folder while the block runs."""
    file = job.path / CAPTURE_FILE
    content = msgspec.json.encode(request)
    try:
        Folder(job.path).write(CAPTURE_FILE, content)
    except OSError as error:
        raise InputError(f"{file} cannot be written: {error.strerror}. Run this as the job's user.") from None
    try:
        yield
    finally:
        with suppress(OSError):
            if file.read_bytes() == content:  # and not somebody else's since
                file.unlink()


@contextmanager
def _progress(steps: int) -> Iterator[Callable[[int], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

    columns = (SpinnerColumn(), f"Capturing {counted(steps, 'step')}", BarColumn(), MofNCompleteColumn())
    with Progress(*columns, TimeElapsedColumn(), console=Console(stderr=True)) as progress:
        task = progress.add_task("", total=steps)
        yield lambda done: progress.update(task, completed=done)


def _follow(job: Job, report: Report, request: CaptureRequest, show: Callable[[int], None]) -> dict[int, Answer]:
    """Waits until every rank that was asked has finished the capture, and returns their answers."""
    missing = report.all_ranks.missing if report.all_ranks else []
    ranks = sorted(set(request.ranks or range(report.system.world_size)).difference(missing))
    if not ranks:
        raise InputError(f"{rank_names(missing)} saved no report in {job.path}. Run this where their folder is.")
    asked_at = heard_at = time.monotonic()
    while True:
        state = job.look(report)
        report = state.report
        now = time.monotonic()
        latest = _latest_answers(job, report, ranks)
        answers = {rank: answer for rank, answer in latest.items() if answer.id == request.id}
        show(min((answer.steps for answer in answers.values()), default=0))
        if len(answers) == len(ranks) and all(answer.is_done for answer in answers.values()):
            return answers
        if not state.silence and not state.silent:
            heard_at = now
        if state.is_over:
            raise InputError(f"the run has {_ending(report)} before the capture was made.")
        for finding in report.findings:
            if finding.kind == "hang":
                raise InputError(f"the job takes no step to capture. {finding.evidence}")
        if now - heard_at > _LONGEST_SILENCE_S:
            raise InputError(f"the job in {job.path} has stopped answering. See `lightning-prof watch`.")
        if any(answer.id != request.id and not answer.is_done for answer in latest.values()):
            asked_at = now  # the job is busy with another request
        patience_s = _TAKEN_WITHIN_S + polling_pause_s(report.system.world_size)
        if len(answers) < len(ranks) and heard_at - asked_at > patience_s:
            reasons = [warning for warning in report.warnings if CAPTURE_FILE in warning]
            reason = reasons[-1] if reasons else "Another may have replaced it."
            raise InputError(f"the job has not taken the request. {reason}")


def _latest_answers(job: Job, report: Report, ranks: Sequence[int]) -> dict[int, Answer]:
    """Each rank's latest answer, to whichever request."""
    if report.all_ranks is None:
        return {report.rank: report.answer} if report.answer else {}
    saved = saved_ranks(Folder(job.path), report.stage, str(job.path))
    answers = {}
    for rank in ranks:
        if rank in saved:
            answer = saved[rank](parse_brief).answer
            if answer:
                answers[rank] = answer
    return answers
