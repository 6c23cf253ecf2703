"""`phase`, `range_push`, `range_pop` and `methods`, used well and badly."""

import copy
import pickle
import threading

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_prof import PhaseBreakdown, ProfilerSuite, phase, range_pop, range_push
from lightning_prof.recording.tree import MAX_PHASES
from lightning_prof.report.schema import to_json
from tests.toys import STEP_MS, Toy, ms, one_warning, own_ms, profile, profiler_warnings, spend, toy_ms

pytestmark = pytest.mark.usefixtures("clock")


def in_step(action):
    class Acting(Toy):
        def training_step(self, batch, batch_idx):
            action(batch_idx)
            return self.loss(batch)

    return Acting()


def test_nesting_and_top_level_names():
    @phase("decorated")
    def action(_):
        spend(1)
        range_push("pushed/deeper")
        spend(2)
        range_pop()
        with phase("rollout"), phase("env"):
            spend(3)
        with phase(" gradient//ema/ "):
            spend(5)

    report = profile(in_step(action))
    marked = {"gradient/forward/decorated": 10, "gradient/forward/decorated/pushed/deeper": 20}
    assert own_ms(report) == toy_ms(10) | marked | {"rollout/env": 30, "gradient/ema": 50}
    assert report.steps.mean_s == ms(STEP_MS + 8)


def test_outside_a_run_and_on_other_threads_nothing_is_recorded():
    def marked():
        with phase("elsewhere"):
            range_push("elsewhere")
        range_pop()
        range_pop()

    def action(_):
        thread = threading.Thread(target=marked)
        thread.start()
        thread.join()

    marked()
    report = profile(in_step(action))
    assert not [path for path in report.phases if "elsewhere" in path]
    assert report.warnings == []


@pytest.mark.parametrize(("name", "error"), [(print, TypeError), (3, TypeError), ("", ValueError), (" / ", ValueError)])
def test_a_bad_name_is_refused(name, error):
    with pytest.raises(error, match="rollout"):
        phase(name)


def test_a_pop_with_no_push():
    def action(_):
        with phase("kept"):
            range_pop()
            spend(1)

    with one_warning("range_pop() had no range_push()"):
        assert own_ms(profile(in_step(action))) == toy_ms(10) | {"gradient/forward/kept": 10}


@pytest.mark.parametrize("pushes", [1, 20, 5000])
def test_a_push_never_popped(pushes):
    def action(_):
        for _ in range(pushes):
            range_push("x")

    with one_warning("range_p"):
        report = profile(in_step(action))
    assert report.phases["gradient/forward"].total_s == ms(40)
    assert report.phases["gradient/optimizer"].total_s == ms(160)
    assert max(path.count("/") for path in report.phases) <= 64


def test_recursion_past_the_depth_limit_comes_back_in_step():
    @phase("r")
    def recurse(depth):
        if depth:
            recurse(depth - 1)
        spend(1)

    with one_warning("64 deep"):
        report = profile(in_step(lambda _: recurse(99)))
    assert own_ms(report)["gradient/forward/r"] == 10
    assert own_ms(report)["gradient/forward"] == 40
    assert report.phases["gradient/forward/r"].total_s == ms(1000)


def test_a_push_and_its_pop_in_different_hooks_are_balanced():
    class Split(Toy):
        def on_before_backward(self, loss):
            range_push("backward")

        def on_after_backward(self):
            range_pop()

    with profiler_warnings() as messages:
        assert own_ms(profile(Split())) == toy_ms(10)
    assert messages == []


class Generated(IterableDataset):
    def __init__(self, generate):
        self.generate = generate

    def __iter__(self):
        return self.generate()


def test_a_generator_suspended_inside_a_phase():
    def generate():
        for _ in range(10):
            with phase("rollout"):
                spend(7)
                yield torch.ones(2, 4)

    with one_warning("generator"):
        report = profile(train=DataLoader(Generated(generate), batch_size=None))
    assert own_ms(report) == {path: value for path, value in toy_ms(10).items() if "data" not in path} | {"rollout": 70}


def test_a_decorated_generator_is_timed_while_it_runs():
    @phase("rollout")
    def generate():
        for _ in range(10):
            spend(7)
            yield torch.ones(2, 4)

    report = profile(train=DataLoader(Generated(generate), batch_size=None))
    assert (own_ms(report)["rollout"], report.steps.max_s, report.warnings) == (70, ms(STEP_MS - 1), [])


def test_a_decorated_generator_keeps_the_generator_protocol():
    @phase("echo")
    def echo():
        try:
            yield (yield 1)
        except KeyError:
            return "caught"

    generator = echo()
    assert (next(generator), generator.send(2)) == (1, 2)
    with pytest.raises(StopIteration, match="caught"):
        generator.throw(KeyError())


@pytest.mark.slow
def test_endless_distinct_names():
    def action(step):
        for number in range(500):
            with phase(f"{'😀' * 250}-{step}-{number}"):
                spend(0.01)

    with one_warning("limit of 512 phases"):
        report = profile(in_step(action))
    assert len(report.phases) <= MAX_PHASES + 10
    assert report.phases["gradient/forward"].total_s == ms(90)
    assert len(to_json(report)) < 2_000_000


class Env:
    def step(self):
        spend(3)


class Collector(Toy):
    def __init__(self):
        super().__init__()
        self.env = Env()
        self.encode = abs
        self.snapshots = []

    def collect(self):
        spend(50)
        self.env.step()
        return self.encode(-1) and self

    def on_train_epoch_start(self):
        self.collect()


def test_methods():
    methods = {"collect": "rollout", "env.step": "env", "layer": "layer", "encode": "encode"}
    report = profile(module := Collector(), suite=PhaseBreakdown(methods=methods, warmup_steps=0))
    assert own_ms(report) == toy_ms(10) | {"rollout": 50, "rollout/env": 3}
    assert (report.phases["gradient/forward/layer"].calls, report.phases["rollout/encode"].calls) == (10, 1)
    assert ("collect" in vars(module), vars(module.env), module.encode) == (False, {}, abs)


class Copying(Collector):
    def on_train_end(self):
        self.snapshots += [copy.deepcopy(self), pickle.loads(pickle.dumps(self))]


def test_a_copy_of_the_module_calls_its_own_methods():
    profile(module := Copying(), suite=ProfilerSuite(methods={"collect": "rollout", "encode": "encode"}))
    assert [snapshot.collect() is snapshot for snapshot in module.snapshots] == [True, True]


def test_a_mistyped_method_is_named():
    with pytest.raises(ValueError, match=r"'colect'.*Did you mean 'collect'"):
        profile(Collector(), suite=ProfilerSuite(methods={"colect": "rollout"}))
    with one_warning("'env.stop'"):
        profile(Collector(), suite=ProfilerSuite(methods={"env.stop": "env"}))


def test_a_method_of_an_attribute_made_late():
    class Late(Collector):
        def on_train_start(self):
            self.env, self.late = Env(), Env()

        def on_train_epoch_end(self):
            self.late.step()

    assert own_ms(profile(Late(), suite=ProfilerSuite(methods={"late.step": "rollout"})))["rollout"] == 3
