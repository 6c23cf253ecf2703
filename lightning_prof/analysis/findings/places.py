"""Gives a finding a place that the user can edit, and matches it with those that the user has accepted."""

from collections import defaultdict
from collections.abc import Iterable

from lightning_prof._origins import library_of
from lightning_prof._phases import is_within, top_of
from lightning_prof.report.findings import Finding
from lightning_prof.report.lines import Place, Samples
from lightning_prof.report.schema import Report


def lead_with_the_users_line(finding: Finding, report: Report) -> None:
    """In place of a library's, which the evidence still names. A worker's stack, for one, has no line of the user's."""
    library = None if finding.place is None else library_of(finding.place.file)
    if library is None:
        return
    samples = report.samples or Samples()
    seconds: dict[tuple[bool, Place], float] = defaultdict(float)  # by whether it is in the finding's own phase
    for stack in samples.stacks:
        phase = finding.phase or stack.phase
        caller = _users_call_of(library, samples.frames_of(stack))
        if caller is not None and top_of(stack.phase) == top_of(phase):
            seconds[is_within(stack.phase, phase), caller] += stack.seconds
    if seconds:
        _, finding.place = max(seconds, key=lambda key: (key[0], seconds[key]))


def _users_call_of(library: str, frames: Iterable[Place]) -> Place | None:
    """The last of the user's lines before the stack enters the library."""
    caller = None
    for frame in frames:
        if frame.file and library_of(frame.file) is None:
            caller = frame
        elif frame.file and library_of(frame.file) == library and caller is not None:
            return caller
    return None


def is_accepted(finding: Finding, ignore: Iterable[str]) -> bool:
    """Each entry is a kind, or a `file:line` whose file may be any last part of the path."""
    place = "" if finding.place is None else f"/{finding.place.file}:{finding.place.line}".replace("\\", "/")
    for entry in ignore:
        ending = "/" + entry.replace("\\", "/").removeprefix("./").removeprefix("/")
        if entry == finding.kind or place.endswith(ending):
            return True
    return False
