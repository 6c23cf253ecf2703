"""Collection that wastes time. It is the work that the user has asked for, so its share alone is no finding."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from lightning_prof._phases import ACTOR_WAIT, GENERATE, REWARD, leaf_of
from lightning_prof._units import amount, counted
from lightning_prof.analysis import thresholds
from lightning_prof.analysis.account.costs import Account, Costs
from lightning_prof.analysis.account.hotspots import hotspot_of, place_of, share_of
from lightning_prof.analysis.findings.advice import Advice, about_lines, first_that_matters, phase_finding
from lightning_prof.analysis.findings.remedies import specific_advice
from lightning_prof.analysis.findings.wording import blame, calls_of, each_call, sentences
from lightning_prof.analysis.rollouts import rollout_parts
from lightning_prof.report.clues import Clues
from lightning_prof.report.findings import Finding
from lightning_prof.report.lines import Line
from lightning_prof.report.rollouts import Generation, Rollouts
from lightning_prof.report.schema import Report
from lightning_prof.report.shares import cpus_of_a_rank

_ACTOR_ADVICE = (
    "Have the actor step several environments with each policy call, or run more actors. Make those processes, since "
    "threads that run Python take turns."
)
_OF_A_LANGUAGE_MODEL = ("generate", "reward", "log_probs", "weight_sync")
_IN_OTHER_PROCESSES = re.compile(r"multiprocessing\.|.*(AsyncVectorEnv|SubprocVecEnv|ParallelEnv)\.")
_ONE_AFTER_ANOTHER = ("SyncVectorEnv", "DummyVecEnv", "SerialEnv")
_Remedy = tuple[str, Advice]  # with the phase that it is about


class _Vectors(NamedTuple):
    """How a library steps several environments."""

    any: str = ""
    in_workers: str = ""
    in_this_process: str = ""


_VECTORS = {
    "gymnasium": _Vectors("gymnasium.make_vec(name, num_envs=16)", "AsyncVectorEnv", "SyncVectorEnv"),
    "stable_baselines3": _Vectors("make_vec_env(name, n_envs=16)", "SubprocVecEnv", "DummyVecEnv"),
    "torchrl": _Vectors("an environment with a batch_size", "ParallelEnv", "SerialEnv"),
}


def _vectors(clues: Clues) -> _Vectors:
    return _VECTORS.get(clues.env_library, _Vectors())


def _as(example: str) -> str:
    return f", as {example} does" if example else ""


def rollout_bound(account: Account) -> Iterator[Finding]:
    report, costs = account.report, account.unclaimed().within("rollout")
    if account.is_trace or "rollout" not in report.phases or not account.matters(costs.seconds):
        return
    parts = rollout_parts(report)
    largest = max(parts, key=lambda part: sum(parts[part].values()))
    if largest in _OF_A_LANGUAGE_MODEL or report.generation is not None:
        yield from _generation_findings(account, costs)
        return
    waiting = costs.within(ACTOR_WAIT)
    if account.matters(waiting.seconds):
        evidence = f"The learner is starved: it waited {account.phase_in_words(ACTOR_WAIT)} for an actor."
        yield phase_finding(account, waiting, "rollout_bound", ACTOR_WAIT, evidence, Advice(_ACTOR_ADVICE))
        return
    by_part = {part: Costs(cost for cost in costs if cost.phase in paths) for part, paths in parts.items()}
    for path, advice in _waste(account, costs, {part: rows for part, rows in by_part.items() if rows.seconds > 0}):
        if first_that_matters(account, path, [advice]) is not None:
            evidence = f"Rollouts took {account.phase_in_words('rollout')}."
            finding = phase_finding(account, costs, "rollout_bound", "rollout", evidence, advice)
            finding.phase = path
            yield finding
            return


def _waste(account: Account, costs: Costs, parts: dict[str, Costs]) -> Iterator[_Remedy]:
    """A line's own remedy comes first, then the others by their gain, and last a line that only waits."""
    report = account.report
    here = costs.where(lambda cost: not _is_in_other_processes(cost.line))
    yield from map(_in_its_lines_phase, about_lines(account, here))
    remedies = [*_small_policy_batch(report, parts.get("policy"), parts.get("rollout"))]
    for part in ("env", "reset", "oracle"):
        if part not in parts:
            continue
        if _are_in_other_processes(report, parts[part]):
            remedies += _cheaper_than_their_pipes(report, part, parts[part])
        else:
            remedies += _one_after_another(report, part, parts[part])
    yield from sorted(remedies, key=lambda remedy: -remedy[1].expected_s)
    yield from map(_in_its_lines_phase, about_lines(account, here, if_it_waits=True))


def _in_its_lines_phase(advice: Advice) -> _Remedy:
    assert advice.hotspot is not None
    return advice.hotspot.line.phase, advice


def _is_in_other_processes(line: Line | None) -> bool:
    return line is not None and _IN_OTHER_PROCESSES.match(line.call or "") is not None


def _are_in_other_processes(report: Report, costs: Costs) -> bool:
    is_known_class = _IN_OTHER_PROCESSES.match(f"{Clues.of(report).env_class}.") is not None
    return is_known_class or costs.where(lambda cost: _is_in_other_processes(cost.line)).seconds > costs.seconds / 3


def _part_in_words(report: Report, part: str, costs: Costs) -> str:
    seconds = sum(report.phases[path].seconds for path in costs.by_phase() if path in report.phases)
    return f"{min(seconds / max(report.phases['rollout'].seconds, 1e-9), 1):.0%} of that is the {part}"


def _small_policy_batch(report: Report, costs: Costs | None, between: Costs | None) -> Iterator[_Remedy]:
    """A batch shares the policy's call, and at best also the loop's own work `between` the calls."""
    rollouts, clues = report.rollouts or Rollouts(), Clues.of(report)
    batch = rollouts.policy_batch
    if costs is None or not batch or batch >= thresholds.SMALL_POLICY_BATCH:
        return
    fewer_steps = "Take fewer steps in each, or the run will make fewer updates for the same data."
    if clues.envs >= 2 * batch:
        text = f"Call the policy once for all {clues.envs} environments, with their observations stacked."
    elif clues.envs > 1:
        text = f"Step more environments, such as {thresholds.GOOD_POLICY_BATCH} in place of {clues.envs}. {fewer_steps}"
    else:
        how = _as(_vectors(clues).any)
        text = f"Step more environments in lockstep{how}, so that one call serves them all. {fewer_steps}"
    saved_share = 1 - batch / thresholds.GOOD_POLICY_BATCH
    between_s = 0.0 if between is None else between.seconds
    advice = Advice(text, gain_s=(costs.seconds + between_s) * saved_share, likely_s=costs.seconds * saved_share)
    advice.why = f"{_part_in_words(report, 'policy', costs)}, which is {_policy_calls(report, rollouts)}."
    advice.place = rollouts.policy_place or place_of(hotspot_of(costs))
    yield costs.largest_phase(), advice


def _cheaper_than_their_pipes(report: Report, part: str, costs: Costs) -> Iterator[_Remedy]:
    """A worker's end of a pipe costs about what ours does, and the rest of its CPU time is the environment's."""
    clues, path = Clues.of(report), costs.largest_phase()
    if part != "env" or clues.worker_cpu_s <= 0:
        return
    calls = calls_of(report, path)
    call_s = costs.seconds / calls
    waiting_s = call_s * (share_of([cost.line for cost in costs if cost.line], "waiting_s") or 0.0)
    if waiting_s > max(thresholds.BRIEF_WAIT_SECONDS, clues.worker_cpu_s):
        return
    in_this_process_s = max(clues.worker_cpu_s - (call_s - waiting_s), 0.0)
    how = _as(_vectors(clues).in_this_process)
    advice = Advice(f"Step the environments in the training process{how}.", gain_s=(call_s - in_this_process_s) * calls)
    advice.why = (
        f"{_part_in_words(report, part, costs)}, in {each_call(report, path, 'call')}. Its "
        f"{counted(clues.envs, 'environment')} cost less than the pipes to their processes."
    )
    advice.place = place_of(hotspot_of(costs))
    yield path, advice


def _one_after_another(report: Report, part: str, costs: Costs) -> Iterator[_Remedy]:
    """Long calls that could run side by side. An environment that steps a batch by itself is left alone."""
    clues, path, hotspot = Clues.of(report), costs.largest_phase(), hotspot_of(costs)
    can_be_copied = clues.env_library != "pettingzoo" and (clues.envs <= 1 or clues.env_class in _ONE_AFTER_ANOTHER)
    if part != "oracle" and not can_be_copied:
        return
    handover_s = thresholds.ENV_STEP_HANDOVER_SECONDS * max(calls_of(report, path), _env_steps(report, part))
    waits = hotspot is not None and bool(hotspot.waits)
    side_by_side = thresholds.GOOD_POLICY_BATCH if waits else cpus_of_a_rank(report.system)
    how = _as(_vectors(clues).in_workers)
    texts = {
        "env": f"Run several environments in worker processes{how}.",
        "reset": f"Reuse environments in place of making them, or reset them in worker processes{how}.",
        "oracle": "Cache the oracle's answers, or run it in worker processes.",
    }
    gain_s = costs.seconds * (1 - 1 / side_by_side)
    advice = Advice(texts[part], gain_s=gain_s, likely_s=gain_s - handover_s, place=place_of(hotspot))
    calls = f"{_part_in_words(report, part, costs)}, above all {path}: {each_call(report, path, 'call')}."
    advice.why = sentences(calls, blame(hotspot, costs.seconds))
    yield path, advice


def _env_steps(report: Report, part: str) -> float:
    """Those of one rank, each of which would have to be handed over. A merged report has all ranks' counts."""
    if part == "reset" or "env_steps" not in report.counts:
        return 0.0
    return report.counts["env_steps"].total / max(report.all_ranks.count if report.all_ranks else 1, 1)


def _generation_findings(account: Account, costs: Costs) -> Iterator[Finding]:
    """Generating is the work that was asked for. It is a finding only where the figures show how to speed it up."""
    report = account.report
    generating, rewarding = costs.within(GENERATE), costs.within(REWARD)
    cause = None if report.generation is None else _why_generation_is_slow(report.generation, report.steps.count)
    if cause is not None and account.matters(generating.seconds):
        evidence = f"Generation took {account.phase_in_words(GENERATE)}. {cause[0]}"
        finding = Finding("rollout_bound", GENERATE, evidence=evidence, advice=cause[1])
        finding.place = place_of(hotspot_of(generating))
        yield account.claim(generating, finding)
    if account.matters(rewarding.seconds):
        path = rewarding.largest_phase()
        evidence = f"Rewards took {account.phase_in_words(REWARD)}"
        if path != REWARD:
            evidence += f", above all {leaf_of(path)}: {each_call(report, path, 'call')}"
        advice = specific_advice(report, hotspot_of(rewarding.within(path))) or (
            "Score the completions together or side by side, and keep the scores of those that come again."
        )
        yield phase_finding(account, rewarding, "rollout_bound", path, f"{evidence}.", Advice(advice))


def _why_generation_is_slow(generation: Generation, steps: int) -> tuple[str, str] | None:
    """The evidence and the advice."""
    whole_prefix = "so each new token runs the whole sequence again."
    if generation.cache_off_by == "use_cache":
        return f"The key-value cache is off, {whole_prefix}", "Call generate with use_cache=True."
    if generation.cache_off_by == "gradient_checkpointing":
        return (
            f"Gradient checkpointing turns the key-value cache off in training mode, {whole_prefix}",
            "Call model.eval() before generate, and model.train() after it.",
        )
    if generation.ended_share >= thresholds.LONG_TAIL_SHARE:
        return (
            f"{generation.ended_share:.0%} of it is for sequences that have ended: completions have "
            f"{generation.mean_tokens:.0f} tokens on average, and the longest {generation.longest_tokens}.",
            "Generate with continuous batching, as vLLM does. A lower max_new_tokens helps too, but cuts the longest "
            "completions short.",
        )
    batch = generation.completions / max(generation.calls, 1)
    if batch < thresholds.SMALL_GENERATION_BATCH and generation.calls >= steps:  # a sample now and then is no rollout
        return (
            f"It makes {amount(round(batch, 1))} at a time, of {counted(generation.completions, 'completion')}.",
            "Generate for more prompts in one call, padded on the left. A larger batch costs little more time.",
        )
    return None


def _policy_calls(report: Report, rollouts: Rollouts) -> str:
    calls, iterations = rollouts.policy_calls or 0, rollouts.rounds or 1
    if calls < thresholds.LEAST_CALLS_PER_ROUND * iterations:
        iterations = report.iterations.count
    often = counted(calls, "time")
    if iterations > 1:
        often = f"{counted(round(calls / iterations), 'time')} per iteration"
    return f"called with batch {amount(round(rollouts.policy_batch or 0, 1))}, {often}"
