"""The sentences that name a hotspot, and say what it does."""

from collections import defaultdict

from lightning_prof._phases import is_within
from lightning_prof._units import counted, duration, line_name
from lightning_prof.analysis.account.hotspots import Hotspot
from lightning_prof.report.lines import Samples
from lightning_prof.report.schema import Report
from lightning_prof.report.shares import seconds_in

_WHERE = {"thread": ", on a thread that training waits for", "worker": ", in a loader worker"}


def sentences(*parts: str) -> str:
    """Join those that are not empty."""
    return " ".join(filter(None, parts))


def name_of(hotspot: Hotspot) -> str:
    line = hotspot.line
    name = line_name(line.place.file, line.place.line)
    if line.loop is not None and len({cost.place for cost in hotspot.costs}) > 1:
        name = f"the loop at {line_name(line.loop.file, line.loop.line)}, above all {name}"
    return name + _WHERE.get(line.where, "")


def call_name(call: str) -> str:
    """The sampler writes a method of an unknown object as `.item`."""
    return f"{call[1:]}()" if call.startswith(".") else call


def what_it_does(hotspot: Hotspot | None) -> str:
    """A sentence, which is empty if nothing is known."""
    if hotspot is None:
        return ""
    called = call_name(hotspot.line.call or "")
    if hotspot.line.kind == "arithmetic" and not hotspot.waits:
        return "It computes on tensors."
    if hotspot.is_loop:
        return f"It computes in a Python loop, which calls {called}." if called else "It computes in a Python loop."
    if hotspot.waits is None:
        return f"It calls {called}." if called else ""
    verb = "waits" if hotspot.waits else "computes"
    return f"It {verb} in {called}." if called else f"It {verb}."


def blame(hotspot: Hotspot | None, seconds: float) -> str:
    """Sentences to follow a cost of `seconds`. They are empty with no hotspot."""
    if hotspot is None:
        return ""
    return sentences(f"{min(hotspot.seconds / seconds, 1):.0%} of that is {name_of(hotspot)}.", what_it_does(hotspot))


def library_behind(report: Report, path: str) -> str:
    """A sentence for a phase with no line to blame: the library call that most of it goes to, if there is one."""
    samples = report.samples or Samples()
    seconds: dict[str, float] = defaultdict(float)
    for stack in samples.stacks:
        if is_within(stack.phase, path):
            frames = samples.frames_of(stack)
            seconds[frames[-1].function if frames else ""] += stack.seconds
    call = max(seconds, key=seconds.__getitem__, default="")
    if "." in call and seconds[call] > max(sum(seconds.values()) / 2, seconds_in(report.phases, path) / 3):
        return f"Most of that is inside {call}."
    return ""


def an_estimate(is_one: bool) -> str:
    return "That is an estimate." if is_one else ""


def is_run_by_transformers(report: Report) -> bool:
    """Whether its Trainer, or one that is built on it, runs the loop. Advice then names its arguments."""
    frames = (report.samples or Samples()).frames
    return any(frame.file.replace("\\", "/").endswith("/transformers/trainer.py") for frame in frames)


def calls_of(report: Report, path: str) -> int:
    return max(report.phases[path].calls, 1) if path in report.phases else 1


def each_call(report: Report, path: str, noun: str) -> str:
    """Such as `4 saves of 1.20 s`. It is over the whole run, as in the table, where warm-up's calls are not apart."""
    calls = calls_of(report, path)
    return f"{counted(calls, noun)} of {duration(report.phases[path].seconds / calls)}"


def one_epoch(report: Report) -> str:
    """A capture's window on the run's second epoch, if it has one."""
    if report.iterations.epochs is not None:
        return "epoch=1" if report.iterations.epochs > 1 else "epoch=0"
    blocks = report.iterations.blocks
    epoch = blocks[0].last - blocks[0].count + 1 if blocks else 0
    if report.iterations.count > 1:
        epoch += 1
    return f"epoch={epoch}"
