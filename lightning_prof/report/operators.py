"""The Report's section on what torch does inside a step, from the record of one step's operators."""

from dataclasses import dataclass, field

from lightning_prof.report.lines import Place


@dataclass
class OperatorLine:
    """A line of the forward pass, with the time of its operators and of their backward pass."""

    place: Place | None = None
    """The line. It is null for the operators whose line is not known."""
    source: str | None = None
    """The text of the line."""
    operator: str = ""
    """Its costliest operator, such as `aten::linear`."""
    shapes: list[list[int]] = field(default_factory=list)
    """The shapes of the tensors that this operator takes."""
    forward_s: float = 0.0
    """The time of its operators, over all timed steps."""
    backward_s: float = 0.0
    """The time of their backward pass. The second forward pass of activation checkpointing counts here."""
    product_s: float = 0.0
    """The part of both that is in matrix products, convolutions, attention and recurrent layers."""


@dataclass
class SlowOperator:
    """An operator whose cost is out of proportion to what it does for the model."""

    cause: str
    """What is wasteful, such as `dense_gradient`, `many_slices` or `attention`."""
    operator: str = ""
    """The operator's name."""
    place: Place | None = None
    """The line that calls it."""
    shape: list[int] = field(default_factory=list)
    """The shape of the large tensor that the time goes to."""
    calls: int = 1
    """How many times the line calls it in a step."""
    forward_s: float = 0.0
    """The avoidable time in the forward pass, over all timed steps."""
    backward_s: float = 0.0
    """The same in the backward pass."""


@dataclass
class Operators:
    """One step's operators, with their times scaled to all the timed steps."""

    step: int | None = None
    """The step that was recorded."""
    count: int = 0
    """How many operators it ran, including those inside others."""
    is_estimate: bool = False
    """Whether the times are the device's time shared out by FLOPs and bytes, as they are on an accelerator."""
    total_s: float = 0.0
    """The time of all operators of the forward and backward passes."""
    product_s: dict[str, float] = field(default_factory=dict)
    """The time of matrix products, convolutions, attention and recurrent layers, by type, such as `float32`."""
    lines: list[OperatorLine] = field(default_factory=list)
    """The costliest lines, costliest first."""
    slow: list[SlowOperator] = field(default_factory=list)
    """The operators whose cost is out of proportion, however small it is."""
