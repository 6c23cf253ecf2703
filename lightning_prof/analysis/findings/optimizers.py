"""An update of the weights that is slow, where a setting can make it faster."""

from collections.abc import Iterator

from lightning_prof._units import duration
from lightning_prof.analysis.findings.culprits import Advice, culprit_of, lines_in
from lightning_prof.analysis.findings.floors import LEAST_UPDATE, cost, matters
from lightning_prof.report.findings import Change, Finding
from lightning_prof.report.schema import Report
from lightning_prof.report.shares import own_seconds, seconds_in

_UPDATE = "gradient/optimizer"
_SPARSE = (
    "If a batch uses few rows, give the embeddings sparse=True, and update them with SparseAdam, Adagrad or SGD, "
    "with no weight decay. A row then changes only in the steps that use it."
)


def optimizer_bound(report: Report) -> Iterator[Finding]:
    settings, steps = report.settings, max(report.steps.timed, 1)
    if not (settings.unfused_optimizer or settings.dense_embedding):
        return
    seconds = own_seconds(report.phases).get(_UPDATE, 0.0)
    passes_s = seconds_in(report.phases, "gradient/forward") + seconds_in(report.phases, "gradient/backward")
    if seconds < LEAST_UPDATE * passes_s or not matters(report, seconds, steps):
        return
    evidence = (
        f"Updating the weights took {cost(report, seconds)}: {duration(seconds / steps)} a step, against "
        f"{duration(passes_s / steps)} for forward and backward."
    )
    remedies = []
    if settings.unfused_optimizer:
        evidence += f" {settings.unfused_optimizer} is not fused, so it goes through each weight several times."
        remedies.append(_fusing(report))
    if settings.dense_embedding:
        evidence += (
            f" Most weights are in embeddings, above all the layer {settings.dense_embedding!r}. Every row is updated, "
            "even if no sample of the batch uses it."
        )
        remedies.append(Advice(_SPARSE))
    culprit = culprit_of(lines_in(report.lines, _UPDATE), seconds)
    advice, changes = " ".join(one.text for one in remedies), [change for one in remedies for change in one.changes]
    yield Finding("optimizer_bound", _UPDATE, None, seconds, evidence, advice, culprit and culprit.place, changes)


def _fusing(report: Report) -> Advice:
    text = f"Give {report.settings.unfused_optimizer} fused=True. The results then differ only by rounding."
    if report.system.loop == "trainer" and (report.system.precision or "").endswith("-mixed"):
        text += " In mixed precision, Lightning does not allow that together with gradient_clip_val."
    return Advice(text, (Change("fused_optimizer", True),))
