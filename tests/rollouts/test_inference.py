"""Time is `forward` only if it belongs to an update."""

import sys
from pathlib import Path

import gymnasium
import pytest
import torch

import lightning_prof
from lightning_prof.collectors.purposes import phase_by_name
from tests.plain.toys import STEP_MS, Net, parts, plain_ms, train
from tests.processes import python
from tests.toys import Toy, assert_sound, loader, ms, own_ms, profile, spend, toy_ms

pytestmark = [
    pytest.mark.usefixtures("clock"),
    pytest.mark.filterwarnings("error::lightning_prof._errors.ProfilerWarning"),
]
BATCH = torch.ones(2, 4)
MODULE = __name__


def run_with(between, steps=8, every=4):
    """`between` gets the model, before every so many steps."""
    model, optimizer = parts()
    with lightning_prof.profile(model, optimizer, warmup_steps=0) as run:
        for step in run.steps(range(steps)):
            if step % every == 0:
                between(model)
            train(model, optimizer, BATCH)
    assert_sound(run.report)
    assert run.report.steps.count == steps
    return run.report


@torch.no_grad()
def evaluate(model):
    for _ in range(20):
        model(BATCH)


def collect(model):
    """Each call has a block of its own, and the simulator takes 1 ms between two."""
    for number in range(20):
        spend(1 if number else 0)
        with torch.inference_mode():
            model(BATCH)


class Sampler:
    def draw(self, model):
        with torch.no_grad():
            for _ in range(20):
                model(BATCH)


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        (evaluate, {"validation/forward": 160}),
        (collect, {"rollout": 198}),
        (Sampler().draw, {f"inference/{MODULE}.Sampler.draw": 160}),
        (lambda model: Sampler().draw(model), {f"inference/{MODULE}.Sampler.draw": 160}),
    ],
)
def test_repeated_calls_without_gradients_are_no_part_of_the_step(between, expected):
    report = run_with(between)
    assert own_ms(report) == plain_ms(8, data=0) | expected
    assert report.steps.max_s == ms(STEP_MS - 1)


def test_each_block_is_a_call_from_the_first_on():
    assert run_with(collect).phases["rollout"].calls == 2 * 20
    assert run_with(evaluate).phases["validation/forward"].calls == 2


class TDErrorEvaluator:
    def __call__(self, model):
        Sampler().draw(model)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="a function's code knows its class from Python 3.11 on")
def test_an_object_that_is_called_goes_by_its_class():
    assert own_ms(run_with(TDErrorEvaluator()))["validation/forward"] == 160


def test_a_decorator_that_also_wraps_the_training_hides_no_name():
    def timed(function):
        return lambda *args: function(*args)

    def run_test(model):
        timed(Sampler().draw)(model)

    model, optimizer = parts()
    with lightning_prof.profile(model, optimizer, warmup_steps=0) as run:
        for _ in run.steps(range(4)):
            timed(train)(model, optimizer, BATCH)
        run_test(model)
    assert own_ms(run.report)["validation/forward"] == 80


def test_the_outermost_name_decides():
    def play(model):
        evaluate(model)

    def validate(model):
        collect(model)

    assert "validation" not in run_with(play).phases
    assert "rollout" not in run_with(validate).phases


def evaluate_two_metrics(model):
    for _ in range(3):
        evaluate(model)
        Sampler().draw(model)


def play(model):
    env = gymnasium.make("CartPole-v1")
    env.reset(seed=0)
    for action in (0, 1, 0, 1):
        with torch.no_grad():
            model(BATCH)
        env.step(action)


def evaluate_offline_and_online(model):
    evaluate(model)
    play(model)
    Sampler().draw(model)


@pytest.mark.parametrize("between", [evaluate_two_metrics, evaluate_offline_and_online])
def test_an_evaluation_in_several_pieces_is_counted_once(between):
    assert run_with(between, steps=12).phases["validation"].calls == 3


def evaluate_online(model):
    play(model)


@pytest.mark.parametrize(
    ("evaluating", "collecting"),
    [(evaluate, collect), (evaluate_online, play), (evaluate_online, collect), (evaluate_offline_and_online, play)],
)
def test_collection_parts_two_evaluations_as_a_step_does(evaluating, collecting):
    def between(model):
        evaluating(model)
        collecting(model)
        evaluating(model)

    assert run_with(between, steps=12).phases["validation"].calls == 6


def test_a_loop_with_no_loader_and_a_block_that_is_mostly_empty():
    model, optimizer = parts()
    with lightning_prof.profile(model, optimizer, warmup_steps=0) as run:
        for step in range(30):
            with torch.no_grad():
                for _ in range(50 if step == 20 else 0):
                    model(BATCH)
            train(model, optimizer, BATCH)
    assert (own_ms(run.report)["inference"], run.report.steps.count) == (200, 30)


@pytest.mark.parametrize("calls", [1, 4])
def test_a_teacher_stays_in_the_step_and_is_soon_left_alone(calls):
    teacher, hooked = Net(), []

    @torch.no_grad()
    def evaluate_targets(model):
        hooked.append(bool(torch.nn.modules.module._global_forward_pre_hooks))
        for _ in range(calls):
            teacher(BATCH)

    report = run_with(evaluate_targets, steps=20, every=1)
    assert own_ms(report) == plain_ms(20, data=0, forward=20 * 4 * (calls + 1))
    assert (hooked[0], hooked[-1]) == (True, False)


def test_a_search_for_a_fixed_point_is_part_of_its_models_forward_pass():
    class Equilibrium(torch.nn.Module):
        def forward(self, layer):
            evaluate(layer)

    for call in (Equilibrium(), Equilibrium().forward):
        assert own_ms(run_with(call)) == plain_ms(8, data=0, forward=32 + 160)


def test_a_teacher_and_a_student_that_take_turns_over_many_frames_stay_in_the_step():
    teacher = Net()

    def frames(student):
        for _ in range(40):
            with torch.no_grad():
                teacher(BATCH)
            student(BATCH)

    assert own_ms(run_with(frames)) == plain_ms(8, data=0, forward=32 + 2 * 40 * 8)


def test_a_rare_block_is_watched_for_good_and_for_each_of_its_models():
    encoder, lengths = Net(), iter([2] * 5 + [20])

    @torch.no_grad()
    def evaluate(model):
        encoder(BATCH)
        for _ in range(next(lengths)):
            model(BATCH)

    assert own_ms(run_with(evaluate, steps=60, every=10))["validation/forward"] == 21 * 4


@pytest.mark.filterwarnings("error:.*global hooks")
def test_the_first_compilation_may_come_inside_a_block():
    compilations = []

    @torch.no_grad()
    def sample(model):
        compiled = torch.compile(model.layer, backend=lambda graph, _: compilations.append(1) or graph, fullgraph=True)
        for _ in range(20):
            compiled(BATCH)

    run_with(sample, steps=2)
    assert (compilations, dict(torch.nn.modules.module._global_forward_pre_hooks)) == ([1], {})


def test_an_update_inside_the_block_is_still_a_step():
    model, optimizer = parts()
    with lightning_prof.profile(model, optimizer, warmup_steps=0) as run, torch.no_grad():
        for _ in range(20):
            model(BATCH)
        for _ in range(3):
            with torch.enable_grad():
                train(model, optimizer, BATCH)
    assert (run.report.steps.count, own_ms(run.report)["gradient/backward"]) == (3, 24)


def test_sampling_for_each_batch_of_a_validation_loader_is_validation():
    model, optimizer = parts()
    with lightning_prof.profile(model, optimizer, warmup_steps=0) as run:
        for batch in loader(2):
            train(model, optimizer, batch)
        for _ in loader(3):
            Sampler().draw(model)
    assert (run.report.phases["validation"].total_s, "inference" in run.report.phases) == (ms(3 * 81), False)


def test_under_compile_a_rare_block_is_known_by_its_name_and_nothing_is_compiled_again():
    compilations = []
    model, optimizer = parts()
    compiled = torch.compile(torch.nn.Linear(4, 4), backend=lambda graph, _: compilations.append(1) or graph)

    @torch.no_grad()
    def estimate_loss():
        compiled(BATCH)
        spend(50)

    estimate_loss()
    with lightning_prof.profile(model, optimizer, warmup_steps=0) as run:
        for step in run.steps(range(8)):
            if step % 4 == 0:
                estimate_loss()
            train(model, optimizer, BATCH)
    assert (own_ms(run.report), compilations) == (plain_ms(8, data=0) | {"validation/forward": 100}, [1])


def test_a_function_that_is_marked_as_forward_stays_in_the_step():
    marked = lightning_prof.phase("gradient/forward")(evaluate)
    assert own_ms(run_with(marked)) == plain_ms(8, data=0, forward=32 + 160)


def test_a_users_own_phase_of_that_name_still_nests():
    def act(model):
        with lightning_prof.phase("rollout"), lightning_prof.phase("inference"):
            evaluate(model)

    assert own_ms(run_with(act))["rollout/inference"] == 160


@pytest.mark.parametrize(
    ("name", "path"),
    [
        *((name, "validation") for name in ("evaluate_policy", "runEval", "val_epoch", "_test", "estimate_loss")),
        *((name, "rollout") for name in ("collect_rollouts", "self_play", "run_episode")),
        *(
            (name, None)
            for name in (
                "train_and_evaluate",
                "get_valid_moves",
                "get_target_val",
                "value",
                "interval",
                "latest",
                "display",
                "main",
            )
        ),
    ],
)
def test_what_a_functions_name_says(name, path):
    assert phase_by_name(name) == path


SCRIPT = """
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters())

class Agent:
    @torch.no_grad()
    def imagine(self):
        for _ in range(2000):
            model(torch.ones(4))

for _ in range(6):
    model(torch.ones(4)).backward()
    optimizer.step()
    Agent().imagine()
"""


@pytest.mark.slow
def test_the_mark_that_is_offered_works():
    Path("train.py").write_text(SCRIPT)
    printed = " ".join(python("-m", "lightning_prof", "run", "train.py").stdout.split())
    assert "--mark Agent.imagine=rollout;" in printed
    python("-m", "lightning_prof", "run", "--mark", "Agent.imagine=rollout", "train.py")
    phases = lightning_prof.Report.load("profile").phases
    assert (phases["rollout"].calls, "inference" in phases) == (6, False)


# Under a Trainer


@pytest.mark.parametrize(
    ("between", "expected"),
    [(collect, {"rollout": 198}), (Sampler().draw, {f"inference/{MODULE}.Sampler.draw": 160})],
)
def test_repeated_calls_in_a_training_step(between, expected):
    network = Net()

    class Collects(Toy):
        def training_step(self, batch, batch_idx):
            if batch_idx % 5 == 0:
                between(network)
            with torch.no_grad():
                network(batch)  # a teacher
            return self.loss(batch)

    assert own_ms(profile(Collects())) == toy_ms(10, forward=80) | expected


@pytest.mark.parametrize(
    ("between", "expected"),
    [(collect, {"rollout": 99}), (Sampler().draw, {"hooks/Collects.on_train_epoch_start": 80})],
)
def test_a_hook_keeps_its_name_unless_it_collects(between, expected):
    network = Net()

    class Collects(Toy):
        def on_train_epoch_start(self):
            between(network)

    assert own_ms(profile(Collects())) == toy_ms(10) | expected
