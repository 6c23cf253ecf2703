"""Has the time in torch's collectives filed under `rank_wait`, for the length of a run."""

from contextlib import ExitStack
from dataclasses import dataclass, field

from lightning_prof._errors import Guard
from lightning_prof.collectors.base import Collector
from lightning_prof.hooks.distributed import COLLECTIVE_HOOKS
from lightning_prof.hooks.installer import installed


@dataclass
class RankWaits(Collector):
    job = "timing collectives"

    guard: Guard
    _hooks: ExitStack = field(default_factory=ExitStack)

    def start(self) -> None:
        self._hooks.enter_context(installed(COLLECTIVE_HOOKS, self.guard))

    def stop(self, error: BaseException | None) -> None:
        self._hooks.close()
