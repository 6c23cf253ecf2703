"""The job that this process belongs to: its ranks, and a name on which all of them agree."""

import multiprocessing
import os
import re
import socket
import sys
from typing import NamedTuple


class Ranks(NamedTuple):
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    local_world_size: int = 1


def ranks_of_this_process() -> Ranks:
    """From the process group or, before there is one, from what torchrun sets."""
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        rank, world_size = str(distributed.get_rank()), str(distributed.get_world_size())
    if not (rank.isdecimal() and world_size.isdecimal()):
        return Ranks()
    on_this_node = (os.environ.get(name, "") for name in ("LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE"))
    return Ranks(int(rank), int(rank), int(world_size), int(next(filter(str.isdecimal, on_this_node), world_size)))


def job_name(world_size: int) -> str:
    """It differs between jobs that run at the same time. The ranks work it out alone, since some may never ask."""
    variable, parent = os.environ.get, multiprocessing.parent_process()
    if world_size == 1:
        parts = [socket.gethostname(), str(os.getpid())]
    elif variable("MASTER_PORT"):
        parts = [variable("SLURM_JOB_ID", ""), "port", variable("MASTER_PORT", "")]
        if variable("LOCAL_WORLD_SIZE") == str(world_size):  # each machine may have a job of its own on that port
            parts.insert(0, socket.gethostname())
    elif parent is not None and not variable("SLURM_JOB_ID"):  # as under torch.multiprocessing.spawn
        parts = ["children-of", str(parent.pid)]
    else:
        parts = [variable("SLURM_JOB_ID", ""), "ranks"]
    return re.sub(r"[^\w.-]", "_", "-".join(filter(None, parts)))
