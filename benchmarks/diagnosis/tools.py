"""How each profiler is run on a case, and which part of its output is its first answer."""

import json
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass

import stacks
from cases import LAUNCH, SCRIPT, run
from hooks import phase_of_hook
from rule import Answer

OUR_PHASES = {
    **{name: name for name in ("startup", "hooks", "logging", "checkpoint", "validation", "rollout")},
    **{f"gradient/{name}": name for name in ("data", "forward", "backward", "optimizer")},
    **{f"gradient/{name}": "optimizer" for name in ("clip", "zero_grad", "scheduler")},
    "gradient/transfer": "data",
}
TRACEML_PHASES = {
    "INPUT_BOUND": ["data"],
    "H2D_BOUND": ["data"],
    "RESIDUAL_HEAVY": ["hooks", "logging", "checkpoint", "validation"],
}
TRACEML_ALL_CLEAR = ("NO_CLEAR_PERFORMANCE_BOTTLENECK", "INSUFFICIENT_STEP_TIME_DATA")
# Each of gpuprof's insights that can point at a phase, by words of its title.
GPUPROF_PHASES = {"waiting on the loader": ["data"], "Dataloader": ["data"], "backward/forward": ["backward"]}
GPUPROF_ALL_CLEAR = ("No major bottlenecks", "Estimated cost")
LOOPBACK = "127.0.0.1"


def ask_lightning_prof(case, folder):
    command = [sys.executable, "-m", "lightning_prof", "run", "--dirpath", "profile", SCRIPT]
    findings = json.loads(run(command, folder, "profile/report.json"))["findings"]
    if not findings:
        return Answer("no finding", is_alarm=False)
    first = findings[0]
    path, place = f"{first['phase']}/", first["place"] or {}
    phases = [phase for start, phase in OUR_PHASES.items() if path.startswith(f"{start}/")]
    return Answer(
        first["kind"],
        phases=["memory"] if first["kind"].startswith("memory_") else phases,
        file=place.get("file"),
        line=place.get("line"),
        text=f"{first['evidence']} {first['advice']}",
        changes={change["setting"]: change["value"] for change in first["changes"]},
    )


def ask_simple_profiler(case, folder):
    if not case.uses_trainer:
        return Answer("needs a Trainer", is_alarm=False)
    seconds = json.loads(run([*LAUNCH, "--simple-profiler", SCRIPT, "result.json"], folder, "result.json"))["actions"]
    hooks = {action: action.rpartition(".")[2] for action in seconds if not action.startswith("run_")}
    # Lightning runs the forward and backward passes inside optimizer_step, and a reader would subtract them.
    closure = sum(seconds[action] for action, hook in hooks.items() if _is_in_closure(action, hook))
    own = {action: seconds[action] - (closure if hook == "optimizer_step" else 0) for action, hook in hooks.items()}
    action = max(own, key=own.get)
    return Answer(hooks[action], phases=[phase_of_hook(hooks[action], owner=action) or "hooks"], text=action)


def _is_in_closure(action, hook):
    if action.startswith("[Strategy]"):
        return hook in ("training_step", "backward")
    return hook in ("on_before_optimizer_step", "configure_gradient_clipping", "optimizer_zero_grad")


def ask_traceml(case, folder):
    hosts = [f"--{flag}={LOOPBACK}" for flag in ("aggregator-host", "aggregator-bind-host", "master-addr")]
    # Its default ports may belong to another job on this machine.
    with socket.create_server((LOOPBACK, 0)) as first, socket.create_server((LOOPBACK, 0)) as second:
        ports = [f"--aggregator-port={first.getsockname()[1]}", f"--master-port={second.getsockname()[1]}"]
    command = ["traceml", "run", "--logs-dir=traceml_logs", *hosts, *ports, SCRIPT]
    summary = json.loads(run(command, folder, "traceml_logs/*/final_summary.json"))
    diagnosis = summary["primary_diagnosis"]
    kind, text = diagnosis["kind"], f"{diagnosis['summary']} {diagnosis['action']}"
    phases = TRACEML_PHASES.get(kind, [])
    if kind == "COMPUTE_BOUND":
        average = summary["step_time"]["global"]["average"]
        phases = [max(("forward", "backward", "optimizer"), key=lambda phase: average[f"{phase}_ms"] or 0)]
    # A healthy run is bound by its compute, so saying that of a control is right.
    is_all_clear = kind in TRACEML_ALL_CLEAR or (kind == "COMPUTE_BOUND" and case.is_control)
    return Answer(kind, is_alarm=not is_all_clear, phases=phases, text=text)


def ask_gpuprof(case, folder):
    run([*LAUNCH, "--gpuprof", SCRIPT, "result.json"], folder, "result.json")
    printed = subprocess.run(["gpuprof", "insights", "--json"], cwd=folder, capture_output=True, check=True).stdout
    first = json.loads(printed)["insights"][0]
    title = first["title"]
    phases = [phase for words, phases in GPUPROF_PHASES.items() if words in title for phase in phases]
    # Its notes of low severity, such as that the first step was slow, are true of most healthy runs.
    is_all_clear = title.startswith(GPUPROF_ALL_CLEAR) or (first["severity"] == "low" and case.is_control)
    return Answer(title, is_alarm=not is_all_clear, phases=phases, text=f"{title} {first['recommendation']}")


def ask_py_spy(case, folder):
    options = ["--subprocesses", "--idle", "--threads", "--full-filenames", "--format=raw", "--output=stacks.txt"]
    command = ["py-spy", "record", *options, "--", sys.executable, SCRIPT]
    # Its exit status is its own and not the script's, so only the recording matters.
    recorded = run(command, folder, "stacks.txt", check_status=False)
    return stacks.busiest_line(recorded, case.source)


@dataclass
class Tool:
    ask: Callable
    gives_verdict: bool
    program: str | None = None

    @property
    def is_installed(self):
        return self.program is None or shutil.which(self.program) is not None


TOOLS = {
    "lightning_prof": Tool(ask_lightning_prof, gives_verdict=True),
    "SimpleProfiler": Tool(ask_simple_profiler, gives_verdict=False),
    "TraceML": Tool(ask_traceml, gives_verdict=True, program="traceml"),
    "gpuprof": Tool(ask_gpuprof, gives_verdict=True, program="gpuprof"),
    "py-spy": Tool(ask_py_spy, gives_verdict=False, program="py-spy"),
}
