"""A trace as text: what the GPU did, and then why it waited."""

from lightning_prof._units import counted, duration
from lightning_prof.render import gpu_tables
from lightning_prof.render.capture_tables import operator_table
from lightning_prof.render.console.report import add_finding
from lightning_prof.render.console.screen import Screen
from lightning_prof.report.captures import Cost, Gpu
from lightning_prof.report.findings import Finding


def print_trace(name: str, gpu: Gpu, operators: dict[str, list[Cost]], findings: list[Finding]) -> None:
    screen = Screen()
    screen.heading(f"lightning_prof: {name}")
    for label, facts in _facts(gpu).items():
        screen.listed(facts, label.ljust(15))
    for table in gpu_tables.all_tables(gpu, limit=5):
        screen.table(table)
    screen.table(operator_table(operators, "costliest operators", each=2, phases=3))
    screen.gap()
    if not findings:
        screen.wrapped("No findings: no avoidable wait stands out.", style="green")
    for number, finding in enumerate(findings, 1):
        add_finding(screen, number, finding)
    screen.show()


def _facts(gpu: Gpu) -> dict[str, list[str]]:
    devices = [f"GPU {device} {share:.1%}" for device, share in gpu.idle_by_device.items()]
    communication = [duration(gpu.communication_s), f"{duration(gpu.exposed_communication_s)} exposed"]
    syncs = [counted(sum(sync.calls for sync in gpu.syncs), "call"), duration(sum(sync.host_s for sync in gpu.syncs))]
    return {
        "GPU idle": [f"{gpu.idle_share:.1%} of {duration(gpu.span_s)}", *(devices if len(devices) > 1 else ())],
        "Communication": communication if gpu.communication_s else ["none"],
        "Syncs": syncs if gpu.syncs else ["none"],
    }
