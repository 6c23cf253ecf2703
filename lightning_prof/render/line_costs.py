"""The costliest lines, with the time of backward given to the forward lines that caused it."""

from dataclasses import dataclass

from lightning_prof._phases import STAGE_PHASE, is_in_a_pass, is_within
from lightning_prof.report.lines import Line
from lightning_prof.report.schema import Report
from lightning_prof.report.shares import steady_lines


@dataclass
class LineCost:
    line: Line
    seconds: float
    backward_s: float | None = None  # the part of `seconds`, where the record of the operators gives it

    @property
    def forward_s(self) -> float | None:
        return None if self.backward_s is None else self.seconds - self.backward_s


def line_costs(report: Report) -> list[LineCost]:
    """Costliest first. With no record of the operators, they are the sampler's lines as they are."""
    lines, operators = steady_lines(report), report.operators
    if operators is None or not any(line.place for line in operators.lines):
        return [LineCost(line, line.seconds) for line in lines]
    costs = []
    for line in lines:
        is_replaced = is_within(line.phase, "gradient/backward") or operators.is_estimate
        if not (is_replaced and line.kind == "arithmetic" and is_in_a_pass(line.phase, report.stage)):
            costs.append(LineCost(line, line.seconds))
    in_forward = {cost.line.place: cost for cost in reversed(costs) if _is_in_forward(cost.line, report)}
    for recorded in operators.lines:
        if recorded.place is None:
            continue
        cost = in_forward.get(recorded.place)
        if cost is None:  # the sampler has never seen it
            phase = f"{STAGE_PHASE[report.stage]}/forward"
            line = Line(recorded.place, phase, call=recorded.operator, source=recorded.source, kind="arithmetic")
            cost = LineCost(line, recorded.forward_s)
            costs.append(cost)
        cost.backward_s = recorded.backward_s
        cost.seconds += recorded.backward_s
    return sorted(costs, key=lambda cost: -cost.seconds)


def _is_in_forward(line: Line, report: Report) -> bool:
    is_in_backward = is_within(line.phase, "gradient/backward")
    return is_in_a_pass(line.phase, report.stage) and not is_in_backward and line.kind != "garbage"
