"""Where a run's files go, and how its report is saved and shown."""

import os
import re
import uuid

from lightning.pytorch import Trainer

from lightning_prof._errors import Guard
from lightning_prof._storage import Folder
from lightning_prof.analysis.merge import merge_ranks
from lightning_prof.callbacks.ranks import gather_reports
from lightning_prof.render.console import print_report
from lightning_prof.report.schema import MAX_ARTIFACTS, Report, report_stem, to_json
from lightning_prof.report.sections import Artifact


def default_dirpath(trainer: Trainer) -> str:
    """`profile`, beside ModelCheckpoint's default `checkpoints`."""
    if not trainer.loggers:
        return os.path.join(trainer.default_root_dir, "profile")
    logger = trainer.loggers[0]
    root = trainer.default_root_dir if logger.save_dir is None else logger.save_dir
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    return os.path.join(root, str(logger.name), version, "profile")


class Output:
    def __init__(self, trainer: Trainer, stage: str, dirpath: str | None, guard: Guard) -> None:
        self._trainer = trainer
        self._stage = stage
        self._guard = guard
        self._several_ranks = trainer.world_size > 1
        self._own_name = f"{report_stem(stage, trainer.global_rank if self._several_ranks else None)}.json"
        self._saved_as: str | None = None
        self._created = False
        self.artifacts: list[Artifact] = []
        self.location = dirpath or os.path.join(trainer.default_root_dir, "profile")
        if dirpath is None and trainer.is_global_zero:
            guard.call("finding the logger's folder", lambda: setattr(self, "location", default_dirpath(trainer)))
        # Only rank 0's logger knows the run's version.
        self.location, self._run_id = trainer.strategy.broadcast((self.location, uuid.uuid4().hex))
        if "://" not in self.location:
            self.location = os.path.abspath(os.path.expanduser(self.location))  # the run may change directory
        self._job = f"writing to {self.location}"

    @property
    def folder(self) -> Folder:
        return Folder(self.location)

    def make_room(self, together: bool) -> None:
        """Move an earlier run's files away. `together` says that every rank is making this call."""
        trainer = self._trainer
        if trainer.is_global_zero and (together or not self._several_ranks):
            self._guard.call(self._job, self._move_earlier_run)
        if together and self._several_ranks:
            trainer.strategy.barrier()
            if trainer.local_rank == 0 and not trainer.is_global_zero:  # finds files only on a disk of its own
                self._guard.call(self._job, self._move_earlier_run)

    def _move_earlier_run(self) -> None:
        folder = self.folder
        folder.create()
        self._created = folder.is_local
        pattern = rf"{report_stem(self._stage)}((-rank\d+)?\.json|\.html|-files)"
        if earlier := [name for name in folder.names() if re.fullmatch(pattern, name)]:
            number = 1 + max((int(name) for name in folder.names("previous") if name.isdecimal()), default=0)
            for name in earlier:
                folder.move(name, f"previous/{number}/{name}")

    def write(self, name: str, content: bytes) -> bool:
        return self._guard.call(self._job, self._write, name, content)

    def _write(self, name: str, content: bytes) -> None:
        folder = self.folder
        removed = self._created and not folder.is_folder()
        folder.write(name, content)
        if removed:
            self._guard.warn(self._job, f"{self.location} was removed during the run, and has been made again.")

    def add_artifact(self, kind: str, name: str, content: bytes) -> None:
        path = f"{report_stem(self._stage)}-files/{name}"
        if self.write(path, content) and len(self.artifacts) < MAX_ARTIFACTS:
            self.artifacts.append(Artifact(kind, path))

    def save(self, report: Report) -> None:
        if self.write(self._own_name, to_json(report)):
            self._saved_as = self._own_name

    def save_final(self, report: Report, together: bool) -> Report:
        """Save this rank's report. If every rank is making this call, rank 0 merges theirs and returns the result."""
        self.save(report)
        if self._several_ranks and together:
            gathered: list[Report] = []
            self._guard.call(
                "merging the ranks' reports", lambda: gathered.extend(gather_reports(report, self._run_id))
            )
            if gathered:
                report = merge_ranks(gathered)
                if self.write(name := f"{report_stem(self._stage)}.json", to_json(report)):
                    self._saved_as = name
        if self._trainer.is_global_zero and self._saved_as:
            self._guard.call("making report.html", self._save_page, report)
        return report

    def _save_page(self, report: Report) -> None:
        from lightning_prof.render.html import html_page  # matplotlib loads only now

        self.write(f"{report_stem(self._stage)}.html", html_page(report))

    def show(self, report: Report) -> None:
        print_report(report, self._saved_as and self.folder.locate(self._saved_as))
