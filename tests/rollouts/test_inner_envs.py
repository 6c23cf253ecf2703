"""The environments inside a vector lose the hook on their step, and no step goes uncounted for that."""

import threading

import gymnasium
import pytest
import torch
from gymnasium.vector import SyncVectorEnv

from lightning_prof import profile
from tests.plain.toys import Net
from tests.rollouts.test_environments import Policy, Walk, make_env, play

pytestmark = [
    pytest.mark.usefixtures("clock"),
    pytest.mark.filterwarnings("error::lightning_prof._errors.ProfilerWarning"),
]
STEPS = 300
WALKS_OWN = dict(vars(Walk))


def is_hooked():
    return Walk.step is not WALKS_OWN["step"]


def collect(vector, steps=STEPS):
    for _ in range(steps):
        vector.step(Policy()(torch.zeros(2, 4)).numpy())


def report_of(program):
    model, vector = Net(), SyncVectorEnv([make_env] * 2)
    with profile(model, torch.optim.SGD(model.parameters()), sample_stacks=False) as profiled:
        vector.reset()
        program(vector)
    assert dict(vars(Walk)) == WALKS_OWN
    assert "__init_subclass__" not in vars(gymnasium.Env)
    return profiled.report


def test_the_hook_comes_off_and_the_vector_is_timed_as_before():
    def program(vector):
        assert is_hooked()
        collect(vector)
        assert not is_hooked()
        collect(vector, 30)

    report = report_of(program)
    resets = 2 * 330 // 11  # each takes the place of a step
    assert report.counts["env_steps"].total == 2 * 330
    assert report.phases["rollout/env_step"].seconds == pytest.approx((2 * 330 - resets) * 0.002)
    assert report.phases["rollout/env_reset"].seconds == pytest.approx((2 + resets) * 0.005)


class Doubled(gymnasium.Wrapper):
    """It has no `reset` of its own, so a layer inside it is the first to be called."""

    def step(self, action):
        self.env.step(action)
        return self.env.step(action)


@pytest.mark.parametrize("on_a_thread", [False, True])
@pytest.mark.parametrize("make", [make_env, lambda: Doubled(Walk())])
def test_a_single_environment_that_comes_later_is_counted_from_its_first_step(make, on_a_thread):
    def program(vector):
        collect(vector)
        actor = threading.Thread(target=play, args=[make()])
        if on_a_thread:
            actor.start()
            actor.join()
        else:
            actor.run()

    assert report_of(program).counts["env_steps"].total == 2 * STEPS + 10


@pytest.mark.parametrize("on_a_thread", [False, True])
def test_one_that_was_reset_long_before_its_first_step_keeps_its_hook(on_a_thread):
    def program(vector):
        single = make_env()
        actor = threading.Thread(target=single.reset)
        if on_a_thread:
            actor.start()
            actor.join()
        else:
            actor.run()
        collect(vector)
        single.step(0)

    assert report_of(program).counts["env_steps"].total == 2 * STEPS + 1


def test_one_that_the_program_has_dropped_does_not():
    def program(vector):
        play()
        collect(vector)
        assert not is_hooked()

    report_of(program)


def test_a_run_inside_the_run_sees_single_environments():
    def program(vector):
        collect(vector)
        model = Net()
        with profile(model, torch.optim.SGD(model.parameters()), sample_stacks=False, dirpath="inner") as inner:
            play()
        assert inner.report.counts["env_steps"].total == 10

    report_of(program)
