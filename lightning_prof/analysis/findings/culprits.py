"""Finds the line behind a cost, says what it does, and says what to do about it."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from lightning_prof._phases import is_steady, is_within
from lightning_prof._units import line_name
from lightning_prof.analysis.findings.floors import LEAST_SHARE_OF_A_COST
from lightning_prof.report.findings import Change
from lightning_prof.report.lines import Line, Place, Samples
from lightning_prof.report.schema import Report
from lightning_prof.report.shares import seconds_in

_WHERE = {"thread": ", on a thread that training waits for", "worker": ", in a loader worker"}
# The first pattern that matches what a line calls gives the advice.
_ADVICE_BY_CALL = {
    r"gc\.collect": "Remove the gc.collect(), or call it once an epoch. Tensors are freed without it.",
    r"operator\.contains": "`in` goes through a list item by item. If that is what it searches, make it a set.",
    r"copy\.deepcopy": "Copy less often, or only what changes. load_state_dict updates a model's copy in place.",
    r".*LightningModule\.log": "Each key of self.log has a cost on every step. Log fewer, or log them every few steps.",
    r"torchmetrics\..*(forward|compute)": "Call the metric's update() in the step, and compute() once an epoch.",
    r"torchmetrics\.": "Update the metrics every few steps, or only in validation.",
    r"(sklearn|scipy\.stats)\.": "Keep the predictions, and compute this once an epoch.",
    r"(matplotlib|seaborn|plotly)\.": "Plot less often, or save the numbers and plot them afterwards.",
    r"torch\.(save|SummaryWriter)|\w*json\.dump|pickle\.dump|pandas\..*to_csv": "Write less, or less often.",
    r"\w*json\.load|pickle\.load|yaml\.|pandas\.read_|(torch|numpy)\.load": (
        "If it reads the same data each time, read that once and keep it."
    ),
    r".*\.from_pretrained$": "Load that once, before training, and keep it.",
    r"pandas\.": "Convert the columns to arrays once, with to_numpy(), and index those.",
    r"torch\.(tensor|Tensor|\w+Tensor)$": "Build the tensor from one NumPy array, and not from a list.",
    r"print$|logging\.|tqdm\.": "Print less, or less often.",
    r"torch\.(empty_cache|synchronize)": "Remove the call from the loop. It makes the host and the GPU take turns.",
}


class Advice(NamedTuple):
    text: str
    changes: tuple[Change, ...] = ()


class Culprit(NamedTuple):
    """A line, or the costliest line of a Python loop that is slow as a whole."""

    line: Line
    seconds: float
    lines: list[Line]

    @property
    def place(self) -> Place:
        return self.line.place

    @property
    def is_loop(self) -> bool:
        """Whether the cost is in going round, and not in one slow call."""
        return self.line.loop is not None and (share_of(self.lines, "python_s") or 0.0) > 0.5

    @property
    def waits(self) -> bool | None:
        if self.line.call == "time.sleep":
            return True  # on a busy machine it is mostly seen after it has woken, in the queue for a CPU
        share = share_of([self.line], "waiting_s")
        return None if share is None else share > 0.5


def share_of(lines: Iterable[Line], part: str) -> float | None:
    """The share of the lines' time that is `python_s` or `waiting_s`, where that was measured."""
    measured = [line for line in lines if getattr(line, part) is not None and line.seconds > 0]
    return sum(getattr(line, part) for line in measured) / sum(line.seconds for line in measured) if measured else None


def lines_in(lines: Iterable[Line], path: str) -> list[Line]:
    return [line for line in lines if is_within(line.phase, path)]


def steady_lines(report: Report) -> list[Line]:
    return [line for line in report.lines if is_steady(line.phase)]


def lines_of_rank(report: Report, rank: int | None) -> list[Line]:
    """A merged report has all the lines of its first rank, and the costliest of the ranks that hold it up."""
    if rank in (None, report.rank):
        return report.lines
    return next((one.lines for one in report.ranks if one.rank == rank), [])


def culprits(lines: Iterable[Line]) -> list[Culprit]:
    """Costliest first."""
    groups: dict[Place, list[Line]] = defaultdict(list)
    for line in lines:
        groups[line.loop or line.place].append(line)
    found = (
        Culprit(max(group, key=_prominence), sum(line.seconds for line in group), group) for group in groups.values()
    )
    return sorted(found, key=lambda culprit: -culprit.seconds)


def _prominence(line: Line) -> tuple[bool, float]:
    """What a line does says more than the garbage collection that it sets off."""
    return line.kind != "garbage", line.seconds


def culprit_of(lines: Iterable[Line], seconds: float) -> Culprit | None:
    """The line that explains most of a cost of `seconds`, if it explains enough."""
    for culprit in culprits(line for line in lines if line.kind != "worker")[:1]:
        if culprit.seconds >= LEAST_SHARE_OF_A_COST * seconds > 0:
            return culprit
    return None


def name_of(culprit: Culprit) -> str:
    line = culprit.line
    name = line_name(line.place.file, line.place.line)
    if line.loop is not None and len({one.place for one in culprit.lines}) > 1:
        name = f"the loop at {line_name(line.loop.file, line.loop.line)}, above all {name}"
    return name + _WHERE.get(line.where, "")


def call_name(call: str) -> str:
    """The sampler writes a method of an unknown object as `.item`."""
    return f"{call[1:]}()" if call.startswith(".") else call


def what_it_does(culprit: Culprit) -> str:
    """A sentence, with a leading space; empty if nothing is known."""
    called = culprit.line.call and call_name(culprit.line.call)
    if culprit.line.kind == "arithmetic" and not culprit.waits:
        return " It computes on tensors."
    if culprit.is_loop:
        return f" It computes in a Python loop{f', which calls {called}' if called else ''}."
    verb = {True: "waits in", False: "computes in", None: "calls"}[culprit.waits]
    if called:
        return f" It {verb} {called}."
    return "" if culprit.waits is None else " It waits." if culprit.waits else " It computes."


def blame(culprit: Culprit | None, seconds: float) -> str:
    """Sentences to follow a cost of `seconds`, with a leading space; empty with no culprit."""
    if culprit is None:
        return ""
    return f" {min(culprit.seconds / seconds, 1):.0%} of that is {name_of(culprit)}.{what_it_does(culprit)}"


def library_behind(report: Report, path: str) -> str:
    """A sentence for a phase with no line to blame: the library call that most of it goes to, if there is one."""
    samples, calls = report.samples or Samples(), defaultdict[str, float](float)
    stacks = [stack for stack in samples.stacks if is_within(stack.phase, path)]
    for stack in stacks:
        names = (samples.frames[index].function for index in stack.frames[::-1] if 0 <= index < len(samples.frames))
        calls[next(names, "")] += stack.seconds
    call = max(calls, key=calls.__getitem__, default="")
    is_most = (
        "." in call and calls[call] > sum(calls.values()) / 2 and calls[call] > seconds_in(report.phases, path) / 3
    )
    return f" Most of that is inside {call}." if is_most else ""


def specific_advice(culprit: Culprit | None) -> str | None:
    """What to do about the line, where what it calls or its loop says more than "make it cheaper"."""
    if culprit is None or culprit.line.kind == "arithmetic":
        return None
    for pattern, advice in _ADVICE_BY_CALL.items():
        if re.match(pattern, culprit.line.call or ""):
            return advice
    return "Replace the loop by operations on whole tensors or arrays." if culprit.is_loop else None


def line_advice(culprit: Culprit) -> str:
    if advice := specific_advice(culprit):
        return advice
    if culprit.line.where == "thread":
        more = "more threads" if culprit.waits else "processes, as threads that run Python take turns"
        return f"Make that line cheaper, or share its work among {more}."
    if culprit.waits:
        return "Do that less often, or on a background thread, so that training does not wait for it."
    return "Make that line cheaper, or run it less often."
