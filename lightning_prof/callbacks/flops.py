"""FLOPs a step, FLOP/s and model FLOPs utilization."""

from typing import Any

import torch

from lightning_prof.callbacks.first_batch import FirstBatchTool
from lightning_prof.callbacks.rehearsal import rehearse, why_no_rehearsal
from lightning_prof.callbacks.session import Session
from lightning_prof.callbacks.tool import Tool
from lightning_prof.hardware.device import products_use_tf32
from lightning_prof.hardware.gpus import peak_flops as table_peak_flops
from lightning_prof.report.schema import Report
from lightning_prof.tensors.copies import copy_batch
from lightning_prof.tensors.flops import FlopCount


def _declared_flops(session: Session) -> float | None:
    """The module's `flops_per_batch`, as Lightning's ThroughputMonitor reads it."""
    declared = getattr(session.module, "flops_per_batch", None)
    return None if declared is None else float(declared)


class FlopCounter(FirstBatchTool):
    job = "count_flops"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._count: FlopCount | None = None
        self._samples = self._tokens = 0

    def use(self, batch: Any) -> None:
        if _declared_flops(self.session) is None and why_no_rehearsal(self.session) is None:
            batch = copy_batch(batch)
            with rehearse(self.session) as rehearsal, FlopCount() as count:
                rehearsal.step(batch)
            self._count, self._samples, self._tokens = count, self.session.span.samples, self.session.span.tokens

    def describe(self, report: Report) -> None:
        steps = report.steps
        if self._count is None:
            if _declared_flops(self.session) is None:
                failed = "the extra pass failed" if self.job in self.session.guard.warnings else "no batch was run"
                reason = why_no_rehearsal(self.session) or failed
                report.unmeasured["steps.flops_per_step"] = f"{reason}; set flops_per_batch on the module"
            return
        steps.flops_per_step, steps.uncounted_operators = float(self._count.total), sorted(self._count.uncounted)
        # Later batches may be larger or smaller than the one that was counted.
        if self._tokens and steps.tokens_per_s:
            steps.flops_per_s = steps.flops_per_step * steps.tokens_per_s / self._tokens
        elif self._samples and steps.samples_per_s:
            steps.flops_per_s = steps.flops_per_step * steps.samples_per_s / self._samples


class Utilization(Tool):
    job = "working out FLOP/s"

    def __init__(self, session: Session, peak_flops: float | None) -> None:
        super().__init__(session)
        self._peak = peak_flops

    def start(self) -> None:
        if self._peak is None and (name := self.session.device.name()) is not None:
            self._peak = table_peak_flops(name, self._matmul_type())

    def _matmul_type(self) -> str:
        precision = str(self.session.trainer.precision)
        parameter = next(self.session.module.parameters(), torch.empty(0))
        if precision.startswith("bf16") or parameter.dtype == torch.bfloat16:
            return "bf16"
        if precision.startswith("16") or parameter.dtype == torch.float16:
            return "fp16"
        if not precision.startswith("32"):
            return precision
        return "tf32" if products_use_tf32() else "fp32"

    def describe(self, report: Report) -> None:
        steps = report.steps
        if (declared := _declared_flops(self.session)) is not None:
            steps.flops_per_step, steps.flops_per_s, steps.uncounted_operators = declared, None, []
        if steps.flops_per_step is None:
            report.unmeasured["steps.mfu"] = "FLOPs were not counted; pass count_flops=True"
            return
        if steps.flops_per_s is None and steps.mean_s:
            steps.flops_per_s = steps.flops_per_step / steps.mean_s
        if self._peak is None:
            report.unmeasured["steps.mfu"] = "this device's peak at this precision is not known; pass peak_flops"
        elif steps.flops_per_s is not None:
            steps.mfu = steps.flops_per_s / self._peak
