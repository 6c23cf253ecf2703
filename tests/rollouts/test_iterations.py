"""Where rollouts and updates alternate, one round of both is the unit."""

import gzip
from itertools import count
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

import lightning_prof
from lightning_prof import CallGraph, TraceCapture, phase
from lightning_prof.collectors.captures import rounds
from tests.plain.toys import parts, train
from tests.rollouts.test_environments import Policy, Walk, in_a_hook, make_env, play
from tests.toys import assert_sound, loader, logged_rows, ms, one_warning, own_ms, profile, spend

pytestmark = [
    pytest.mark.usefixtures("clock"),
    pytest.mark.filterwarnings("error::lightning_prof._errors.ProfilerWarning"),
]
BATCH = torch.ones(6, 4)
ROLLOUT_MS, UPDATE_MS = 55, 28


def marked():
    with phase("rollout"):
        spend(ROLLOUT_MS)


def alternate(collect=play, updates=10, iterations=4, between=lambda model: None, **options):
    model, optimizer = parts()
    with lightning_prof.profile(model, optimizer, dirpath="out", **options) as run:
        for _ in range(iterations):
            collect()
            between(model)
            for _ in range(updates):
                train(model, optimizer, BATCH)
    assert_sound(run.report)
    return run.report


@pytest.mark.parametrize("collect", [play, marked])
def test_a_round_is_an_iteration_in_a_loop_with_no_epochs(collect):
    report = alternate(collect)
    assert (report.iterations.count, report.iterations.averaged, report.iterations.epochs) == (4, 3, 1)
    assert report.phases["rollout"].iteration_s == ms(ROLLOUT_MS)
    assert report.phases["gradient"].iteration_s == ms(10 * UPDATE_MS)
    assert [block.steps + block.untimed_steps for block in report.iterations.blocks] == [10] * 4


def test_several_passes_over_one_rollout_are_one_iteration():
    model, optimizer = parts()
    with lightning_prof.profile(model, optimizer, warmup_steps=0) as run:
        for _ in range(3):
            play()
            for _ in range(2):
                for batch in loader(5):
                    train(model, optimizer, batch)
        play()  # no update follows it
    assert (run.report.iterations.count, run.report.iterations.epochs) == (3, 6)
    assert run.report.phases["rollout"].iteration_s == ms(ROLLOUT_MS)


def test_one_rollout_or_one_in_each_epoch_leaves_the_epochs():
    assert alternate(iterations=1).iterations.epochs is None
    iterations = profile(in_a_hook(play), max_epochs=3).iterations
    assert (iterations.count, iterations.epochs) == (3, None)


def test_logged_shares_are_over_whole_rounds():
    profile(in_a_hook(play), logger=(logger := CSVLogger("logs")), max_epochs=4, log_every_n_steps=2)
    rows = logged_rows(logger, "prof/share/rollout")
    round_ms = ROLLOUT_MS + 315
    shares = [row["prof/share/rollout"] for row in rows]
    assert shares[:5] == [pytest.approx(ROLLOUT_MS / (ROLLOUT_MS + 63 * row)) for row in range(1, 6)]
    assert shares[5:] == [pytest.approx(ROLLOUT_MS / round_ms)] * 15
    assert [row["prof/iteration_time_s"] for row in logged_rows(logger, "prof/iteration_time_s")] == [ms(round_ms)] * 3
    rates = [row["prof/counts/env_steps_per_s"] for row in rows]
    assert rates[5:] == [pytest.approx(10_000 / round_ms)] * 15
    assert len(logged_rows(logger, "prof/step_time_s")) == 20


def test_shares_go_on_once_the_rollouts_have_stopped():
    def in_two_epochs():
        if module.current_epoch < 2:
            with phase("rollout"):
                spend(5)

    module = in_a_hook(in_two_epochs)
    profile(module, logger=(logger := CSVLogger("logs")), max_epochs=6, log_every_n_steps=10)
    assert [row["prof/share/rollout"] for row in logged_rows(logger, "prof/share/rollout")][-2:] == [0, 0]


# Between a rollout and its updates


def advantages(model):
    with torch.no_grad():
        model(BATCH)
    spend(100)


def advantages_in_a_module(model):
    class Advantages(torch.nn.Module):
        def forward(self, everything):
            advantages(model)

    Advantages()(torch.ones(60, 4))


@pytest.mark.parametrize("collect", [play, marked])
@pytest.mark.parametrize("between", [advantages, advantages_in_a_module])
def test_work_before_the_updates_is_neither_forward_nor_step_time(collect, between):
    report = alternate(collect, between=between)
    assert own_ms(report)["gradient/forward"] == 4 * 37
    assert (report.steps.max_s, report.steps.samples_per_step) == (ms(UPDATE_MS), 6)
    assert report.phases["other"].iteration_s == ms(104)


def test_a_target_network_after_each_environment_step_stays_in_the_step():
    env = make_env()
    env.reset()
    report = alternate(lambda: env.step(0), updates=1, iterations=9, between=advantages)
    assert (report.steps.min_s, report.steps.samples_per_step) == (ms(UPDATE_MS + 104), 6)


@pytest.mark.parametrize("acts_from", [0, 45], ids=["always acting", "exploring at first"])
def test_the_policys_calls_do_not_make_a_rollout_long(acts_from):
    env, policy, steps = Walk(), Policy(), count()
    env.reset()

    def ten_steps():
        for _ in range(10):
            if next(steps) >= acts_from:
                with torch.no_grad():
                    policy(torch.zeros(4))
            env.step(0)

    report = alternate(ten_steps, updates=1, iterations=12, between=advantages)
    assert (report.steps.min_s, report.steps.max_s) == (ms(UPDATE_MS + 104), ms(UPDATE_MS + 104))


@pytest.mark.parametrize("delay", [2, 3])
def test_an_actors_delayed_updates_share_the_critics_batch(delay):
    (critic, of_critic), (actor, of_actor), env = parts(), parts(), Walk()
    with lightning_prof.profile([critic, actor], [of_critic, of_actor]) as run:
        env.reset()
        for step in range(24):
            env.step(0)
            critic(BATCH).backward()
            of_critic.step()
            for _ in range(delay if step % delay == 0 else 0):
                actor(BATCH).backward()
                of_actor.step()
    assert run.report.steps.samples_per_step == 6


def samples_of(update):
    model, optimizer = parts()
    with lightning_prof.profile(model, optimizer) as run:
        for _ in range(8):
            play()
            update(model)
            optimizer.step()
    return run.report.steps.samples_per_step


def test_accumulated_batches_add_up_and_a_second_loss_does_not():
    def accumulate(model):
        for _ in range(3):
            model(BATCH).backward()

    def critic_and_actor(model):
        model(BATCH).backward()
        model(BATCH * 2).backward()

    assert (samples_of(accumulate), samples_of(critic_and_actor)) == (18, 6)


def test_a_policy_that_keeps_its_graph_gives_no_batch():
    def reinforce(model):
        env, losses = make_env(), []
        env.reset()
        for _ in range(5):
            losses.append(model(torch.ones(4)))
            env.step(0)
        sum(losses).backward()

    assert samples_of(reinforce) is None


def test_returns_are_not_forward_where_the_policy_keeps_its_graph():
    model, optimizer = parts()
    with lightning_prof.profile(model, optimizer) as run:
        for _ in range(8):
            env, losses = make_env(), []
            env.reset()
            for _ in range(20):
                losses.append(model(torch.ones(4)))
                env.step(0)
            spend(50)
            sum(losses).backward()
            optimizer.step()
    assert run.report.steps.max_s == ms(20 * 8 + 16)


def test_a_recurrent_model_gives_no_batch():
    network = torch.nn.GRU(4, 4)
    assert samples_of(lambda model: network(torch.ones(32, 4, 4))[0].sum().backward()) is None


def test_a_policy_and_a_value_network_that_are_updated_in_stretches():
    networks = [parts(), parts()]
    with lightning_prof.profile(optimizer=[optimizer for _, optimizer in networks]) as run:
        for _ in range(10):
            play()
            for network in networks:
                for _ in range(5):
                    train(*network, BATCH)
    assert run.report.steps.count == 95  # only the first stretch shows that they are not stepped together


def test_a_loop_that_collects_nothing_is_not_read_for_its_batch():
    assert alternate(lambda: None).steps.samples_per_step is None


# Captures


def traces():
    return sorted(Path("out").rglob("*.trace.json.gz"))


@pytest.mark.parametrize("has_trainer", [True, False])
def test_the_default_window_holds_a_round(has_trainer):
    if has_trainer:
        report = profile(in_a_hook(play), TraceCapture(dirpath="out"), max_epochs=4)
    else:
        report = alternate(callbacks=[TraceCapture()])
    (capture,), (trace,) = report.captures, traces()
    assert capture.steps == (11 if has_trainer else 10)
    assert gzip.decompress(trace.read_bytes()).count(b'"rollout/env_step"') == 10
    assert all(Path("out", artifact.path).exists() for artifact in report.artifacts)


@pytest.mark.parametrize("iterations", [1, 2])
def test_the_usual_steps_stand_where_no_round_follows(iterations):
    report = alternate(iterations=iterations, callbacks=[TraceCapture()])
    assert [(capture.first_step, capture.steps) for capture in report.captures] == [(3, 3)]
    assert len(traces()) == 1


def test_a_window_that_the_user_has_set_stands():
    report = alternate(callbacks=[CallGraph(start_step=4)])
    assert [(capture.first_step, capture.steps) for capture in report.captures] == [(4, 1)]


def test_a_long_round_is_not_captured_unasked(monkeypatch):
    monkeypatch.setattr(rounds, "_LONGEST_ROUND_S", 0.1)
    with one_warning("holds no rollout, since an iteration of 335 ms"):
        report = alternate(callbacks=[CallGraph()])
    assert [capture.steps for capture in report.captures] == [1]


def test_a_trace_files_the_policys_operators_under_the_rollout():
    class Samples(torch.nn.Module):
        def forward(self, observation):
            return observation.exp().multinomial(1)

    (capture,) = alternate(lambda: play(policy=Samples()), callbacks=[TraceCapture()]).captures
    calls = {
        path: cost.calls for path, costs in capture.operators.items() for cost in costs if "multinomial" in cost.name
    }
    assert calls == {"rollout/policy": 10}
