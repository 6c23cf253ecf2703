"""Which steps get a close look, and what the profiler says that it has cost."""

import random
from collections import Counter
from dataclasses import replace
from statistics import fmean

import pytest
import torch

from lightning_prof import ProfilerSuite, Report, compare
from lightning_prof.analysis.findings import find
from lightning_prof.collectors import overhead
from lightning_prof.engine import run as engine
from lightning_prof.recording.budget import FIRST_LOOKS, Budget, Looks
from lightning_prof.sampler.ticks import Schedule
from tests.analysis.test_stored_reports import SCHEMA_1
from tests.toys import STEP_MS, Toy, loader, profile, spend


def looked_at(steps, step_s=0.001, cost_s=0.0002, is_kept=True):
    """The steps that get a close look. `step_s` may be a function of the step."""
    budget, now, chosen = Budget(lambda: 0.0), 0.0, []
    budget.is_kept = is_kept
    looks = Looks(budget)
    for step in range(steps):
        looks.choose(now)
        now += step_s(step) if callable(step_s) else step_s
        if looks.is_close:
            budget.spent_s += cost_s
            chosen.append(step)
    return chosen


def test_quick_steps_are_all_looked_at_until_there_is_evidence_and_then_rarely():
    chosen = looked_at(100_000)
    assert chosen[:FIRST_LOOKS] == list(range(FIRST_LOOKS))
    assert len([step for step in chosen if step >= 50_000]) == pytest.approx(50_000 / 128, rel=0.15)


@pytest.mark.parametrize("options", [{"step_s": 0.05}, {"is_kept": False}], ids=["slow steps", "time_every_step"])
def test_every_step_is_looked_at(options):
    assert looked_at(5000, **options) == list(range(5000))


def test_steps_that_become_slow_are_all_looked_at_again():
    chosen = looked_at(8000, lambda step: 0.001 if step < 5000 else 1.0)
    assert chosen[-1000:] == list(range(7000, 8000))


@pytest.mark.parametrize("period", [2, 4, 8, 50])
def test_the_choice_keeps_time_with_nothing(period):
    chosen = looked_at(1_000_000)
    counts = Counter(step % period for step in chosen)
    assert all(counts[place] == pytest.approx(len(chosen) / period, rel=0.3) for place in range(period))


@pytest.mark.parametrize("seed", [0, 1, 42])
def test_the_choice_does_not_follow_a_program_that_draws_once_a_step(seed):
    generator = random.Random(seed)
    drawn = [generator.random() for _ in range(20_000)]
    assert fmean(drawn[step] for step in looked_at(20_000)) == pytest.approx(0.5, abs=0.06)


def test_ranks_look_at_the_same_steps():
    assert looked_at(20_000, 0.010) == looked_at(20_000, 0.011)
    assert set(looked_at(20_000, 0.002)) < set(looked_at(20_000, 0.010))


def test_the_programs_generators_are_left_alone():
    before = random.getstate(), torch.get_rng_state()
    looked_at(1000)
    assert random.getstate() == before[0]
    assert torch.equal(torch.get_rng_state(), before[1])


def test_overhead_share_is_near_what_was_added(monkeypatch):
    monkeypatch.setattr(engine, "Overhead", lambda recorder, _, sync: overhead.Overhead(recorder, lambda: 0.0, sync))
    report = profile(train=loader(200), suite=ProfilerSuite(warmup_steps=0, record_operators=False))
    added = 1 - 200 * STEP_MS / 1000 / report.wall_s
    assert added > 0.001
    assert report.overhead_share == pytest.approx(added, rel=0.35)


def test_an_older_report_has_no_overhead_and_no_margins():
    report = Report.load(SCHEMA_1)
    assert (report.overhead_share, {phase.margin_s for phase in report.phases.values()}) == (None, {None})


def test_a_trainers_phases_are_exact_on_the_host():
    report = profile(train=loader(300))
    assert {phase.margin_s for phase in report.phases.values()} == {None}


@pytest.mark.parametrize(("cost_s", "settled_gap_s"), [(0.00005, 0.1), (0.0001, 0.2), (0.01, 0.3)])
def test_dear_samples_are_taken_less_often(cost_s, settled_gap_s):
    schedule = Schedule(0.008, 125, 0.1, 0.0, cost_s)
    while schedule.due < 60:
        stands_for_s = schedule.take(schedule.due)
    assert stands_for_s == pytest.approx(settled_gap_s)


class SlowHook(Toy):
    def on_train_batch_end(self, *args):
        spend(8)


def with_margin(report, path, share):
    phase = report.phases[path]
    return replace(report, phases={**report.phases, path: replace(phase, margin_s=share * phase.seconds)})


def test_a_finding_must_hold_at_the_low_end_of_its_interval():
    report, path = profile(SlowHook(), train=loader(100)), "hooks/SlowHook.on_train_batch_end"
    assert "slow_hook" in [finding.kind for finding in find(with_margin(report, path, 0.05))]
    assert "slow_hook" not in [finding.kind for finding in find(with_margin(report, path, 0.8))]


def test_compare_widens_a_sampled_phases_interval():
    report = profile(train=loader(100))
    exact = compare(report, report).phases["gradient/forward"]
    sampled = compare(report, with_margin(report, "gradient/forward", 0.1)).phases["gradient/forward"]
    assert exact.high_percent < 1
    assert (sampled.low_percent, sampled.high_percent) == (pytest.approx(-10, abs=1), pytest.approx(10, abs=1))
