"""Code under `torch.compile` that is compiled again and again, or that is not compiled after all."""

import re
from collections.abc import Iterator

from lightning_prof._origins import library_of
from lightning_prof._units import counted, duration, line_name
from lightning_prof.analysis import thresholds
from lightning_prof.analysis.account.arithmetic import arithmetic, claim_part, take_part_of
from lightning_prof.analysis.account.costs import Account, Costs
from lightning_prof.analysis.account.hotspots import hotspot_of
from lightning_prof.analysis.findings.gpu import launch_costs
from lightning_prof.analysis.findings.wording import sentences
from lightning_prof.report.clues import Clues
from lightning_prof.report.compilation import Compile, EagerFunction, GraphBreak
from lightning_prof.report.findings import Finding
from lightning_prof.report.lines import Place

_FIXED_VALUES = (
    "Keep shapes and Python values fixed (pad to a few sizes, drop_last=True, pass changing numbers as tensors), or "
    "compile with dynamic=True."
)
# The first pattern that is found in Dynamo's reason gives the advice.
_ADVICE_ON_BREAKS = {
    r"branch|jump": (
        "That line branches on a tensor's value. Use torch.where or torch.cond, or move the check out of the compiled "
        "code."
    ),
    r"item|tolist|[Dd]ata.dependent|[Dd]ynamic shape": (
        "That line needs a tensor's value. Keep it as a tensor of a fixed shape, or move the line out of the compiled "
        "code."
    ),
    r"disable": "That line calls a function that is kept from the compiler. Compile the parts inside it too.",
    r"": "Move that line out of the compiled code, or write it with torch's own operations.",
}


def recompile(account: Account) -> Iterator[Finding]:
    report, costs = account.report, account.unclaimed().caused_by("compile")
    if not account.matters(costs.seconds):
        return
    worst = max(report.recompiles, key=lambda entry: entry.seconds)
    times = counted(sum(entry.count for entry in report.recompiles), "time")
    evidence = (
        f"torch.compile recompiled {times} after warm-up, for {account.in_words(costs.seconds)}; most of it in "
        f"{worst.function}"
    )
    reason = (worst.reason or "").partition("  #")[0].strip()  # an older report has the guard's line after it
    evidence += f", because: {reason}." if reason else "."
    advice = f"{_advice_on_a_guard(reason)} TORCH_LOGS=recompiles shows each cause."
    place, hotspot = worst.place or _definition_of(worst.function), hotspot_of(costs)
    if hotspot is not None and place is not None and library_of(place.file) is not None:
        place = hotspot.place
    finding = Finding("recompile", costs.largest_phase(), evidence=evidence, advice=advice, place=place)
    yield account.claim(costs, finding)


def _advice_on_a_guard(reason: str) -> str:
    if "['lr']" in reason:
        return "Give the optimizer its learning rate as a tensor, as in lr=torch.tensor(1e-3)."
    if re.search(r"== ['\"]", reason):
        return "That text changes. Read it outside the compiled code, and pass in what depends on it as a tensor."
    return _FIXED_VALUES


def _definition_of(function: str) -> Place | None:
    """From a recompilation's `name (file:line)`."""
    found = re.fullmatch(r"(.*?) \((.*):(\d+)\)", function)
    if found is None:
        return None
    return Place(found[2], int(found[3]), found[1])


def graph_break(account: Account) -> Iterator[Finding]:
    compiled, clues = account.report.compile, Clues.of(account.report)
    if compiled is None or not (compiled.graph_breaks or compiled.eager_functions) or clues.uncompiled_s <= 0:
        return
    share = clues.uncompiled_s / (clues.uncompiled_s + clues.in_graphs_s)
    forward = account.report.phases.get("gradient/forward")
    # A break may be harmless, but nobody means a function to be compiled again and again and then run eagerly.
    has_hit_limit = any(function.hit_limit for function in compiled.eager_functions)
    if forward is None or (share < thresholds.MUCH_UNCOMPILED and not has_hit_limit):
        return
    # What is not compiled in forward is not in backward either.
    costs = Costs(arithmetic(account) + launch_costs(account))
    seconds = costs.seconds * clues.uncompiled_s / max(forward.total_s, clues.uncompiled_s)
    in_vain_s = sum(function.seconds for function in compiled.eager_functions if function.hit_limit)
    if not account.takes(seconds, thresholds.LEAST_SHARE) or not account.matters(seconds + in_vain_s):
        return
    if clues.uncompiled_s < thresholds.LEAST_SECONDS_PER_CALL * account.steps and not compiled.eager_functions:
        return  # so much goes into entering any compiled function
    eager, cause = _likeliest_cause(compiled)
    evidence = (
        f"{share:.0%} of the time in the code that was given to torch.compile is outside its graphs. With its backward "
        f"pass, that is about {account.in_words(seconds)}."
    )
    advice = []
    if cause is not None:
        where = "" if cause.place is None else f" at {line_name(cause.place.file, cause.place.line)}"
        others = len(compiled.graph_breaks) - 1
        more = f", and at {counted(others, 'other line')}" if others else ""
        evidence += f" The graph breaks{where} ({cause.reason.rstrip('.')}){more}."
        advice.append(next(text for pattern, text in _ADVICE_ON_BREAKS.items() if re.search(pattern, cause.reason)))
        advice.append("fullgraph=True then makes any other break an error.")
    if eager is not None and eager.hit_limit:
        evidence += (
            f" {eager.place.function} was compiled until Dynamo's limit, for {duration(eager.seconds)}, and now runs "
            f"eagerly. The last guard that failed was: {eager.reason}."
        )
        advice.append("" if cause is not None else _advice_on_a_guard(eager.reason))
    elif eager is not None:
        evidence += f" Dynamo has given up on all of {eager.place.function}, which runs eagerly."
    place = None if cause is None else cause.place
    if place is None and eager is not None:  # as in `recompile`, so that the two become one finding
        guards = (entry.place for entry in account.report.recompiles if _definition_of(entry.function) == eager.place)
        place = next(guards, None) or eager.place
    finding = Finding("graph_break", "gradient/forward", evidence=evidence, place=place)
    finding.advice = sentences(*advice) or "TORCH_LOGS=graph_breaks shows why."
    gain_s = thresholds.GAIN_OF_COMPILING * seconds
    yield claim_part(account, take_part_of(account, costs, gain_s, ("precision", "padding")), finding, gain_s)


def _likeliest_cause(compiled: Compile) -> tuple[EagerFunction | None, GraphBreak | None]:
    """A function that runs eagerly costs more than a break does, so its own break comes first."""
    eager = max(compiled.eager_functions, key=lambda function: function.hit_limit, default=None)
    if eager is None:
        return None, compiled.graph_breaks[0]
    for found in compiled.graph_breaks:
        if found.place is not None and (found.place.file, found.place.function) == _name_of(eager.place):
            return eager, found
    return eager, None if eager.hit_limit else next(iter(compiled.graph_breaks), None)


def _name_of(function: Place) -> tuple[str, str]:
    return function.file, function.function
