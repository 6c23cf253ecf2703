"""What a report puts in a W&B run: summary figures, tables and charts."""

import io
from typing import Any

from lightning_prof._phases import TOP_LEVEL
from lightning_prof.analysis.rollouts import RolloutFigures
from lightning_prof.render.table import Table
from lightning_prof.render.tracker_keys import key_prefix
from lightning_prof.render.wording.findings import finding_text, finding_title
from lightning_prof.render.wording.steps import gpu_idle_share
from lightning_prof.report.schema import Report
from lightning_prof.report.shares import timeline_seconds


def summary(report: Report) -> dict[str, Any]:
    steps = report.steps
    figures: dict[str, Any] = {
        "status": report.status,
        "wall_s": report.wall_s,
        "step_mean_s": steps.mean_s,
        "step_p50_s": steps.p50_s,
        "step_p99_s": steps.p99_s,
        "samples_per_s": steps.samples_per_s,
        "tokens_per_s": steps.tokens_per_s,
        "real_tokens_per_s": steps.real_tokens_per_s,
        "padding_share": steps.padding_share,
        "mfu": steps.mfu,
    }
    if report.progress:
        figures["goodput"] = report.progress.goodput
    figures["gpu_idle_share"] = gpu_idle_share(report)
    for name, value in vars(RolloutFigures.of(report)).items():
        if name != "shares":
            figures[name] = value
    if report.compile:
        figures["compile_s"] = report.compile.seconds
        figures["graph_breaks"] = len(report.compile.graph_breaks)
    if report.memory:
        figures["peak_bytes"] = report.memory.peak_bytes
        figures["headroom_bytes"] = report.memory.headroom_bytes
    if report.findings:
        top = report.findings[0]
        figures["top_finding"] = top.kind
        figures["top_finding_text"] = f"{finding_title(top)}. {finding_text(top)}"
        figures["top_finding_seconds_lost"] = top.seconds_lost
    else:
        figures["top_finding"] = "none"
    total_s = timeline_seconds(report.phases)
    for name in TOP_LEVEL:
        if name in report.phases and total_s:
            figures[f"{name}_share"] = report.phases[name].seconds / total_s
    return {f"{key_prefix(report)}/{name}": value for name, value in figures.items() if value is not None}


def media(report: Report) -> dict[str, Any]:
    import wandb
    from PIL import Image

    from lightning_prof.render.figures import render_figures
    from lightning_prof.render.wandb.tables import filled_tables

    def as_wandb(table: Table[Any]) -> wandb.Table:
        columns, data = table.flattened()
        return wandb.Table(columns=[*columns], data=data)

    tables = filled_tables(report)
    content: dict[str, Any] = {name: as_wandb(table) for name, table in tables.items()}
    ranks, findings = tables["ranks"], tables["findings"]
    if len(ranks.rows) > 1:
        content["charts/ranks"] = wandb.plot.bar(as_wandb(ranks), "rank", "work_s", "Seconds of work, by rank")
    timed = [row for row in findings.rows if findings.values(row)["seconds_lost"]]
    if timed:
        chart = as_wandb(Table(findings.columns, timed))
        content["charts/findings"] = wandb.plot.bar(chart, "kind", "seconds_lost", "Seconds lost, by finding")
    for name, picture in render_figures(report, "png").items():
        content[f"charts/{name}"] = wandb.Image(Image.open(io.BytesIO(picture)))
    return {f"{key_prefix(report)}/{name}": value for name, value in content.items()}
