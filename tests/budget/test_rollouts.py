"""Loops whose environment steps are too quick to watch for free. Each is compared with `time_every_step=True`."""

from contextlib import nullcontext
from functools import partial
from random import Random
from unittest.mock import Mock

import gymnasium
import numpy as np
import pytest
import torch

from lightning_prof import count, phase, profile
from lightning_prof.collectors.overhead import Overhead
from lightning_prof.collectors.rollouts import collector, gap_watch, policy
from lightning_prof.engine import run as engine
from lightning_prof.loops.plain import first_call
from tests.budget.conftest import READING_S
from tests.toys import CLOCK, assert_sound, full_report, one_warning, spend


class Corridor(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (4,)), gymnasium.spaces.Discrete(2)

    def __init__(self, lengths=(37,)):
        self.random, self.lengths, self.left = Random(1), lengths, 0

    def reset(self, *, seed=None, options=None):
        spend(0.3)
        self.left = self.random.choice(self.lengths)
        return np.zeros(4, np.float32), {}

    def step(self, action):
        spend(0.2)
        self.left -= 1
        return np.zeros(4, np.float32), 1.0, self.left == 0, False, {}


class Agent(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.random, self.optimizer = Random(2), torch.optim.SGD(self.parameters(), lr=0.1)

    def forward(self, observations):
        spend(self.random.uniform(0.3, 0.7) if observations.ndim == 1 else 2)
        return super().forward(observations)

    def act(self, env):
        with torch.no_grad():
            self(torch.zeros(4))
        done = env.step(0)[2]
        spend(0.1)
        return done

    def learn(self, updates=4, rows=lambda update: 32):
        spend(5)  # as advantages take, between the rollout and the first step
        for update in range(updates):
            self.optimizer.zero_grad()
            self(torch.zeros(rows(update), 4)).sum().backward()
            self.optimizer.step()


def take_steps(agent, env, steps):
    for _ in range(steps):
        if agent.act(env):
            env.reset()


def fixed_rollouts(agent, kind=Corridor, rounds=30, **learning):
    env = gymnasium.Wrapper(kind())
    env.reset()
    for _ in range(rounds):
        take_steps(agent, env, 64)
        agent.learn(**learning)


def whole_episodes(agent):
    env = Corridor(range(20, 90))
    for _ in range(30):
        env.reset()
        while not agent.act(env):
            pass
        agent.learn()


def rollouts_of_any_length(agent):
    env, random = Corridor(), Random(3)
    env.reset()
    for _ in range(60):
        take_steps(agent, env, random.randrange(10, 60))
        agent.learn(random.randrange(1, 6))


def a_short_last_minibatch(agent):
    fixed_rollouts(agent, rows=lambda update: 8 if update == 3 else 32)


def evaluate(agent, env):
    env.reset()
    while not agent.act(env):
        pass


def evaluations_right_after_rollouts(agent):
    env, other = Corridor(), Corridor((50,))
    env.reset()
    for round_number in range(30):
        take_steps(agent, env, 64)
        if round_number % 7 == 6:
            evaluate(agent, other)
        agent.learn()


def an_update_after_every_fourth_step(agent):
    env = Corridor()
    env.reset()
    for _ in range(400):
        take_steps(agent, env, 4)
        agent.learn(1)


def one_block_around_each_rollout(agent):
    env = gymnasium.vector.SyncVectorEnv([Corridor] * 3)
    env.reset()
    for _ in range(30):
        with torch.no_grad(), phase("rollout"):
            for _ in range(64):
                agent(torch.zeros(4))
                env.step([0, 0, 0])
        agent.learn()


def a_block_around_each_action_and_its_step(agent):
    env = Corridor()
    env.reset()
    for _ in range(30):
        for _ in range(64):
            with torch.no_grad():
                take_steps(agent, env, 1)
        agent.learn()


def environments_in_turn(agent):
    envs = [Corridor((length,)) for length in range(30, 40)]
    for env in envs:
        env.reset()
    for round_number in range(30):
        for _ in range(6):
            for env in envs:
                take_steps(agent, env, 1)
        if round_number % 7 == 6:
            evaluate(agent, envs[0])
            envs[0].reset()
        agent.learn()


def an_update_after_every_step_once_there_is_data(agent):
    env = Corridor()
    env.reset()
    for _ in range(300):
        if env.step(0)[2]:
            env.reset()
    for _ in range(1200):
        take_steps(agent, env, 1)
        agent.learn(1)


def short_rollouts_with_a_last_value(agent):
    env = Corridor()
    env.reset()
    for _ in range(300):
        take_steps(agent, env, 5)
        spend(1)
        with torch.no_grad():
            agent(torch.zeros(4))
        agent.learn(1)


def rollouts_interrupted_at_random(agent, interrupt, chance, seed):
    env, random = Corridor(), Random(seed)
    env.reset()
    for _ in range(30):
        for _ in range(64):
            take_steps(agent, env, 1)
            if random.random() < chance:
                interrupt()
        agent.learn()


def checkpoints_at_odd_places(agent):
    rollouts_interrupted_at_random(agent, lambda: torch.save({}, "checkpoint.pt"), chance=0.003, seed=5)


def a_mark_in_every_gap(agent):
    env = Corridor()
    env.reset()
    for _ in range(30):
        for _ in range(64):
            take_steps(agent, env, 1)
            with phase("rollout/store"):
                spend(0.1)
        agent.learn()


def marks_in_a_third_of_the_gaps(agent):
    def log():
        with phase("logging/episode"):
            spend(0.1)

    rollouts_interrupted_at_random(agent, log, chance=0.3, seed=6)


def evaluate_with_no_reset(agent, env):
    while not env.step(agent(torch.zeros(4)).shape[0])[2]:
        pass


def evaluations_on_the_same_environment_with_no_reset(agent):
    env = gymnasium.wrappers.Autoreset(Corridor())
    env.reset()
    for step in range(1200):
        agent.act(env)
        agent.learn(1)
        if step % 300 == 299:
            with torch.no_grad():
                evaluate_with_no_reset(agent, env)


def collection_on_more_environments_than_evaluation(agent):
    env, single = gymnasium.vector.SyncVectorEnv([partial(Corridor, (10**6,))] * 4), Corridor((64,))
    env.reset()
    for _ in range(20):
        for _ in range(64):
            with torch.no_grad():
                agent(torch.zeros(4, 4))
            env.step([0] * 4)
        agent.learn()
        evaluate(agent, single)


INTERRUPTED = [
    an_update_after_every_fourth_step,
    an_update_after_every_step_once_there_is_data,
    checkpoints_at_odd_places,
    a_mark_in_every_gap,
]


def run(loop, **options):
    agent = Agent()
    with profile(agent, agent.optimizer, record_operators=False, sample_stacks=False, **options) as profiled:
        loop(agent)
    assert_sound(profiled.report)
    assert profiled.report.warnings == []
    return profiled.report


def share(report, path):
    return report.phases[path].seconds / report.wall_s if path in report.phases else 0.0


@pytest.mark.parametrize(
    "loop",
    [
        fixed_rollouts,
        whole_episodes,
        rollouts_of_any_length,
        a_short_last_minibatch,
        evaluations_right_after_rollouts,
        one_block_around_each_rollout,
        a_block_around_each_action_and_its_step,
        environments_in_turn,
        short_rollouts_with_a_last_value,
        marks_in_a_third_of_the_gaps,
        evaluations_on_the_same_environment_with_no_reset,
        collection_on_more_environments_than_evaluation,
        *INTERRUPTED,
    ],
)
def test_sampling_keeps_the_counts_and_the_shares(loop):
    sampled, exact = run(loop), run(loop, time_every_step=True)
    assert {phase.margin_s for phase in exact.phases.values()} == {None}
    assert sampled.phases["rollout/policy"].margin_s is not None
    assert {name: count.total for name, count in sampled.counts.items()} == {
        name: count.total for name, count in exact.counts.items()
    }
    assert (sampled.steps.count, sampled.iterations.count) == (exact.steps.count, exact.iterations.count)
    assert sampled.steps.samples_per_step == pytest.approx(exact.steps.samples_per_step)
    assert sampled.steps.p50_s == pytest.approx(exact.steps.p50_s, rel=0.05)
    assert sampled.rollouts.policy_calls == pytest.approx(exact.rollouts.policy_calls, rel=0.015)
    assert sampled.rollouts.policy_batch == exact.rollouts.policy_batch
    for path in exact.phases.keys() | sampled.phases.keys():
        assert share(sampled, path) == pytest.approx(share(exact, path), abs=0.02), path
        if path.endswith(("env_step", "env_reset", "backward", "optimizer", "validation")):
            assert sampled.phases[path].calls == exact.phases[path].calls, path


class Endless(Corridor):
    """Its step says `truncated` from the 30th on, and `terminated` at the 45th."""

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return super().reset()

    def step(self, action):
        self.steps += 1
        return super().step(action)[0], 1.0, self.steps == 45, self.steps >= 30, {}


@pytest.mark.parametrize("time_every_step", [False, True])
@pytest.mark.parametrize("make", [Endless, lambda: gymnasium.wrappers.TimeLimit(Corridor((45,)), 30)])
def test_an_episode_that_is_played_past_its_time_limit_counts_once(make, time_every_step):
    report = run(partial(fixed_rollouts, kind=make, rounds=45), time_every_step=time_every_step)
    assert report.counts["episodes"].total == 64


@pytest.mark.parametrize("envs", [1, 3])
def test_episodes_of_one_step_all_count(envs):
    def in_turn(agent):
        bandits = [gymnasium.wrappers.TimeLimit(Corridor(), 1) for _ in range(envs)]
        for _ in range(200):
            for env in bandits:
                env.reset()
            for env in bandits:
                agent.act(env)
        agent.learn()

    assert run(in_turn).counts["episodes"].total == 200 * envs


def test_the_policy_of_an_unseen_simulator_is_still_counted_after_an_evaluation():
    def simulating(agent):
        env = Corridor((10**6,))
        env.reset()
        for _ in range(5):
            for _ in range(20):
                with torch.no_grad(), phase("rollout"):
                    agent(torch.zeros(4))
                    count("env_steps")
            agent.learn()
            with phase("validation"):
                take_steps(agent, env, 200)

    assert run(simulating, time_every_step=True).rollouts.policy_calls == 100
    # Where an evaluation ends in a gap that is not watched, the one call before the next count is missed.
    assert 100 - 4 <= run(simulating).rollouts.policy_calls <= 100


def test_only_the_phases_that_a_divided_gap_has_fed_have_a_margin():
    def with_a_margin(loop):
        return {path for path, phase in run(loop).phases.items() if phase.margin_s is not None}

    assert with_a_margin(fixed_rollouts) == {"rollout/policy"}
    both_sides = {"rollout", "rollout/policy", "gradient", "gradient/forward"}
    assert with_a_margin(an_update_after_every_step_once_there_is_data) == both_sides


def test_the_layers_are_not_hooked_through_a_block_that_holds_a_whole_rollout():
    hooked = []

    def collecting_in_one_block(agent):
        env = Corridor((10**6,))
        env.reset()
        for _ in range(3):
            with torch.no_grad():
                for _ in range(500):
                    hooked.append(bool(torch.nn.modules.module._global_forward_pre_hooks))
                    agent.act(env)
            agent.learn()

    assert run(collecting_in_one_block).rollouts.policy_calls == pytest.approx(1500, rel=0.01)
    assert sum(hooked) < 1500 / 5


def test_the_first_update_is_not_looked_out_for_after_each_steps_block(monkeypatch):
    calls, look_out = [], first_call.FirstCallWatch.look_out
    monkeypatch.setattr(first_call.FirstCallWatch, "look_out", lambda watch: calls.append(1) or look_out(watch))
    assert run(a_block_around_each_action_and_its_step).steps.samples_per_step == 32
    assert len(calls) < 30 * 64 / 2


def test_a_policy_that_is_called_in_only_some_gaps():
    calls_s = []

    def exploring(agent):
        env, random = Corridor((10**6,)), Random(4)
        env.reset()
        for _ in range(40):
            for _ in range(64):
                if random.random() < 0.7:
                    began = CLOCK.now
                    with torch.no_grad():
                        agent(torch.zeros(4))
                    calls_s.append(CLOCK.now - began)
                env.step(0)
                spend(0.1)
            agent.learn()

    report = run(exploring)
    estimate = report.phases["rollout/policy"]
    assert estimate.margin_s < 0.05 * report.wall_s
    assert estimate.seconds == pytest.approx(sum(calls_s), abs=estimate.margin_s)
    assert report.rollouts.policy_calls == pytest.approx(len(calls_s), rel=0.2)


@pytest.mark.parametrize(
    ("owner", "method"),
    [(gap_watch.GapWatch, "_watch"), (policy.PolicyWatch, "_note_call"), (collector.RolloutWatch, "_choose_marks")],
    ids=["as it begins", "at the call", "as it ends"],
)
def test_what_watching_a_gap_costs_is_not_taken_for_the_others(owner, method, monkeypatch):
    loop = partial(fixed_rollouts, rounds=100)
    cheap, original = run(loop).phases["rollout/policy"], getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *args: spend(0.3) or original(*args))
    assert run(loop).phases["rollout/policy"].seconds == pytest.approx(cheap.seconds, rel=0.04)


def one_call_for_many_environments(agent, size):
    envs = [Corridor((10**6,)) for _ in range(size)]
    for env in envs:
        env.reset()
    for _ in range(20):
        for _ in range(10):
            with torch.no_grad():
                agent(torch.zeros(size, 4))
            for env in envs:
                env.step(0)
        agent.learn()


def each_action_repeated(agent, size):
    env, random = Corridor(range(50, 200)), Random(7)
    env.reset()
    for _ in range(20):
        for _ in range(10):
            agent(torch.zeros(4))
            for _ in range(random.randrange(size // 2, 2 * size)):
                if env.step(0)[2]:
                    env.reset()
        agent.learn()


@pytest.mark.parametrize("size", [4, 8, 50])
@pytest.mark.parametrize("loop", [one_call_for_many_environments, each_action_repeated])
def test_rare_calls_of_a_policy_are_all_timed(loop, size):
    report = run(partial(loop, size=size))
    policy, usual_ms = report.phases["rollout/policy"], 2 if loop is one_call_for_many_environments else 0.5
    assert (policy.calls, report.rollouts.policy_calls) == (pytest.approx(200, abs=8), policy.calls)
    assert policy.seconds == pytest.approx(policy.calls * usual_ms / 1000, rel=0.05)


def test_the_steps_between_rare_calls_go_the_quick_way(monkeypatch):
    calls, call_begins = [], collector.RolloutWatch.call_begins
    monkeypatch.setattr(collector.RolloutWatch, "call_begins", lambda *args: calls.append(1) or call_begins(*args))
    assert run(partial(one_call_for_many_environments, size=50)).counts["env_steps"].total == 200 * 50
    assert len(calls) < 200 * 50 / 20


def test_a_policy_that_takes_over_from_random_actions_is_counted_from_its_first_call():
    def warming_up(agent):
        env = Corridor()
        env.reset()
        for _ in range(2000):
            if env.step(0)[2]:
                env.reset()
        for _ in range(20):
            take_steps(agent, env, 64)
            agent.learn()

    report = run(warming_up)
    assert report.rollouts.policy_calls == pytest.approx(20 * 64, rel=0.05)
    assert report.phases["rollout/policy"].margin_s is not None


@pytest.mark.parametrize("time_every_step", [False, True])
@pytest.mark.parametrize(("steps", "updates"), [(32, 1), (32, 3), (1, 2), (4, 2)])
@pytest.mark.parametrize("block", [torch.no_grad, nullcontext])
def test_the_work_between_a_rollout_and_its_updates_is_in_no_step(block, steps, updates, time_every_step):
    def training(agent):
        env = Corridor()
        env.reset()
        for _ in range(1000 // (steps + updates)):
            for _ in range(steps):
                with block():
                    agent(torch.zeros(4))
                if env.step(0)[2]:
                    env.reset()
            agent.learn(updates)

    report = run(training, time_every_step=time_every_step)
    assert report.steps.samples_per_step == 32
    assert report.steps.mean_s == pytest.approx(0.002, rel=0.1)


def an_update_that_is_called_off(agent, env, round_number):
    take_steps(agent, env, 32)
    for update in range(4):
        loss = agent(torch.zeros(32, 4)).sum()
        if update == 3 or round_number == 0:
            break
        loss.backward()
        agent.optimizer.step()


def a_last_value_from_the_policys_own_line(agent, env, round_number):
    for step in range(33):
        agent(torch.zeros(4))
        if step < 32:
            env.step(0)
    agent.learn()


@pytest.mark.parametrize("time_every_step", [False, True])
@pytest.mark.parametrize("one_round", [an_update_that_is_called_off, a_last_value_from_the_policys_own_line])
def test_the_policys_calls_with_gradients_are_told_from_the_updates(one_round, time_every_step):
    def training(agent):
        env = Corridor((10**6,))
        env.reset()
        for round_number in range(30):
            one_round(agent, env, round_number)

    report = run(training, time_every_step=time_every_step)
    assert (report.steps.samples_per_step, report.steps.mean_s) == (32, pytest.approx(0.002, rel=0.1))


def test_updates_that_call_the_network_just_as_the_policy_does_have_their_samples():
    def training(agent):
        env = gymnasium.vector.SyncVectorEnv([Corridor] * 8)
        env.reset()
        for step in range(20 * 24):
            output = agent(torch.zeros(8, 4))
            if step % 24 < 20:
                env.step([0] * 8)
            else:
                output.sum().backward()
                agent.optimizer.step()

    assert run(training).steps.samples_per_step == 8


def test_few_of_the_updates_are_hooked(monkeypatch):
    loop = partial(fixed_rollouts, rounds=40, updates=32)
    hooked, note_call = [], first_call.FirstCallWatch.note_call
    monkeypatch.setattr(first_call.FirstCallWatch, "note_call", lambda *args: hooked.append(1) or note_call(*args))
    run(loop, time_every_step=True)
    assert len(hooked) == 40 * 32
    hooked.clear()
    assert run(loop).steps.samples_per_step == 32
    assert len(hooked) < 40 * 32 / 5


@pytest.mark.parametrize("loop", [fixed_rollouts, *INTERRUPTED])
def test_few_of_the_policys_calls_are_hooked(loop, monkeypatch):
    hooked, note_call = [], policy.PolicyWatch._note_call
    monkeypatch.setattr(policy.PolicyWatch, "_note_call", lambda *args: hooked.append(1) or note_call(*args))
    run(loop, time_every_step=True)
    when_exact = len(hooked)
    hooked.clear()
    run(loop)
    assert len(hooked) < when_exact / 5


def test_most_steps_of_a_long_rollout_go_the_quick_way(monkeypatch):
    calls, call_begins = [], collector.RolloutWatch.call_begins
    monkeypatch.setattr(collector.RolloutWatch, "call_begins", lambda *args: calls.append(1) or call_begins(*args))
    assert run(fixed_rollouts).phases["rollout/env_step"].calls == 30 * 64
    assert len(calls) < 30 * 64 / 4


def test_an_error_in_a_quick_step_has_its_phase_and_the_steps_before_it_count():
    class Failing(Corridor):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps == 1500:
                raise OSError("the simulator has crashed")
            return super().step(action)

    agent = Agent()
    with pytest.raises(OSError, match="crashed"), profile(agent, agent.optimizer, sample_stacks=False) as profiled:
        fixed_rollouts(agent, Failing)
    report = profiled.report
    assert (report.error.phase, report.counts["env_steps"].total) == ("rollout/env_step", 1499)
    assert report.rollouts.policy_calls == pytest.approx(1500, rel=0.01)


def test_flags_that_cannot_be_read_in_a_quick_step_are_one_warning():
    class Odd(Corridor):
        steps = 0

        def step(self, action):
            self.steps += 1
            result = super().step(action)
            return (*result[:2], np.zeros(2), np.zeros(3), {}) if self.steps == 1500 else result

    agent, env = Agent(), Odd((10**6,))
    with one_warning("watching the environments"), profile(agent, agent.optimizer, sample_stacks=False) as profiled:
        env.reset()
        for _ in range(30):
            for _ in range(64):
                agent.act(env)
            agent.learn()
    assert (env.steps, profiled.report.steps.count) == (30 * 64, 120)
    assert not torch.nn.modules.module._global_forward_pre_hooks


def test_a_single_environment_is_asked_for_its_size_only_as_its_purpose_changes(monkeypatch):
    monkeypatch.setattr(collector, "envs_in", Mock(wraps=collector.envs_in))
    evaluations = run(environments_in_turn).phases["validation"].calls
    assert collector.envs_in.call_count == 10 + 2 * evaluations


def test_a_vector_that_grows_between_resets_is_counted_at_its_new_size():
    def growing(agent):
        env = gymnasium.vector.SyncVectorEnv([Corridor] * 2)
        for size in range(2, 6):
            env.__init__([Corridor] * size)
            env.reset()
            for _ in range(100):
                env.step([0] * size)
            agent.learn()

    assert run(growing).counts["env_steps"].total == 100 * 14


def test_a_vector_that_takes_the_place_of_a_smaller_one_is_counted_at_its_own_size():
    def growing(agent):
        for size in range(1, 6):
            env = gymnasium.vector.VectorWrapper(gymnasium.vector.SyncVectorEnv([Corridor] * size))
            env.reset()
            for _ in range(100):
                env.step([0] * size)
            del env
            agent.learn()

    assert run(growing).counts["env_steps"].total == 100 * 15


def test_the_policys_line_is_not_read_at_each_step_of_an_evaluation(monkeypatch):
    def evaluating_first(agent):
        evaluate(agent, Corridor((500,)))
        fixed_rollouts(agent, rounds=2)

    monkeypatch.setattr(policy, "calling_place", Mock(wraps=policy.calling_place))
    assert run(evaluating_first, time_every_step=True).rollouts.policy_place.function == "act"
    assert policy.calling_place.call_count < 16


@pytest.mark.parametrize("on_a_device", [False, True])
def test_a_pause_between_two_steps_is_the_rollouts_and_not_the_policys(on_a_device, request):
    if on_a_device:
        request.getfixturevalue("cuda")

    def pausing(agent):
        env = Corridor()
        env.reset()
        for round_number in range(30):
            take_steps(agent, env, 30)
            spend(2000 if round_number == 25 else 0)
            take_steps(agent, env, 34)
            agent.learn()

    paused, usual = run(pausing).phases, run(fixed_rollouts).phases
    assert paused["rollout"].seconds - usual["rollout"].seconds == pytest.approx(2, abs=0.02)
    assert paused["rollout/policy"].seconds == pytest.approx(usual["rollout/policy"].seconds, rel=0.03)


def test_a_mark_inside_an_environment_is_exact():
    class Marked(Corridor):
        def step(self, action):
            with phase("physics"):
                return super().step(action)

    loop = partial(fixed_rollouts, kind=Marked, rounds=10)
    physics = run(loop).phases["rollout/env_step/physics"]
    assert (physics.calls, physics.seconds, physics.margin_s) == (640, pytest.approx(0.128, rel=0.04), None)


def test_wrappers_that_only_pass_a_call_on_count_as_overhead(monkeypatch):
    class WithBlocks(Corridor):
        def step(self, action):
            for _ in range(10):
                with torch.no_grad():
                    pass
            return super().step(action)

    def added_s(kind):
        report = run(partial(fixed_rollouts, kind=kind, rounds=10))
        return report.overhead_share * report.wall_s

    monkeypatch.setattr(engine, "Overhead", lambda recorder, _, sync: Overhead(recorder, lambda: 0.0, sync))
    wrapped_calls = 10 * 64 * 10 * 2  # on this clock, each takes as long as the reading that times its trial
    assert added_s(WithBlocks) - added_s(Corridor) == pytest.approx(wrapped_calls * READING_S, rel=0.1)


def test_the_console_says_what_was_sampled(capsys):
    run(fixed_rollouts)
    assert "rollout/policy was sampled, to within" in full_report(capsys)
    run(fixed_rollouts, time_every_step=True)
    assert "sampled" not in full_report(capsys)


@pytest.mark.parametrize("loop", INTERRUPTED)
def test_on_a_device_interrupted_gaps_keep_their_shares(loop, cuda):
    exact, sampled = run(loop, time_every_step=True), run(loop)
    assert sampled.timeline == "device"
    for path in exact.phases:
        assert share(sampled, path) == pytest.approx(share(exact, path), abs=0.03), path


@pytest.mark.parametrize(("rounds", "steps"), [(1, 2000), (80, 24)])
@pytest.mark.parametrize("waits_in", ["policy", "env_step", None])
def test_on_a_device_a_rollouts_parts_have_their_own_kernels(cuda, waits_in, rounds, steps):
    def launch(part, milliseconds):
        cuda.launch(milliseconds)
        if part == waits_in:
            cuda.synchronize()

    class OnTheDevice(Corridor):
        def step(self, action):
            launch("env_step", 1)
            return super().step(action)

    def training(agent):
        env = OnTheDevice((10**6,))
        env.reset()
        for _ in range(rounds):
            for _ in range(steps):
                with torch.no_grad():
                    agent(torch.zeros(4))
                    launch("policy", 3)
                env.step(0)
                launch("store", 0.5)
            agent.learn()
        cuda.synchronize()

    sampled, exact = run(training), run(training, time_every_step=True)
    for path in ("rollout/policy", "rollout/env_step"):
        assert share(sampled, path) == pytest.approx(share(exact, path), abs=0.03), path


def test_on_a_device_a_pause_in_an_environment_is_its_own(cuda):
    class Pausing(Corridor):
        steps = 0

        def step(self, action):
            self.steps += 1
            spend(2000 if self.steps == 1500 else 0)
            return super().step(action)

    paused, usual = run(partial(fixed_rollouts, kind=Pausing)).phases, run(fixed_rollouts).phases
    assert paused["rollout/env_step"].device_s - usual["rollout/env_step"].device_s == pytest.approx(2, rel=0.05)


def test_on_a_device_few_events_are_recorded_in_a_rollout(cuda, monkeypatch):
    records, launch = [], cuda.launch
    monkeypatch.setattr(cuda, "launch", lambda milliseconds: records.append(1) or launch(milliseconds))
    exact = run(fixed_rollouts, time_every_step=True)
    when_exact = len(records)
    records.clear()
    sampled = run(fixed_rollouts)
    assert len(records) < when_exact / 4
    for path in exact.phases:
        assert share(sampled, path) == pytest.approx(share(exact, path), abs=0.03), path
