"""Other libraries' environments, batched ones, evaluation episodes and actors are seen with no marks."""

import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from queue import Queue

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import TimeLimit

import lightning_prof
from lightning_prof.analysis.findings import find
from lightning_prof.report.clues import Clues
from lightning_prof.report.lines import Line, Place
from tests.plain.toys import parts, plain_ms, train
from tests.rollouts.test_environments import Walk, episodes_ms, in_a_hook, make_env, play, totals
from tests.toys import assert_sound, loader, ms, own_ms, profile, spend, toy_ms

pytestmark = [
    pytest.mark.usefixtures("clock"),
    pytest.mark.filterwarnings("error::lightning_prof._errors.ProfilerWarning"),
]


def in_a_plain_loop(collect, rounds=2):
    model, optimizer = parts()
    with lightning_prof.profile(model, optimizer, warmup_steps=0) as run:
        for _ in range(rounds):
            collect()
            for batch in loader(2):
                train(model, optimizer, batch)
    assert_sound(run.report)
    return run.report


def in_a_trainer(collect, rounds=2):
    return profile(in_a_hook(collect), train=loader(2), max_epochs=rounds)


def outside_steps_ms(report):
    return {path: time for path, time in own_ms(report).items() if path.startswith(("rollout", "validation"))}


LOOPS = pytest.mark.parametrize("loop", [in_a_plain_loop, in_a_trainer])


# Libraries


def old_gym():
    import gym

    class Old(gym.Env):
        def step(self, action):
            spend(2)
            return np.zeros(4), 0.0, False, {}

    env = gym.Wrapper(Old())
    return lambda: env.step(0), 1


def pettingzoo_parallel():
    from pettingzoo import ParallelEnv
    from pettingzoo.utils import BaseParallelWrapper

    class Pair(ParallelEnv):
        def step(self, actions):
            spend(2)
            return {}, {}, {"first": False}, {"first": False}, {}

    env = BaseParallelWrapper(Pair())
    return lambda: env.step({}), 1


def pettingzoo_in_turns():
    from pettingzoo import AECEnv

    class Board(AECEnv):
        def step(self, action):
            spend(2)

    env = Board()
    return lambda: env.step(0), 1


def torchrl_batch():
    from torchrl.envs import BatchSizeTransform, PendulumEnv, StepCounter, TransformedEnv

    class Slow(PendulumEnv):
        def _step(self, state):
            spend(2)
            return super()._step(state)

    env = TransformedEnv(Slow()).append_transform(BatchSizeTransform(batch_size=[8])).append_transform(StepCounter())
    state = env.rand_action(env.reset())
    return lambda: env.step_and_maybe_reset(state.clone()), 8


@pytest.mark.slow
@pytest.mark.parametrize("make", [old_gym, pettingzoo_parallel, pettingzoo_in_turns, torchrl_batch])
def test_each_librarys_steps_are_timed_and_counted(make):
    step, envs = make()
    report = in_a_plain_loop(lambda: [step() for _ in range(5)])
    assert (outside_steps_ms(report), totals(report)["env_steps"]) == ({"rollout/env_step": 20}, 10 * envs)
    assert report.rollouts.policy_calls is None


def torchrl_pendulum():
    from tensordict.nn import TensorDictModule
    from torchrl.envs import CatTensors, PendulumEnv, TransformedEnv, UnsqueezeTransform

    env = TransformedEnv(PendulumEnv())
    env.append_transform(UnsqueezeTransform(-1, in_keys=["th", "thdot"], out_keys=["angle", "speed"]))
    env.append_transform(CatTensors(["angle", "speed"], "observation"))
    return env, TensorDictModule(torch.nn.Linear(2, 1), ["observation"], ["action"])


@pytest.mark.slow
def test_a_policy_that_takes_a_tensordict_has_its_batch_size():
    env, policy = torchrl_pendulum()
    rollouts = in_a_plain_loop(torch.no_grad()(lambda: env.rollout(5, policy))).rollouts
    assert (rollouts.policy_calls, rollouts.policy_batch) == (10, 1)


@pytest.mark.slow
def test_what_torchrls_collector_does_after_its_last_step_is_rollout():
    from torchrl.collectors import Collector

    class Stacking(Collector):
        def _maybe_set_truncated(self, rollout):
            spend(7)
            return super()._maybe_set_truncated(rollout)

    batches = iter(Stacking(*torchrl_pendulum(), frames_per_batch=5))
    report = in_a_plain_loop(lambda: next(batches))
    assert (outside_steps_ms(report), totals(report)["env_steps"]) == ({"rollout": 14}, 10)


def test_the_loop_that_steps_a_librarys_environment_is_not_told_to_use_tensors():
    report = in_a_plain_loop(lambda: [play() for _ in range(20)])
    report.phases["rollout/env_step"].steady_s *= 4
    report.phases["rollout"].steady_s += 0.75 * report.phases["rollout/env_step"].steady_s
    place, seconds = Place("train.py", 5, "play"), report.phases["rollout/env_step"].steady_s
    line = Line(
        place, "rollout/env_step", seconds=seconds, kind="python", loop=replace(place, line=4), python_s=seconds
    )
    report.internal |= Clues(element_loops="train.py:4").as_section()["internal"]
    advice = []
    for call in (None, "pettingzoo.ParallelEnv.step"):
        report.lines = [replace(line, call=call)]
        advice.append("whole tensors" in find(report)[0].advice)
    assert advice == [True, False]


# How many environments, and how large a batch


class Copies(Walk):
    num_envs = 16

    def step(self, action):
        ended = np.zeros(16, bool)
        return np.zeros((16, 4), np.float32), np.zeros(16), ended, ended, {}


class CopiesBehindAProperty(Copies):
    @property
    def num_envs(self):
        raise AssertionError("the user's code was run")


@pytest.mark.parametrize("kind", [Copies, CopiesBehindAProperty])
@pytest.mark.parametrize("wrap", [lambda env: env, gymnasium.Wrapper])
def test_an_environment_with_num_envs_counts_as_that_many(kind, wrap):
    env = wrap(kind())
    assert totals(in_a_plain_loop(lambda: env.step(0)))["env_steps"] == 32


@pytest.mark.parametrize(("envs", "batch"), [(1, 1), (3, 3)])
def test_an_image_with_no_batch_dimension_is_one_observation(envs, batch):
    class Screen(gymnasium.Env):
        def reset(self, **_):
            return np.zeros((12, 8, 8), np.float32), {}

        def step(self, action):
            return self.reset()[0], 0.0, False, False, {}

    screens, policy = [Screen() for _ in range(envs)], torch.nn.Conv2d(12, 1, 3)

    def collect():
        images = [screen.reset()[0] for screen in screens]
        for _ in range(4):
            with torch.no_grad():
                policy(torch.from_numpy(images[0] if envs == 1 else np.stack(images)))
            images = [screen.step(0)[0] for screen in screens]

    assert in_a_plain_loop(collect).rollouts.policy_batch == batch


# Evaluation


@LOOPS
@pytest.mark.parametrize("is_the_same_env", [False, True])
def test_episodes_that_an_evaluation_plays_are_not_collection(loop, is_the_same_env):
    env = make_env()

    def evaluate_policy():
        play(env if is_the_same_env else make_env())

    def collect():
        play(env)
        evaluate_policy()
        evaluate_policy()
        play(env)

    report = loop(collect)
    assert outside_steps_ms(report) == episodes_ms(4) | episodes_ms(4, "validation/rollout")
    assert (totals(report), report.rollouts.policy_calls) == ({"env_steps": 40, "episodes": 4}, 40)
    assert report.phases["validation"].calls == 2


def test_a_mark_says_more_than_a_name():
    @lightning_prof.phase("rollout")
    def evaluate():
        play()

    assert outside_steps_ms(in_a_plain_loop(evaluate)) == episodes_ms(2)


def test_episodes_in_a_loop_that_turns_out_to_be_validation_are_not_counted():
    def collect():
        play()
        for _ in loader(3):
            play()

    assert totals(in_a_plain_loop(collect)) == {"env_steps": 20, "episodes": 2}


# Actors


class Actor:
    """It plays an episode for each request. Time passes only once the learner waits for it."""

    def __init__(self):
        self._requests, self._episodes = Queue(), Queue()
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def _serve(self):
        env = TimeLimit(Walk(), 10)
        while self._requests.get():
            while not self._episodes.not_empty._waiters:
                pass
            play(env)
            self._episodes.put(None)

    def episode(self):
        self._requests.put(True)
        self._episodes.get()

    def close(self):
        self._requests.put(False)
        self._thread.join()


@LOOPS
def test_a_learner_that_waits_for_an_actor_is_starved(loop):
    actor, wait = Actor(), threading.Condition.wait
    try:
        report = loop(actor.episode, rounds=21)
    finally:
        actor.close()
    # The first wait has begun by the time that the actor is known for one.
    assert (report.phases["rollout/wait"].total_s, totals(report)["env_steps"]) == (ms(20 * 55), 210)
    assert [finding.phase for finding in find(report) if "starved" in finding.evidence] == ["rollout/wait"]
    assert threading.Condition.wait is wait


@pytest.mark.parametrize("has_trainer", [True, False])
@pytest.mark.parametrize("is_a_pipe", [True, False])
def test_a_wait_for_an_actors_process(has_trainer, is_a_pipe):
    class Episode:
        def __reduce__(self):
            return take_55_ms, ()

    def receive():
        if is_a_pipe:
            far.send(Episode())
            near.recv()
        else:
            queue.put(Episode())
            queue.get()

    queue, (near, far) = multiprocessing.SimpleQueue(), multiprocessing.Pipe()
    report = profile(in_a_hook(receive), max_epochs=2) if has_trainer else in_a_plain_loop(receive)
    assert own_ms(report) == (toy_ms(20) if has_trainer else plain_ms(4)) | {"rollout/wait": 110}


def take_55_ms():
    spend(55)


def test_a_vector_that_steps_on_a_pool_of_threads_is_counted_once():
    class Pooled(SyncVectorEnv):
        def step(self, actions):
            with ThreadPoolExecutor(1) as pool:
                list(pool.map(lambda env: env.step(0), self.envs))
            return None, None, np.zeros(3, bool), np.zeros(3, bool), {}

    envs = Pooled([Walk] * 3)
    report = in_a_plain_loop(lambda: envs.step(None))
    assert (totals(report)["env_steps"], "rollout/wait" in report.phases) == (6, False)


def test_a_pool_that_plays_an_evaluations_episodes_is_no_actor():
    def episode(learner):
        while not started.is_set() or sys._current_frames()[learner].f_code.co_name != "wait":
            pass
        play()

    def evaluate():
        started.clear()
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(episode, threading.get_ident())
            started.set()
            future.result()

    started = threading.Event()
    report = in_a_plain_loop(evaluate)
    assert (totals(report), "rollout" in report.phases) == ({}, False)


# Steps


@pytest.mark.parametrize("delay", [2, 3])
def test_delayed_updates_do_not_multiply_the_steps(delay):
    critic, actor, temperature = parts(), parts(), parts()
    optimizers = [optimizer for _, optimizer in (critic, actor, temperature)]
    with lightning_prof.profile(optimizer=optimizers) as run:
        for step in range(1, 61):
            train(*critic, torch.ones(4))
            for _ in range(0 if step % delay else delay):
                train(*actor, torch.ones(4))
                train(*temperature, torch.ones(4))
    assert run.report.steps.count == pytest.approx(60, abs=1)


@pytest.mark.parametrize("row", [{"prompt": "Why?"}, {"prompt": [{"role": "user", "content": "Why?"}] * 3}])
def test_a_list_of_uncollated_rows_has_their_number_as_its_size(row):
    model, optimizer = parts()
    with lightning_prof.profile(model, optimizer) as run:
        for _ in torch.utils.data.DataLoader([row] * 48, 8, collate_fn=list):
            train(model, optimizer, torch.ones(4))
    assert run.report.steps.samples_per_step == 8
