"""Phases as NVTX ranges. NVIDIA's `nvtx` package is used because, unlike `torch.cuda.nvtx`, it needs no GPU."""

from collections.abc import Callable
from importlib.util import find_spec

from lightning_prof._switches import switch
from lightning_prof.recording.recorder import Listener
from lightning_prof.recording.tree import Node

CAPTURE_RANGE = "lightning_prof_capture"


def nvtx_everywhere() -> bool:
    return bool(switch("LIGHTNING_PROF_NVTX") and find_spec("nvtx"))


class NvtxRanges(Listener):
    """Sends a range for each phase, named by its path `without` a prefix, with the step number as payload."""

    job = "sending NVTX ranges"

    def __init__(self, step: Callable[[], int | None] = lambda: None, without: str = "") -> None:
        import nvtx

        self._nvtx = nvtx
        self._step = step
        self._without = without
        self._depth = 0

    def entered(self, node: Node) -> None:
        self._nvtx.push_range(node.path.removeprefix(self._without), payload=self._step())
        self._depth += 1

    def left(self, node: Node) -> None:
        self._pop(1)

    def close(self) -> None:
        self._pop(self._depth)

    def _pop(self, count: int) -> None:
        for _ in range(min(count, self._depth)):
            self._nvtx.pop_range()
            self._depth -= 1
