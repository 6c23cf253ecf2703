"""Hands the final report to each of the loop's W&B runs. It never finishes a run."""

import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lightning_prof._secrets import masked
from lightning_prof._switches import switch
from lightning_prof.collectors.base import Collector
from lightning_prof.collectors.system import SystemFacts
from lightning_prof.engine.config import Config
from lightning_prof.engine.loop import Logger
from lightning_prof.engine.output import Output
from lightning_prof.engine.wandb_rows import open_wandb_rows
from lightning_prof.recording.timeline import Timeline
from lightning_prof.render.wandb import content as wandb_content
from lightning_prof.report.schema import Report, report_stem


@dataclass
class WandbPublisher(Collector):
    job = "sending the report to W&B"

    loggers: Callable[[], Sequence[Logger]]
    config: Config
    facts: SystemFacts
    timeline: Timeline
    output: Output

    def start(self) -> None:
        """The config goes first, so that a run that is killed has it too."""
        experiment = {"experiment": self.config.experiment} if self.config.experiment else {}
        for rows in open_wandb_rows(self.loggers()):
            entries = masked({"system": asdict(self.facts.system), **experiment})
            rows.run.config.update({"prof": entries}, allow_val_change=True)

    def publish(self, report: Report) -> None:
        self.start()  # more may be known by now
        for rows in open_wandb_rows(self.loggers()):
            rows.run.summary.update(wandb_content.summary(report))
            # The tables go beside the latest metrics, and leave the run's last step where it was.
            rows.log_metrics(wandb_content.media(report), self.timeline.last_logger_step)
            if self.config.upload_artifacts and switch("LIGHTNING_PROF_UPLOAD") is not False:
                self._upload(rows.run, report)

    def _upload(self, run: Any, report: Report) -> None:
        import wandb

        folder, stem = self.output.folder, report_stem(report.stage)
        names = [name for name in folder.names() if re.fullmatch(rf"{stem}\.(json|html)", name)]
        names += [artifact.path for artifact in report.artifacts if folder.is_file(artifact.path)]
        artifact = wandb.Artifact(
            re.sub(r"[^\w.-]", "-", f"profile-{run.id}-{report.stage}", flags=re.ASCII), "profile"
        )
        with tempfile.TemporaryDirectory() as scratch:
            for name in names:  # through a copy, as the folder may be remote; W&B stages its own at once
                copy = Path(scratch, "file")
                copy.write_bytes(folder.read(name))
                artifact.add_file(str(copy), name)
        if names:
            run.log_artifact(artifact)
