"""Hands the final report to the W&B run of each WandbLogger. It never starts or finishes a run."""

import dataclasses
import re
import tempfile
from pathlib import Path
from typing import Any

from lightning_prof._switches import switch
from lightning_prof.callbacks.probe import is_a
from lightning_prof.callbacks.tool import Tool
from lightning_prof.render import wandb_content
from lightning_prof.report.schema import Report, report_stem


class WandbRun(Tool):
    job = "sending the report to W&B"

    def _runs(self) -> list[tuple[Any, Any]]:
        # `logger.experiment` would start a run where there is none.
        loggers = [logger for logger in self.session.trainer.loggers if is_a(logger, "WandbLogger")]
        runs = [(logger, logger._experiment) for logger in loggers if self.session.trainer.is_global_zero]
        return [(logger, run) for logger, run in runs if run is not None and not getattr(run, "_is_finished", False)]

    def start(self) -> None:
        """The config goes first, so that a run that is killed has it too."""
        for _, run in self._runs():
            config = {"system": dataclasses.asdict(self.session.snapshot("running").system)}
            for callback in self.session.callbacks:
                if experiment := getattr(callback, "_experiment_config", None):
                    config["experiment"] = experiment
            run.config.update({"prof": config}, allow_val_change=True)

    def publish(self, report: Report) -> None:
        for logger, run in self._runs():
            run.summary.update(wandb_content.summary(report))
            # The tables go beside the latest metrics, and leave the run's last step where it was.
            logger.log_metrics(wandb_content.media(report), self.session.last_logger_step)
            allowed = all(getattr(callback, "upload_artifacts", True) for callback in self.session.callbacks)
            if allowed and switch("LIGHTNING_PROF_UPLOAD") is not False:
                self._upload(run, report)

    def _upload(self, run: Any, report: Report) -> None:
        import wandb

        folder, stem = self.session.output.folder, report_stem(report.stage)
        names = [name for name in folder.names() if re.fullmatch(rf"{stem}\.(json|html)", name)]
        names += [artifact.path for artifact in report.artifacts if folder.is_file(artifact.path)]
        artifact = wandb.Artifact(
            re.sub(r"[^\w.-]", "-", f"profile-{run.id}-{report.stage}", flags=re.ASCII), "profile"
        )
        with tempfile.TemporaryDirectory() as scratch:
            for name in names:  # through a copy, as the folder may be remote; W&B stages its own at once
                (copy := Path(scratch, "file")).write_bytes(folder.read(name))
                artifact.add_file(str(copy), name)
        if names:
            run.log_artifact(artifact)
