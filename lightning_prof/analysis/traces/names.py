"""What the names in a trace mean."""

import re
import sys

from lightning_prof._origins import FOUNDATIONS
from lightning_prof._phases import TOP_LEVEL
from lightning_prof.analysis.operators.names import ENGINE
from lightning_prof.report.lines import Place

LAYER = "layer: "  # begins the range that `TraceCapture(layers=True)` puts around a module's call
NO_OPERATOR = "outside any operator"
STEP = re.compile(r"^ProfilerStep#")
OUR_PHASE = re.compile(rf"^({'|'.join(TOP_LEVEL)})(/|$)")
ONLY_OURS = re.compile(r"^(gradient|validation|test|predict)/(data|forward|backward)$")

NODE = re.compile(f"^{ENGINE}")
BACKWARD = re.compile(rf"^{ENGINE}|^torch::autograd::|^\w+Backward\d*$")  # before 1.10, torch recorded only the latter
LIBRARY_OPERATOR = re.compile(r"^(?!autograd::)\w+::")

# Inference engines and torch's symmetric memory have collective kernels of their own.
COLLECTIVE = re.compile(
    r"nccl|rccl|msccl|nvshmem|all_?(reduce|gather|to_?all)|reduce_?scatter|cross_device_reduce", re.IGNORECASE
)
GRAPH_REPLAY = "the replay of a CUDA graph"
RUNTIME_CALL = re.compile(r"(cuda|hip|cu)[A-Z]")
ALLOCATION = re.compile(r"(cuda|hip|cu)\w*(Malloc|Alloc|Free|MemMap|MemUnmap|MemCreate|MemRelease)")
GRAPH_LAUNCH = re.compile(r"GraphLaunch")
UPLOAD = re.compile(r"HtoD|HostToDevice")
PAGEABLE = re.compile(r"Pageable")
SYNC = re.compile(r"^(cuda|hip|cu)(\w+Synchronize|Memcpy(WithStream|2D|[HD]to[HD])?)(_v\d+|_pt[sd][sz])?$")

# What torch, Lightning and people call the parts of a step. The first that matches counts.
_FOREIGN_PHASES = {
    "gradient/data": r"^enumerate\(DataLoader\)|\.train_dataloader_next$|^\W*data[ _]?load(er|ing)?\W*$",
    "gradient/transfer": r"\]\w+\.batch_to_device$",
    "gradient/forward": r"\]\w+\.training_step$|^\W*forward([ _]pass)?\W*$",
    "gradient/backward": r"\]\w+\.backward$|^\W*backward([ _]pass)?\W*$",
    "gradient/zero_grad": r"^Optimizer\.zero_grad#|^\W*zero_grad\W*$",
    "gradient/clip": r"\]\w+\.configure_gradient_clipping$",
    "gradient/optimizer": r"^Optimizer\.step#|\]\w+\.optimizer_step$|^\W*optimizer([ _.]step)?\W*$",
    "validation/data": r"\]\.val_next$",
    "validation/forward": r"\]\w+\.validation_step$",
    "test/data": r"\]\.test_next$",
    "test/forward": r"\]\w+\.test_step$",
    "predict/data": r"\]\.predict_next$",
    "predict/forward": r"\]\w+\.predict_step$",
    "checkpoint": r"\]save_checkpoint$",
    "hooks": r"\[Callback\]",
}
_FOREIGN_PATTERNS = {path: re.compile(pattern, re.IGNORECASE) for path, pattern in _FOREIGN_PHASES.items()}
_FRAME = re.compile(r"(.+\.py)\((\d{1,9})\): (.*)", re.DOTALL)
_LIBRARY_FOLDER = re.compile(r"^.*(-packages|/lib/python[\d.]+)/")


def foreign_phase(name: str) -> str | None:
    """The phase that a range stands for, in a trace that is not ours."""
    for path, pattern in _FOREIGN_PATTERNS.items():
        if pattern.search(name):
            return path
    return None


def users_place(frame: str) -> Place | None:
    """None for a frame of Python, torch or their like. torch gives a function's first line, not the running one."""
    match = _FRAME.fullmatch(frame)
    if match is None:
        return None
    # torch cuts the folders of `sys.path` off a file's name, though not on every system.
    package = re.split(r"[/.]", _LIBRARY_FOLDER.sub("", match[1]), maxsplit=1)[0]
    return (
        None
        if package in FOUNDATIONS or package in sys.stdlib_module_names
        else Place(match[1], int(match[2]), match[3])
    )
