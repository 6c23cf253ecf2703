"""The Report's sections on traces, call graphs and their files."""

from dataclasses import dataclass, field

from lightning_prof.report.lines import Place


@dataclass
class Artifact:
    """A file that the run saved beside its report."""

    kind: str
    """`trace`, `flamegraph`, `callgraph` or `snapshot`."""
    path: str
    """The file's path, relative to the report's folder."""


@dataclass
class Cost:
    """An operator's or a function's time in a capture window."""

    name: str
    """The name of the operator or the function."""
    calls: int = 0
    """How many times it was called."""
    self_s: float = 0.0
    """Its host time, without the calls that it makes."""
    total_s: float = 0.0
    """Its host time, with the calls that it makes."""
    device_s: float | None = None
    """The time of the kernels that it launched. It is null if no kernels were recorded."""
    flops: float | None = None
    """torch's estimate of its FLOPs, with `with_flops=True`."""

    @property
    def seconds(self) -> float:
        """Its self time on the host or its kernels' time, whichever is longer."""
        return max(self.self_s, self.device_s or 0.0)


@dataclass
class Layer:
    """A module's cost in one step, including the modules inside it."""

    name: str
    """The module's path in the model."""
    type: str = ""
    """The name of its class."""
    forward_s: float = 0.0
    """The time of its forward pass: kernel time on a GPU, and host time otherwise."""
    backward_s: float = 0.0
    """The same for its backward pass. The second forward pass of activation checkpointing counts here."""
    parameters: int = 0
    """How many weights it has."""
    flops: float = 0.0
    """The FLOPs of its forward pass, in matrix products, convolutions, attention and recurrent layers."""
    activation_bytes: int = 0
    """The size of the new tensors that it and its parts return. Autograd may keep more or fewer."""


@dataclass
class Gap:
    """The GPU's idle time in a trace, while the host was in one phase."""

    phase: str
    """The phase that the host was in."""
    idle_s: float = 0.0
    """All of the idle time. Whatever the next four fields leave over came after a sync."""
    queued_s: float = 0.0
    """The part in which the next work had already been launched."""
    launching_s: float = 0.0
    """The part spent in short waits for the next launch."""
    host_work_s: float = 0.0
    """The part spent in waits of a millisecond or more for the next launch."""
    runtime_s: float = 0.0
    """The part in which the host was in a slow call to CUDA or HIP, such as an allocation."""
    activities: dict[str, float] = field(default_factory=dict)
    """The idle seconds by what the host was doing, for the costliest activities."""
    place: Place | None = None
    """Where the host was in the code. It needs a trace made with `with_stack=True`."""


@dataclass
class Sync:
    """The host's waits for the GPU, in one operator that was called from one place."""

    name: str
    """The operator that waited."""
    phase: str = "other"
    """The phase in which it was called."""
    mark: str | None = None
    """The `record_function` range around it, if there is one."""
    place: Place | None = None
    """Where it was called. It needs a trace made with `with_stack=True`."""
    calls: int = 0
    """How many times it waited."""
    host_s: float = 0.0
    """How long the host waited in all."""
    idle_during_s: float = 0.0
    """The GPU's idle time during the waits. Only long gaps count, since even a busy GPU has short ones."""
    idle_after_s: float = 0.0
    """The GPU's idle time just after the waits."""
    is_transfer: bool = False
    """Whether the waits were for a large copy to the GPU."""


@dataclass
class Copies:
    """A trace's memory copies of one direction and one kind of memory."""

    name: str
    """The trace's name for this kind of copy."""
    calls: int = 0
    """How many copies were made."""
    bytes: int | None = None
    """Their total size. It is null if the trace does not give it."""
    device_s: float = 0.0
    """The time that they took on the GPU."""
    host_s: float = 0.0
    """The time that the host spent in the calls that made them."""


@dataclass
class Kernel:
    """One GPU kernel's time in a trace."""

    name: str
    """The kernel's name."""
    calls: int = 0
    """How many times it ran."""
    device_s: float = 0.0
    """Its total time on the GPU."""


@dataclass
class Gpu:
    """What the GPU did during a trace."""

    span_s: float = 0.0
    """The time from the start of the first kernel or copy to the end of the last."""
    idle_share: float = 0.0
    """The share of `span_s` in which no kernel, copy or memset ran on any device, from 0 to 1."""
    communication_s: float = 0.0
    """The time in which a collective's kernel ran."""
    exposed_communication_s: float = 0.0
    """The part of `communication_s` in which no other kernel ran."""
    exposed_transfer_s: float = 0.0
    """The time in which a copy to the GPU ran and no kernel did."""
    graph_launches: int = 0
    """How many times a CUDA graph was replayed. A trace can miss the kernels of a graph."""
    idle_by_device: dict[str, float] = field(default_factory=dict)
    """The idle share of each device, from 0 to 1."""
    device_s_by_phase: dict[str, float] = field(default_factory=dict)
    """Kernel time, by the phase that launched it."""
    gaps: list[Gap] = field(default_factory=list)
    """The idle time, by the phase that the host was in."""
    syncs: list[Sync] = field(default_factory=list)
    """The host's waits for the GPU."""
    copies: list[Copies] = field(default_factory=list)
    """The memory copies, by kind."""
    kernels: list[Kernel] = field(default_factory=list)
    """The costliest kernels."""


@dataclass
class Capture:
    """What was recorded in one capture window."""

    tool: str
    """The callback that recorded it: `TraceCapture`, `NVTXWindow` or `CallGraph`."""
    first_step: int | None = None
    """The number of the window's first step."""
    logger_step: int | None = None
    """The number that the loggers give to that step."""
    steps: int = 0
    """How many steps the window held."""
    optimizer_steps: int | None = None
    """How many optimizer steps it held."""
    epoch: int | None = None
    """The epoch that was asked for. It is null for a window that was given in steps."""
    operators: dict[str, list[Cost]] = field(default_factory=dict)
    """A trace's costliest operators, by phase."""
    functions: list[Cost] = field(default_factory=list)
    """A call graph's costliest functions, by cumulative time."""
    gpu: Gpu | None = None
    """What the GPU did. It is null unless this is a trace of a GPU."""
    layers: list[Layer] = field(default_factory=list)
    """Each module's cost, with `layers=True`."""
