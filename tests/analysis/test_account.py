"""No second counts twice, whatever figures a report holds."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_prof import Report
from lightning_prof._phases import is_within
from lightning_prof.analysis.account.runs import account_of_run
from lightning_prof.analysis.findings import find, findings_of
from lightning_prof.report.compilation import Recompile
from lightning_prof.report.findings import Change
from lightning_prof.report.gpu import GpuUse, Idleness
from lightning_prof.report.lines import Line, Place, Samples
from lightning_prof.report.ranks import Rank
from lightning_prof.report.shares import steady_total
from lightning_prof.report.times import Block, CpuUse, Phase, SlowStep, Stalls, Steps

STEPS = 60
PATHS = (
    *(f"gradient/{name}" for name in ("data", "transfer", "forward", "backward", "optimizer")),
    *("rollout", "validation/forward", "checkpoint", "logging", "hooks/Plots.on_train_batch_end", "rank_wait", "other"),
)
seconds = st.just(0.0) | st.floats(0.01, 20)
paths = st.sampled_from(PATHS)
places = st.builds(Place, st.just("train.py"), st.integers(1, 4), st.just("step"))
by_path = st.dictionaries(paths, seconds, max_size=3)
own_times = st.fixed_dictionaries(dict.fromkeys(PATHS, seconds))
lines = st.builds(
    Line,
    places,
    paths,
    st.sampled_from(["main", "thread", "worker"]),
    seconds,
    kind=st.sampled_from(["python", "arithmetic", "garbage", "import", "compile", "collective", "worker"]),
    **dict.fromkeys(("waiting_s", "python_s", "growth_s", "idle_s", "sync_s", "copy_s"), st.none() | seconds),
)
slow_steps = st.builds(
    SlowStep, st.integers(0, STEPS), time_s=st.floats(1, 5), phase=paths, gc_s=seconds, place=st.none() | places
)
stalls = st.builds(Stalls, count=st.integers(1, 8), seconds_lost=seconds, steps=st.lists(slow_steps, max_size=4))
idleness = st.builds(Idleness, *[seconds] * 6)
gpus = st.builds(GpuUse, seconds, st.none() | seconds, st.dictionaries(paths, idleness, max_size=4))


def with_children(own):
    everything = {*own, *(path.partition("/")[0] for path in own)}
    return {path: sum(own[other] for other in own if is_within(other, path)) for path in sorted(everything)}


def phases_of(own):
    return {path: Phase(STEPS, total) for path, total in with_children(own).items()}


@st.composite
def reports(draw):
    """Each figure is drawn by itself, so they overlap and contradict each other as no real run's do."""
    own, growing = draw(own_times), draw(st.none() | paths)
    report = Report(steps=Steps(STEPS, p50_s=0.1), phases=phases_of(own), lines=draw(st.lists(lines, max_size=8)))
    for step in range(STEPS):
        each = {path: own[path] / STEPS * (2 * step / STEPS if path == growing else 1) for path in own}
        report.blocks.append(Block(step, 1, 1, phases=with_children(each)))
    report.gc_s, report.stalls = draw(seconds), draw(stalls)
    report.recompiles = [Recompile("step (train.py:1)", seconds=draw(seconds))]
    report.cpu = CpuUse(*(draw(seconds) for _ in range(4)))
    report.samples = Samples(python_s=draw(seconds), waiting_s=draw(seconds), rival=draw(st.none() | lines))
    report.samples.imports, report.samples.longest_collection = draw(by_path), draw(by_path)
    report.settings.debugging = draw(st.lists(st.sampled_from(["tracer", "tracemalloc"]), unique=True))
    report.settings.unfused_optimizer, report.settings.num_workers = "Adam", draw(st.integers(0, 2))
    report.system.device, report.system.torch_threads = "cpu", draw(st.integers(1, 4))
    if draw(st.booleans()):
        report.system.device, report.timeline, report.gpu = "cuda", "device", draw(gpus)
    if draw(st.booleans()):
        other = Rank(1, steps=report.steps, phases=phases_of(draw(own_times)), stalls=draw(stalls))
        other.lines = draw(st.lists(lines, max_size=3))
        report.ranks = [Rank(0, steps=report.steps, phases=report.phases), other]
        report.imbalance_s = draw(seconds) / STEPS
    return report


def assert_no_second_counts_twice(report):
    account = account_of_run(report)
    findings = [finding for finding in findings_of(account) if finding.kind != "slow_startup"]
    assert account.costs.seconds == pytest.approx(steady_total(report.phases))
    assert all(cost.seconds > -1e-9 for cost in account.costs)
    claimed = account.costs.where(lambda cost: cost.finding is not None)
    assert sum(finding.seconds_lost or 0.0 for finding in findings) <= claimed.seconds + 1e-6
    named = [finding.place for finding in findings if finding.place and finding.seconds_lost]
    assert len(named) == len(set(named))


@given(reports())
@settings(max_examples=60, deadline=None, database=None, derandomize=True)
def test_in_any_report(report):
    assert_no_second_counts_twice(report)


@pytest.mark.parametrize("file", sorted(Path(__file__).with_name("reports").glob("*.json")), ids=lambda file: file.stem)
def test_in_a_saved_run(file):
    assert_no_second_counts_twice(Report.load(file))


def test_a_line_that_is_slow_in_two_phases_is_one_finding_with_both_costs():
    place = Place("data.py", 7, "decode")
    own = {"gradient/data": 3.0, "gradient/forward": 5.0, "validation/forward": 2.0}
    report = Report(steps=Steps(STEPS), phases=phases_of(own))
    report.lines = [Line(place, "gradient/data", seconds=3.0), Line(place, "validation/forward", seconds=2.0)]
    [finding] = find(report)
    assert (finding.kind, finding.place, finding.seconds_lost) == ("input_bound", place, pytest.approx(5))
    assert "another 2.00 s in validation" in finding.evidence


def test_two_costs_with_one_remedy_are_one_finding():
    own = {"gradient/data": 2.0, "gradient/data/start": 1.0, "gradient/forward": 2.0}
    report = Report(steps=Steps(STEPS, p50_s=0.03), phases=phases_of(own))
    report.stalls = Stalls(0.1, 4, 2.0, [SlowStep(15 * epoch, None, 0.53, "gradient/data") for epoch in range(4)])
    report.settings.num_workers, report.iterations.count = 2, 4
    [finding] = find(report)
    assert (finding.changes, finding.seconds_lost) == ([Change("persistent_workers", True)], pytest.approx(3))


def test_a_hot_line_is_still_found_on_a_crowded_machine():
    report = Report(steps=Steps(STEPS), phases=phases_of({"gradient/forward": 20.0}), cpu=CpuUse(20, 10, 10, 10))
    report.lines = [Line(Place("train.py", 9, "step"), "gradient/forward", seconds=3.0)]
    costs = {finding.kind: finding.seconds_lost for finding in find(report)}
    assert costs == pytest.approx({"cpu_contention": 10, "hot_line": 1.5})


def test_what_a_first_compilation_takes_is_no_cost_of_its_phase():
    report = Report(steps=Steps(STEPS), phases=phases_of({"gradient/forward": 5.0, "validation/forward": 3.0}))
    assert [finding.kind for finding in find(report)] == ["validation_bound"]
    report.lines = [Line(Place("train.py", 9, "validation_step"), "validation/forward", seconds=2.9, kind="compile")]
    assert find(report) == []
