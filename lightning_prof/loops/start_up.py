"""Keeps an earlier run's report from passing for that of a script which never gets as far as training."""

import os
import time

from lightning_prof._imports import own_imports
from lightning_prof.engine import history
from lightning_prof.engine.folder import bring_back, set_aside
from lightning_prof.engine.job import ranks_of_this_process
from lightning_prof.report.schema import report_stem
from lightning_prof.report.system import System

_STEM = report_stem("fit")


class StartUp:
    """What becomes of the report's folder if no run claims it.

    The earlier report moves aside at the script's first line. It comes back if the script has trained elsewhere, or
    not at all.
    """

    def __init__(self, script: str, dirpath: str | None) -> None:
        self._script, self._began_at = os.path.basename(script), time.time()
        self._location = dirpath or os.path.abspath("profile")
        self._reports_before = history.of_this_process.reports
        self._moved_to: str | None = None

    def set_earlier_run_aside(self) -> None:
        if ranks_of_this_process().rank == 0:
            self._moved_to = set_aside(self._location, _STEM)

    def end(self, error: BaseException | None) -> None:
        """The script is over."""
        if isinstance(error, SystemExit) and not error.code:
            error = None
        if error is None or history.of_this_process.reports > self._reports_before:
            if self._moved_to is not None:
                bring_back(self._location, _STEM, self._moved_to)
            return
        # It loads only now, so that the script starts as it would without us.
        with own_imports():
            from lightning_prof.engine.endings import save_early_failure

        ranks = ranks_of_this_process()
        system = System(world_size=ranks.world_size, script=self._script)
        save_early_failure(self._location, "fit", ranks, system, error, self._began_at)
