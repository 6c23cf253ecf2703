"""A finding says why its phase is costly, and is worth acting on."""

import json
import time
from pathlib import Path

import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, Dataset

import lightning_prof
from lightning_prof import ProfilerSuite, Report, phase
from lightning_prof.analysis.findings import find
from lightning_prof.report.clues import Clues
from lightning_prof.report.findings import Failure
from lightning_prof.report.lines import Line, Place, SampledStack
from lightning_prof.report.ranks import Hang
from tests.analysis.planted import Job, fit, marked_line, rows
from tests.analysis.test_advice import paced
from tests.plain.toys import parts, train
from tests.processes import python
from tests.rollouts.test_environments import Walk, make_env, play
from tests.toys import Rows, Toy, loader, profile, spend

pytestmark = pytest.mark.usefixtures("clock")
PLACE = Place("data.py", 7, "__getitem__")


def plain(loop):
    model, optimizer = parts()
    with lightning_prof.profile(model, optimizer) as run:
        loop(lambda batch: train(model, optimizer, batch), model)
    return run.report


def slow_loader(milliseconds, batch_size=2, batches=40):
    class Slow(Rows):
        def __getitem__(self, index):
            spend(milliseconds)
            return super().__getitem__(index)

    return loader(batches, batch_size, Slow)


def with_clues(report, **clues):
    report.internal |= Clues(**clues).as_section()["internal"]
    return report


# Loading


@pytest.mark.parametrize("through_a_helper", [False, True])
def test_an_iterator_for_each_step(through_a_helper):
    def first_of(batches):
        for batch in batches:
            return batch
        return None

    def loop(step, model):
        batches = slow_loader(15)
        for _ in range(40):
            step(first_of(batches) if through_a_helper else next(iter(batches)))

    [finding] = plain(loop).findings
    assert ("iterator" in finding.advice, finding.changes) == (True, [])


def test_what_is_built_for_each_sample(sampled_clock):
    class Builds(Dataset):
        def __len__(self):
            return 80

        def __getitem__(self, index):
            table = json.loads("[1.0]")  # the cause
            return torch.full((64, 8), table[0] * index)

    sampled_clock.slow_down(json.JSONDecoder, "decode", 10)
    [finding] = fit(Job(), DataLoader(Builds(), batch_size=None)).findings
    assert (finding.place.line, finding.changes) == (marked_line(Builds), [])
    assert "Do that once" in finding.advice


@pytest.mark.parametrize(("sample_ms", "batch_size", "says"), [(0.03, 1024, "whole batches"), (1, 32, "num_workers=")])
def test_brief_samples_are_to_be_taken_as_a_batch(sample_ms, batch_size, says):
    report = profile(train=slow_loader(sample_ms, batch_size))
    report.system.cpus_per_rank, report.cpu, report.settings.dataset = 8, None, None
    [finding] = find(report)
    assert says in finding.advice


def test_the_gain_of_workers_is_what_they_could_hide():
    report = profile(train=slow_loader(150))
    report.system.cpus_per_rank, report.cpu, report.settings.dataset = 2, None, None
    [finding] = find(report)
    assert finding.seconds_lost == pytest.approx(40 * (0.301 / 2 + 0.0305))
    assert "took 12.0 s (91% of the run), 301 ms per step" in finding.evidence


def test_batches_that_are_too_brief_for_workers_may_still_be_cheaper():
    report = profile(train=slow_loader(0.6, batches=400))
    for path in ("gradient/forward", "gradient/backward", "gradient/optimizer", "gradient/transfer"):
        report.phases["gradient"].steady_s -= report.phases.pop(path).steady_s
    report.system.cpus_per_rank, report.cpu, report.settings.dataset = 8, None, None
    [finding] = find(report)
    assert ("cheaper" in finding.advice, finding.changes) == (True, [])


class Caches(Rows):
    cache = None

    def __getitem__(self, index):
        if self.cache is None:
            self.cache = {}
        return self.fetch(index)

    def fetch(self, index):
        self.cache[index] = self.rows[index]
        return self.cache[index]


class CopiesFromABuffer(Rows):
    def __getitem__(self, index):
        sample = {}
        sample[index] = self.rows
        self.rows = self.rows + 1
        return sample[index][index]


@pytest.mark.parametrize(("kind", "changing"), [(Caches, []), (CopiesFromABuffer, ["CopiesFromABuffer.rows"])])
def test_a_cache_is_no_reason_against_workers(kind, changing):
    assert profile(train=loader(kind=kind)).settings.dataset.changing == changing


def passes(*loaders):
    def loop(step, model):
        for _ in range(3):
            for batch in loaders[0]:
                step(batch)
            with torch.no_grad():
                for batches in loaders:
                    for batch in batches:
                        model(batch)

    return plain(loop)


def test_one_loader_gets_one_answer():
    [finding] = passes(slow_loader(30)).findings
    assert (finding.kind, "The same loader" in finding.evidence) == ("input_bound", True)


def test_a_second_pass_over_the_training_set():
    [finding] = passes(loader(60), loader(20)).findings
    assert "75% of its batches are a second pass" in finding.evidence
    assert finding.seconds_lost == pytest.approx(3 * 60 * 0.005)


@pytest.mark.parametrize("has_a_line", [True, False])
def test_a_stuck_worker_is_a_hang_after_the_loaders_timeout(has_a_line):
    report = profile(train=slow_loader(150))
    report.status, report.error = "failed", Failure("RuntimeError", "DataLoader timed out after 3 seconds")
    if has_a_line:
        report.hang = Hang(9.0, "gradient/data", place=PLACE, source="with self.lock:", where="worker")
    [finding] = find(report)
    assert (finding.kind, "spawn" in finding.advice, "self.lock" in finding.advice) == ("hang", True, has_a_line)


# Work that the user has asked for


@pytest.mark.parametrize(("batches", "kinds"), [(30, []), (120, ["validation_bound"])])
def test_validation_with_no_waste_needs_a_third_of_the_run(batches, kinds):
    assert [finding.kind for finding in profile(train=loader(40), val=loader(batches), max_epochs=3).findings] == kinds


def test_validation_one_sample_at_a_time():
    [finding] = profile(train=loader(40, 32), val=loader(60, 1), max_epochs=3).findings
    assert "batch_size=32" in finding.advice


def test_validation_that_joins_all_the_logits():
    report = profile(train=loader(40), val=loader(60), max_epochs=3)
    assert report.findings == []
    place = Place("/site-packages/transformers/trainer_pt_utils.py", 1, "torch_pad_and_concatenate")
    report.lines = [Line(place, "validation/forward", seconds=0.7, kind="arithmetic")]
    [finding] = find(report)
    assert ("preprocess_logits_for_metrics" in finding.advice, finding.seconds_lost) == (True, pytest.approx(0.7))


class Probe(Toy):
    def __init__(self, is_frozen=True, buffer=0):
        super().__init__()
        self.encoder, self.buffer = nn.Linear(100, 100).requires_grad_(not is_frozen), buffer

    def on_save_checkpoint(self, checkpoint):
        checkpoint["replay"] = torch.zeros(self.buffer)
        spend(400)


@pytest.mark.parametrize(
    ("options", "says"),
    [({}, "frozen weights"), ({"buffer": 100_000}, "its entry 'replay'"), ({"is_frozen": False}, None)],
)
def test_what_fills_a_checkpoint(options, says):
    report = profile(Probe(**options), ModelCheckpoint(), train=loader(40), max_epochs=3, enable_checkpointing=True)
    assert [says in finding.evidence for finding in report.findings] == ([] if says is None else [True])


def test_frozen_weights_that_a_plain_loop_saves():
    def loop(step, model):
        model.encoder = nn.Linear(100, 100)  # no optimizer has it
        for batch in loader():
            step(batch)
        torch.save({"model": model.state_dict(), "epoch": 1}, "last.pt")

    clues = Clues.of(plain(loop))
    assert (clues.checkpoint_bytes, clues.frozen_bytes) == (4 * 10_105, 4 * 10_100)


def collecting(action):
    def loop(step, model):
        for _ in range(30):
            action()
            step(torch.ones(2, 4))

    return plain(loop)


def test_a_large_share_of_rollouts_is_only_a_row():
    assert collecting(phase("rollout")(lambda: spend(300))).findings == []


def test_a_line_that_waits_in_a_rollout(sampled_clock):
    def simulate():
        with phase("rollout"):
            time.sleep(0.1)  # the cause

    [finding] = collecting(simulate).findings
    assert (finding.kind, finding.place.line) == ("rollout_bound", marked_line(simulate))


@pytest.mark.parametrize(
    ("batch", "envs", "says"),
    [(1, 1, "make_vec"), (4, 4, "16 in place of 4"), (1, 8, "once for all 8 environments"), (64, 64, None)],
)
def test_the_policys_batch(batch, envs, says):
    report = with_clues(collecting(play), envs=envs, env_class="Batched")
    report.rollouts.policy_batch, report.system.cpus_per_rank = batch, 1
    findings = find(report)
    assert [says in finding.advice for finding in findings] == ([] if says is None else [True])
    assert [finding.seconds_lost for finding in findings] == [pytest.approx(0.9 * (1 - batch / 16))] * len(findings)


@pytest.mark.parametrize(
    ("env_class", "worker_cpu_s", "says"),
    [
        ("AsyncVectorEnv", 0.0022, "in the training process"),
        ("AsyncVectorEnv", 0.016, None),
        ("SyncVectorEnv", 0.0, "worker processes"),
        ("CartPoleVectorEnv", 0.0, None),
    ],
)
def test_where_environments_belong(env_class, worker_cpu_s, says):
    env = make_env()
    env.reset()
    report = collecting(lambda: [env.step(0) for _ in range(30)])
    report.system.cpus_per_rank = 8
    findings = find(with_clues(report, envs=8, env_class=env_class, worker_cpu_s=worker_cpu_s))
    assert [says in finding.advice for finding in findings] == ([] if says is None else [True])


def test_a_vector_is_known_inside_its_wrappers():
    envs = RecordEpisodeStatistics(SyncVectorEnv([Walk] * 3))
    envs.reset()
    clues = Clues.of(collecting(lambda: envs.step([0] * 3)))
    assert (clues.env_class, clues.env_library, clues.envs) == ("SyncVectorEnv", "gymnasium", 3)


def test_tensor_operations_in_a_gradient_hook(sampled_clock):
    def watch(gradient):
        torch.isfinite(gradient)  # the cause

    sampled_clock.slow_down(torch, "isfinite", 10, "native")
    job = Job()
    job.net[0].weight.register_hook(watch)
    [finding] = fit(job, rows(80)).findings
    assert (finding.kind, finding.place.line) == ("hot_line", marked_line(watch))


# Near a threshold, and more work


@pytest.mark.parametrize(("swing", "kinds"), [(0, ["slow_hook"]), (3, [])])
def test_a_cost_is_judged_with_its_uncertainty(swing, kinds):
    report = paced(forward=lambda step: 30, hook=lambda step: 7.5 + (swing if step // 12 % 2 else -swing))
    assert [finding.kind for finding in report.findings] == kinds


@pytest.mark.parametrize(("episodes_grow", "kinds"), [(True, []), (False, ["slowdown"])])
def test_longer_episodes_are_no_slowdown(episodes_grow, kinds):
    def loop(step, model):
        env = make_env()
        env.reset()
        for number in range(120):
            for _ in range(1 + number // 10 if episodes_grow else 1):
                env.step(0)
            spend(number / 2)
            step(torch.ones(2, 4))

    report = plain(loop)
    report.system.cpus_per_rank = 1
    assert [finding.kind for finding in find(report)] == kinds


@pytest.mark.parametrize(("episodes_grow", "kinds"), [(True, []), (False, ["slowdown"])])
def test_a_backward_pass_may_outgrow_its_episodes(episodes_grow, kinds):
    def loop(step, model):
        env = make_env()
        env.reset()
        for number in range(120):
            for _ in range(1 + number // 40 if episodes_grow else 1):
                env.step(0)
            batch = torch.ones(2, 4, requires_grad=True)
            batch.register_hook(lambda gradient, number=number: spend(2 * number))
            step(batch)

    assert [finding.kind for finding in find(plain(loop))] == kinds


def test_pauses_that_come_more_often_are_no_slowdown():
    pauses = {20 * stretch + 3 * number for stretch in range(6) for number in range(stretch)}
    assert [finding.kind for finding in paced(forward=lambda step: 200 * (step in pauses)).findings] == ["stall"]


def test_a_line_that_grows_with_the_sequences_is_no_slowdown():
    report = paced(forward=lambda step: step / 30, backward=lambda step: step / 3, hook=lambda step: 12 + step / 2)
    path = "hooks/Paced.on_train_batch_start"
    report.lines = [Line(PLACE, path, seconds=report.phases[path].total_s, growth_s=0.06)]
    report.blocks = [block for block in report.blocks if block.steps]
    for block in report.blocks:
        block.phases["gradient/forward"] = block.phases["gradient/backward"] / 2
    assert "slowdown" not in [finding.kind for finding in find(report)]


# The place, and `ignore`


def test_a_librarys_line_leads_with_the_users_call_of_it():
    report = paced(forward=lambda step: 20)
    theirs, ours = Place("/site-packages/zoo/loss.py", 40, "score"), Place("/project/train.py", 9, "main")
    report.lines = [Line(theirs, "gradient/forward", seconds=2.4)]
    report.samples.frames, report.samples.stacks = [ours, theirs], [SampledStack("gradient/forward", [0, 1], 2.4)]
    [finding] = find(report)
    assert (finding.place, "loss.py:40" in finding.evidence) == (ours, True)


@pytest.mark.parametrize("by", ["kind", "line", "another line"])
def test_ignore(by, sampled_clock, capsys):
    def waits(module):
        time.sleep(0.01)  # the cause

    entry = {"kind": "hot_line", "line": f"analysis/test_worth.py:{marked_line(waits)}"}
    suite = ProfilerSuite(ignore=[entry.get(by, f"worth.py:{marked_line(waits)}")])
    report = fit(Job(waits), rows(80), suite=suite)
    assert (len(report.findings), report.ignored_findings) == ((0, 1) if by in entry else (1, 0))
    printed = capsys.readouterr().out
    assert ("1 finding ignored" in printed, "No findings" in printed) == (by in entry, False)


@pytest.mark.parametrize(
    ("ignore", "says"), [("hot_line", "must be a list"), (["hotline"], "Did you mean 'hot_line'"), (["a.py"], "a.py")]
)
def test_a_bad_ignore_is_refused(ignore, says):
    with pytest.raises(ValueError, match=says):
        lightning_prof.profile(ignore=ignore)


@pytest.mark.slow
def test_the_commands_ignore_joins_the_scripts_own():
    Path("train.py").write_text("import lightning_prof\nwith lightning_prof.profile(ignore=['stall']):\n    pass\n")
    python("-m", "lightning_prof", "run", "--ignore", "hot_line", "--ignore", "a.py:3", "train.py")
    assert Report.load("profile").settings.ignore == ["a.py:3", "hot_line", "stall"]
