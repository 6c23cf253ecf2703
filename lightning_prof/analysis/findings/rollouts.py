"""Collection that takes a large share of the run."""

from collections.abc import Iterator
from dataclasses import replace

from lightning_prof._units import amount, counted
from lightning_prof.analysis.findings.culprits import Advice, Culprit, line_advice, specific_advice
from lightning_prof.analysis.findings.floors import cost, matters
from lightning_prof.analysis.findings.phases import each_call, one_epoch, phase_culprit, phase_finding
from lightning_prof.analysis.rollouts import PARTS, rollout_parts
from lightning_prof.report.findings import Finding
from lightning_prof.report.rollouts import Rollouts
from lightning_prof.report.schema import Report
from lightning_prof.report.shares import seconds_in

_SMALL_BATCH = 8
_LEAST_CALLS_A_ROUND = 16  # with fewer, collecting and training alternate, and a round is no iteration
_HANDOVER_S = 0.0002  # about what it costs to pass one environment's step between processes
_ADVICE = {
    "oracle": "Cache the oracle's answers, or run it in worker processes.",
    "reset": "Reuse environments in place of making them, and reset them in worker processes.",
    "policy": "Serve more environments with each policy call, by stepping them in lockstep, or call the policy less "
    "often.",
    "env": "Run the environments in worker processes, as gymnasium's AsyncVectorEnv and DAgger's num_workers do.",
}


def rollout_bound(report: Report) -> Iterator[Finding]:
    seconds = seconds_in(report.phases, "rollout")
    if not matters(report, seconds):
        return
    parts, rollouts = rollout_parts(report), report.rollouts or Rollouts()
    part = max(parts, key=lambda part: sum(parts[part].values()))
    path, share = max(parts[part], key=parts[part].__getitem__), sum(parts[part].values()) / seconds
    culprit, evidence = phase_culprit(report, path), f"Rollouts took {cost(report, seconds)}."
    if part == "policy" and rollouts.policy_batch and not specific_advice(culprit):
        evidence += f" {share:.0%} of that is the policy, which is {_policy_calls(report, rollouts)}."
        place = rollouts.policy_place or (culprit and culprit.place)
        yield Finding("rollout_bound", path, None, seconds, evidence, _batch_advice(rollouts.policy_batch), place)
        return
    if path != "rollout":
        above_all = f"the {part}, above all " if part in PARTS else ""
        evidence += f" {share:.0%} of that is {above_all}{path}: {each_call(report, path, 'call')}."
    finding = phase_finding(report, "rollout_bound", path, seconds, evidence, Advice(""))
    yield replace(finding, advice=_advice(report, path, part, culprit))


def _policy_calls(report: Report, rollouts: Rollouts) -> str:
    calls, rounds = rollouts.policy_calls or 0, rollouts.rounds or 1
    iterations = rounds if calls >= _LEAST_CALLS_A_ROUND * rounds else report.iterations.count
    often = f"{counted(round(calls / iterations), 'time')} an iteration" if iterations > 1 else counted(calls, "time")
    return f"called with batch {amount(round(rollouts.policy_batch or 0, 1))}, {often}"


def _batch_advice(batch: float) -> str:
    if batch >= _SMALL_BATCH:
        return "Each call already serves several environments. Use more of them, or make the policy cheaper to call."
    return (
        "Step more environments in lockstep, as gymnasium.make_vec(name, num_envs=16) does, so that one call serves "
        "them all. Take fewer steps in each, or the run will make fewer updates for the same data."
    )


def _advice(report: Report, path: str, part: str, culprit: Culprit | None) -> str:
    if culprit is not None and (culprit.line.call or "").startswith("multiprocessing."):
        return "The work is in other processes already. Make it cheaper there, or run more of them if CPUs are free."
    if advice := specific_advice(culprit):
        return advice
    if part == "env" and 0 < _seconds_an_env_step(report, path) < _HANDOVER_S:
        return "A step is too short for worker processes to gain. Use an environment that steps a whole batch at once."
    if part in PARTS:
        return _ADVICE[part]
    if culprit is not None:
        return _ADVICE["policy"] if culprit.line.kind == "arithmetic" else line_advice(culprit)
    if path == "rollout":
        return (
            'Mark its parts, as phase("policy"), phase("env_step"), phase("reset") and phase("oracle"), to see which.'
        )
    return f"Look inside it with CallGraph({one_epoch(report)})."


def _seconds_an_env_step(report: Report, path: str) -> float:
    """0 where the steps were not counted. A merged report has one rank's phases, and all ranks' counts."""
    steps = report.counts["env_steps"].total if "env_steps" in report.counts else 0
    return report.phases[path].seconds * (report.all_ranks.count if report.all_ranks else 1) / steps if steps else 0.0
