"""Environments and policies are seen with no marks."""

import inspect
from contextlib import nullcontext
from pathlib import Path

import cloudpickle
import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit
from torch.utils.data import DataLoader, IterableDataset

import lightning_prof
from lightning_prof import PhaseBreakdown, ProfilerSuite, Report, count, phase
from lightning_prof.analysis.rollouts import RolloutFigures
from lightning_prof.hooks.env_results import episodes_ended
from tests.plain.toys import parts, plain_ms, train
from tests.processes import python, run_script
from tests.toys import Toy, assert_sound, full_report, loader, own_ms, profile, spend, toy_ms, weights

pytestmark = [
    pytest.mark.usefixtures("clock"),
    pytest.mark.filterwarnings("error::lightning_prof._errors.ProfilerWarning"),
]


class Walk(gymnasium.Env):
    """A step takes 2 ms and a reset 5."""

    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (4,)), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        spend(5)
        return np.zeros(4, np.float32), {}

    def step(self, action):
        spend(2)
        return np.zeros(4, np.float32), 1.0, False, False, {}


def make_env():
    return RecordEpisodeStatistics(TimeLimit(Walk(), 10))


class Policy(torch.nn.Module):
    """A call takes 3 ms."""

    def forward(self, observations):
        spend(3)
        return torch.zeros(observations.shape[:-1], dtype=torch.long)


def play(env=None, policy=None, between_ms=0):
    """One episode of 10 steps."""
    env, policy = env or make_env(), policy or Policy()
    observation, _ = env.reset()
    for _ in range(10):
        with torch.no_grad():
            action = policy(torch.as_tensor(observation))
        observation, *_ = env.step(action.numpy())
        spend(between_ms)


def episodes_ms(episodes, under="rollout"):
    return {f"{under}/{name}": each * episodes for name, each in (("env_reset", 5), ("policy", 30), ("env_step", 20))}


def totals(report):
    return {name: one.total for name, one in report.counts.items()}


def in_a_hook(action):
    class Collects(Toy):
        def on_train_epoch_start(self):
            action()

    return Collects()


def in_a_plain_loop(action, iterations=2, **options):
    model, optimizer = parts()
    with lightning_prof.profile(model, optimizer, warmup_steps=0, **options) as run:
        for _ in range(iterations):
            action()
            for batch in loader():
                train(model, optimizer, batch)
    assert_sound(run.report)
    return run.report


@pytest.mark.parametrize("has_trainer", [True, False])
def test_a_wrapped_environment_is_filed_and_counted_once(has_trainer, capsys):
    report = profile(in_a_hook(play), max_epochs=2) if has_trainer else in_a_plain_loop(play)
    assert own_ms(report) == (toy_ms if has_trainer else plain_ms)(20) | episodes_ms(2)
    assert totals(report) == {"env_steps": 20, "episodes": 2}
    assert [report.phases[f"rollout/{name}"].calls for name in ("env_reset", "policy", "env_step")] == [2, 20, 20]
    shares = pytest.approx({"reset": 5 / 55, "policy": 30 / 55, "env": 20 / 55})
    rates = pytest.approx(20 / 0.110), pytest.approx(20 / report.wall_s)
    assert RolloutFigures.of(report) == RolloutFigures(*rates, 2, 1.0, 1.0, shares)
    assert "182 env steps/s while collecting · policy batch 1 · 2 episodes" in capsys.readouterr().out
    printed = " ".join(full_report(capsys).split())
    assert "Rollouts env steps/s, while collecting 182 " in printed
    assert "% of rollout time in policy · step · reset 55% · 36% · 9%" in printed


def test_the_finding_gives_the_policys_batch_and_line():
    report = in_a_plain_loop(lambda: [play() for _ in range(240)], iterations=3)
    [finding] = report.findings
    assert "55% of that is the policy, which is called with batch 1, 2,400 times per iteration." in finding.evidence
    assert "lockstep" in finding.advice
    assert "action = policy(" in Path(finding.place.file).read_text().splitlines()[finding.place.line - 1]


def test_time_between_two_steps_is_the_rollouts_own():
    report = in_a_plain_loop(lambda: play(between_ms=7), iterations=1)
    # What follows the last step cannot be told from what comes before training.
    assert own_ms(report) == plain_ms(10) | episodes_ms(1) | {"rollout": 63, "other": 7}


def test_the_gain_of_more_environments_has_the_loops_own_work_in_it():
    report = in_a_plain_loop(lambda: [play(between_ms=4) for _ in range(240)], iterations=3)
    [finding] = report.findings
    shared_s = report.phases["rollout/policy"].total_s + report.phases["rollout"].self_s
    assert shared_s == pytest.approx(7200 * 0.007, rel=0.01)
    assert finding.seconds_lost == pytest.approx(shared_s * 15 / 16)


def test_a_vector_counts_each_of_its_environments_and_shows_its_resets():
    def action():
        envs = SyncVectorEnv([make_env] * 8)
        play(envs)
        envs.step(np.zeros(8, int))  # each environment is reset in place of this step

    report = in_a_plain_loop(action, iterations=1)
    assert own_ms(report) == plain_ms(10) | {"rollout/env_reset": 80, "rollout/policy": 30, "rollout/env_step": 160}
    assert (totals(report), report.rollouts.policy_batch) == ({"env_steps": 88, "episodes": 8}, 8)


@pytest.mark.parametrize("kind", [bool, np.float32, np.int64])
@pytest.mark.parametrize(
    ("terminated", "truncated", "ended"), [([0, 0], [0, 0], 0), ([0, 0], [0, 1], 1), ([1, 1], [0, 1], 2)]
)
def test_flags_of_any_type_end_episodes(kind, terminated, truncated, ended):
    assert episodes_ended((None, 0.0, np.array(terminated, kind), np.array(truncated, kind), {})) == ended


def test_environments_in_other_processes_are_counted_by_their_vector():
    def action():
        envs = AsyncVectorEnv([make_env] * 2)
        play(envs)
        envs.close()

    assert totals(in_a_plain_loop(action, iterations=1)) == {"env_steps": 20, "episodes": 2}


def test_a_list_of_environments_with_one_call_for_all_has_that_batch():
    def action():
        envs = [Walk() for _ in range(16)]
        [env.reset() for env in envs]
        for _ in range(20):
            with torch.no_grad():
                actions = Policy()(torch.zeros(16, 4))
            [env.step(action) for env, action in zip(envs, actions, strict=True)]

    report = in_a_plain_loop(action)
    assert (report.rollouts.policy_calls, report.rollouts.policy_batch) == (40, 16)
    assert "lockstep" not in report.findings[0].advice


@pytest.mark.parametrize("acts_first", [True, False])
def test_a_step_inside_training_step_leaves_the_loss_in_forward(acts_first):
    env = Walk()

    class Dqn(Toy):
        def training_step(self, batch, batch_idx):
            if acts_first:
                env.step(Policy()(torch.zeros(4)))
            loss = self.layer(batch).mean() + self.loss(batch)
            if not acts_first:
                env.step(0)
            return loss

    module = Dqn()
    module.on_train_start = lambda: env.reset()
    report = profile(module)
    acting = {"rollout/policy": 30} if acts_first else {}
    assert own_ms(report) == toy_ms(10) | acting | {"rollout/env_reset": 5, "rollout/env_step": 20}
    assert report.rollouts.policy_calls == (10 if acts_first else None)


@pytest.mark.parametrize("is_marked", [True, False])
def test_a_first_rollout_in_the_loaders_prefetch_is_no_start_up(is_marked):
    class Experience(IterableDataset):
        def __iter__(self):
            with phase("rollout") if is_marked else nullcontext():
                spend(55) if is_marked else play()
            yield from loader()

    report = profile(train=DataLoader(Experience(), batch_size=None), max_epochs=2)
    rollouts = {"rollout": 110} if is_marked else episodes_ms(2)
    assert own_ms(report) == toy_ms(20, data=19) | {"gradient/data/start": 1} | rollouts
    assert (report.startup_s, report.steps.count) == (0, 20)


@pytest.mark.parametrize("hook", ["validation_step", "on_validation_epoch_end", None])
def test_evaluation_episodes_stay_in_validation(hook):
    if hook:
        report = profile(type("Evaluates", (Toy,), {hook: lambda *_: play()})(), val=loader(1))
    else:
        report = in_a_plain_loop(phase("validation")(play), iterations=1)
    assert own_ms(report).items() >= episodes_ms(1, "validation/rollout").items()
    assert (report.counts, report.rollouts, "rollout" in report.phases) == ({}, None, False)


def test_the_users_marks_and_counts_win():
    @phase("rollout")
    def action():
        env = make_env()
        env.reset()
        for _ in range(10):
            with phase("act"), torch.no_grad():
                Policy()(torch.zeros(1, 4))
            with phase("expert"):
                Policy()(torch.zeros(99, 4))
            with phase("sim"):
                env.step(0)
            count("env_steps", 4)  # as with a frame skip

    report = in_a_plain_loop(action, iterations=1)
    rollout = {"rollout/env_reset": 5, "rollout/act": 30, "rollout/expert": 30, "rollout/sim": 20}
    assert own_ms(report) == plain_ms(10) | rollout
    assert totals(report) == {"env_steps": 40, "episodes": 1}
    assert (report.rollouts.policy_calls, report.rollouts.policy_batch) == (10, 1)


def test_the_option_turns_it_off():
    report = profile(in_a_hook(play), PhaseBreakdown(detect_envs=False))
    assert (report.counts, "rollout" in report.phases) == ({}, False)
    assert in_a_plain_loop(play, detect_envs=False).counts == {}


def test_a_class_that_comes_late_is_seen_and_all_is_put_back_after_an_error():
    def state():
        hooks = dict(torch.nn.modules.module._global_forward_pre_hooks)
        return [dict(vars(kind)) for kind in (Walk, gymnasium.Env, TimeLimit)], hooks

    def action():
        class Late(Walk):
            def step(self, action):
                spend(100)
                raise OSError("the simulator has gone")

        late.append(Late)
        assert inspect.signature(Walk.reset) == signature
        assert b"this_thread" not in cloudpickle.dumps(Late)  # which sends it to a worker by value
        play(Late())

    late, before, signature = [], state(), inspect.signature(Walk.reset)
    with pytest.raises(OSError, match="has gone"):
        in_a_plain_loop(action)
    report = Report.load("profile")
    assert (report.error.phase, own_ms(report)["rollout/env_step"]) == ("rollout/env_step", 100)
    assert state() == before
    assert not hasattr(late[0].step, "__wrapped__")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["module", "function"])
def test_a_compiled_policy_is_compiled_once_and_training_is_the_same(kind):
    def run(is_profiled):
        torch.compiler.reset()
        graphs, (model, optimizer) = [], parts()
        network = torch.nn.Sequential(model.layer, torch.nn.Tanh())
        target = network if kind == "module" else lambda observation: network(observation)
        policy = torch.compile(target, backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
        with lightning_prof.profile(model, optimizer) if is_profiled else nullcontext():
            for batch in loader():
                play(Walk(), policy)
                train(model, optimizer, batch)
                with torch.no_grad():
                    model.layer(batch)
                    policy(torch.zeros(4))
        return len(graphs), weights(model).tolist()

    assert run(is_profiled=True) == run(is_profiled=False)


def test_on_a_gpu_the_policys_kernels_are_the_policys(cuda):
    class OnDevice(Policy):
        def forward(self, observations):
            cuda.launch(8)
            cuda.synchronize()
            return torch.zeros((), dtype=torch.long)

    suite = ProfilerSuite(warmup_steps=0)
    report = profile(in_a_hook(lambda: play(policy=OnDevice())), suite=suite)
    assert report.phases["rollout/policy"].device_s == pytest.approx(0.080)


SCRIPT = """
import sys, torch
model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters())
if "--plays" in sys.argv:
    import gymnasium
    env = gymnasium.make("CartPole-v1")
    observation, _ = env.reset(seed=0)
    for step in range(5):
        observation, *_ = env.step(step % 2)
for _ in range(5):
    model(torch.ones(4)).sum().backward()
    optimizer.step()
print("gymnasium" in sys.modules)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "arguments", "env_steps"), [([], ["--plays"], 5), (["--no-detect-envs"], ["--plays"], 0), ([], [], 0)]
)
def test_under_run(options, arguments, env_steps):
    Path("plays.py").write_text(SCRIPT)
    result = python("-m", "lightning_prof", "run", *options, "plays.py", *arguments)
    assert result.stdout.startswith(str(bool(arguments)))
    assert totals(Report.load("profile")).get("env_steps", 0) == env_steps


@pytest.mark.slow
def test_two_ranks_sum_their_steps():
    source = """
        import torch
        from lightning_prof import ProfilerSuite
        from tests.rollouts.test_environments import Policy, Walk
        from tests.toys import Toy, loader, trainer

        class Dqn(Toy):
            def on_train_start(self):
                Walk().reset()

            def training_step(self, batch, batch_idx):
                for _ in range(1 + self.global_rank):
                    Walk().step(Policy()(torch.zeros(4)))
                return self.loss(batch)

        trainer(ProfilerSuite(dirpath="out"), strategy="ddp_fork", devices=2, limit_val_batches=0).fit(Dqn(), loader())
    """
    run_script(source)
    report = Report.load("out")
    assert (totals(report)["env_steps"], report.rollouts.policy_calls, report.rollouts.updates) == (15, 5, 5)
