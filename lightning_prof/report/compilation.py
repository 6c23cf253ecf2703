"""The Report's sections on `torch.compile`, from Dynamo's own records."""

from dataclasses import dataclass, field

from lightning_prof.report.lines import Place


@dataclass
class GraphBreak:
    """A line at which Dynamo could not go on with a graph."""

    place: Place | None = None
    """The user's line, if Dynamo's record has one."""
    reason: str = ""
    """Dynamo's reason."""


@dataclass
class EagerFunction:
    """A function that Dynamo gave up compiling, and that runs eagerly after all."""

    place: Place
    """The function, with its first line."""
    reason: str = ""
    """Dynamo's reason."""
    hit_limit: bool = False
    """Whether it was compiled again so often that it reached Dynamo's limit."""
    seconds: float = 0.0
    """The time that went into compiling it."""


@dataclass
class Compile:
    """What `torch.compile` did in this run."""

    seconds: float = 0.0
    """The time spent compiling, warm-up included."""
    graphs: int = 0
    """How many graphs were compiled."""
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    """The graph breaks, one for each line."""
    eager_functions: list[EagerFunction] = field(default_factory=list)
    """The functions that run eagerly after all."""


@dataclass
class Recompile:
    """A function that `torch.compile` compiled again after warm-up."""

    function: str
    """The function's name."""
    count: int = 1
    """How many times it was compiled again."""
    seconds: float = 0.0
    """The total time of those compilations."""
    reason: str | None = None
    """The guard that failed."""
    place: Place | None = None
    """The line that this guard is for, where Dynamo names one."""
