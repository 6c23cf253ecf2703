"""Brings the ranks' reports to rank 0.

They travel through the process group's key-value store. Unlike a collective, that needs no GPU memory and has a
time limit of our own, so a rank that has died costs a wait and not a hang. No shared disk is needed.
"""

import time
import zlib
from dataclasses import replace

import torch.distributed as distributed

from lightning_prof.analysis.loading import parse_report
from lightning_prof.report.schema import Report, to_json

WAIT_FOR_RANKS_S = 60.0


def gather_reports(report: Report, run_id: str) -> list[Report]:
    """On rank 0, the reports that arrive in time, its own first. On other ranks, none."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return []
    store = distributed.distributed_c10d._get_default_store()
    if report.rank != 0:
        brief = replace(report, blocks=[], iterations=replace(report.iterations, blocks=[]), ranks=[], captures=[])
        store.set(f"lightning_prof/{run_id}/{report.rank}", zlib.compress(to_json(brief)))  # type: ignore[arg-type]
        return []
    reports = [report]
    deadline = time.monotonic() + WAIT_FOR_RANKS_S
    for rank in range(1, report.system.world_size):
        key = f"lightning_prof/{run_id}/{rank}"
        while not (arrived := store.check([key])) and time.monotonic() < deadline:
            time.sleep(0.01)
        if arrived:
            reports.append(parse_report(zlib.decompress(store.get(key)), f"rank {rank}'s report"))
    return reports
