"""Looks after the report's folder between a Trainer's call and the callbacks' `setup`, when there is no run yet."""

import time
from collections.abc import Sequence
from typing import Any

from lightning_prof._errors import Guard
from lightning_prof.engine import run as engine
from lightning_prof.engine.config import Options, first_given
from lightning_prof.engine.endings import save_early_failure
from lightning_prof.engine.folder import set_aside
from lightning_prof.engine.standby import Standby
from lightning_prof.loops.trainer.loop import TrainerLoop
from lightning_prof.report.schema import report_stem
from lightning_prof.report.system import System


def set_earlier_run_aside(trainer: Any, callbacks: Sequence[Options], guard: Guard) -> None:
    """`prepare_data` and a DataModule's `setup` come before the run, and memory may run out in them."""
    dirpath = first_given(callbacks, "dirpath")
    if trainer.global_rank == 0 and (dirpath or not trainer.loggers):  # a logger's folder is new for each run
        loop = TrainerLoop(trainer)
        set_aside(loop.own_folder(dirpath, guard), report_stem(loop.stage))


def fail_before_setup(trainer: Any, callbacks: Sequence[Options], standby: Standby, error: BaseException) -> None:
    """Save the report of a call that failed in `prepare_data` or in a DataModule's `setup`."""
    loop, dirpath = TrainerLoop(trainer), first_given(callbacks, "dirpath")
    if dirpath is None and loop.ranks.rank != 0:
        return  # only rank 0 knows the folder, and it cannot be asked any more
    system = System(world_size=loop.ranks.world_size, module=type(trainer.lightning_module).__name__)
    began_at = time.time() - (engine.clock() - standby.began)
    save_early_failure(loop.own_folder(dirpath, standby.guard), loop.stage, loop.ranks, system, error, began_at)
