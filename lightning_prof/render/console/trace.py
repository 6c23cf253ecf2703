"""A trace as text: what the GPU did, and then why it waited."""

from lightning_prof._units import counted, duration
from lightning_prof.render.capture_tables import GPU_TABLES, operator_table
from lightning_prof.render.console.report import add_finding
from lightning_prof.render.console.screen import Screen
from lightning_prof.report.captures import Cost, Gpu
from lightning_prof.report.findings import Finding


def print_trace(name: str, gpu: Gpu, operators: dict[str, list[Cost]], findings: list[Finding]) -> None:
    screen = Screen()
    screen.heading(f"lightning_prof: {name}")
    for label, facts in _facts(gpu).items():
        screen.listed(facts, label.ljust(15))
    for table_of in GPU_TABLES.values():
        screen.table(table_of(gpu, 5))
    screen.table(operator_table(operators, "costliest operators", per_phase=2, phases=3))
    screen.gap()
    if not findings:
        screen.wrapped("No findings: no avoidable wait stands out.", style="green")
    for number, finding in enumerate(findings, 1):
        add_finding(screen, number, finding)
    screen.show()


def _facts(gpu: Gpu) -> dict[str, list[str]]:
    idle = [f"{gpu.idle_share:.1%} of {duration(gpu.span_s)}"]
    if len(gpu.idle_by_device) > 1:
        idle += [f"GPU {device} {share:.1%}" for device, share in gpu.idle_by_device.items()]
    facts = {"GPU idle": idle, "Communication": ["none"], "Syncs": ["none"]}
    if gpu.communication_s:
        facts["Communication"] = [duration(gpu.communication_s), f"{duration(gpu.exposed_communication_s)} exposed"]
    if gpu.syncs:
        calls = sum(sync.calls for sync in gpu.syncs)
        host_s = sum(sync.host_s for sync in gpu.syncs)
        facts["Syncs"] = [counted(calls, "call"), duration(host_s)]
    return facts
