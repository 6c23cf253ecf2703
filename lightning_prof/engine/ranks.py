"""Brings the ranks' reports to rank 0.

They travel through the process group's key-value store. Unlike a collective, that needs no GPU memory and has a
time limit of our own, so a rank that has died costs a wait and not a hang. No shared disk is needed.
"""

import sys
import time
import zlib
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_prof.analysis.ranks.merge import Parser, Source, at_hand
from lightning_prof.report.schema import Report, to_json
from lightning_prof.report.times import Iterations

WAIT_FOR_RANKS_S = 60.0
_WAIT_FOR_ABSENT_RANKS_S = 2.0  # a rank that has not started its run by the end of rank 0's is likely not profiled


class ReportExchange:
    """It keeps the store from the start, because a script may destroy its process group before the run ends."""

    def __init__(self) -> None:
        self._store: Any = None
        self._run = 0

    def join(self, rank: int) -> None:
        distributed = sys.modules.get("torch.distributed")
        if self._store is None and distributed and distributed.is_available() and distributed.is_initialized():
            self._store = distributed.distributed_c10d._get_default_store()
            self._run = self._store.add(f"lightning_prof/runs/{rank}", 1)

    def gather(self, report: Report) -> dict[int, Source]:
        """On rank 0, the reports that arrive in time, and its own. On other ranks, none."""
        self.join(report.rank)
        if (store := self._store) is None:
            return {}
        if report.rank != 0:
            brief = replace(report, blocks=[], iterations=Iterations(), ranks=[], captures=[], samples=None)
            store.set(f"lightning_prof/{self._run}/{report.rank}", zlib.compress(to_json(brief)))
            return {}
        reports, began = {0: at_hand(report)}, time.monotonic()
        for rank in range(1, report.system.world_size):
            key = f"lightning_prof/{self._run}/{rank}"
            has_joined = store.add(f"lightning_prof/runs/{rank}", 0) >= self._run
            deadline = began + (WAIT_FOR_RANKS_S if has_joined else _WAIT_FOR_ABSENT_RANKS_S)
            while not (arrived := store.check([key])) and time.monotonic() < deadline:
                time.sleep(0.01)
            if arrived:
                reports[rank] = partial(_unpacked, store.get(key), rank)
        return reports


def _unpacked(packed: bytes, rank: int, parse: Parser) -> Report:
    return parse(zlib.decompress(packed), f"rank {rank}'s report")
