"""Keeps an earlier run's report from passing for that of a script which never gets as far as training."""

import os
import time

from lightning_prof._storage import Folder
from lightning_prof.engine import history
from lightning_prof.engine.folders.archive import archive, has_run, restore
from lightning_prof.engine.folders.ownership import FolderLock
from lightning_prof.engine.job import ranks_of_this_process

_STEM = "report"


class StartUp:
    """The report's folder, from a script's first line until a run claims one.

    A script can be killed at any moment, so the earlier report moves aside at once. It comes back if the script turns
    out to train elsewhere, or not at all.
    """

    def __init__(self, script: str, dirpath: str | None) -> None:
        self._script, self._began_at = os.path.basename(script), time.time()
        self._location, self._is_chosen = dirpath or os.path.abspath("profile"), dirpath is not None
        self._reports_before = history.of_this_process.reports
        self._moved_to: str | None = None

    def set_earlier_run_aside(self) -> None:
        if "://" in self._location or ranks_of_this_process().rank != 0:  # fsspec would load before the script
            return
        folder = Folder(self._location)
        if has_run(folder, _STEM):
            with FolderLock(folder, _STEM).looking() as is_free:
                if is_free:
                    self._moved_to = archive(folder, _STEM)

    def bring_earlier_run_back(self) -> None:
        moved_to, self._moved_to = self._moved_to, None
        if moved_to is not None:
            folder = Folder(self._location)
            with FolderLock(folder, _STEM).looking() as is_free:
                if is_free:
                    restore(folder, _STEM, moved_to)

    def end(self, error: BaseException | None) -> None:
        """The script is over."""
        if isinstance(error, SystemExit) and not error.code:
            error = None
        if error is None or history.of_this_process.reports > self._reports_before:
            self.bring_earlier_run_back()
            return
        # They load only now, so that the script starts as it would without us.
        from lightning_prof.engine.endings import save_early_failure
        from lightning_prof.report.system import System

        folder, ranks = Folder(self._location), ranks_of_this_process()
        # A script with a Trainer has another default folder, so none is made here for it.
        is_expected = self._is_chosen or has_run(folder, _STEM) or folder.is_folder("previous")
        if is_expected:
            system = System(world_size=ranks.world_size, script=self._script)
            save_early_failure(self._location, "fit", ranks, system, error, self._began_at)
