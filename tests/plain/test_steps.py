"""The shapes that plain loops take, with exact times. Each runs with `steps`, and without it as under `run`."""

import itertools
from contextlib import contextmanager

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_prof import phase, profile, range_pop, range_push
from lightning_prof.loops import inference
from tests.plain.toys import STEP_MS, SlowSGD, parts, plain_ms, train, validation_ms
from tests.toys import Rows, Stream, assert_sound, loader, ms, own_ms, spend

pytestmark = pytest.mark.usefixtures("clock")
BATCH = torch.ones(2, 4)


@contextmanager
def profiled(*given, **options):
    with profile(*given, **{"warmup_steps": 0, **options}) as run:
        yield run
    assert_sound(run.report)
    assert run.report.warnings == []


@pytest.fixture(params=["steps", "bare"])
def over(request):
    """Iterates with `run.steps`, or with nothing."""
    return (lambda run, items: run.steps(items)) if request.param == "steps" else (lambda run, items: items)


@pytest.mark.parametrize("kind", [Rows, Stream])
def test_a_step_is_split_with_no_marks(over, kind):
    model, optimizer = parts()
    with profiled(model, optimizer) as run:
        for _ in range(3):
            for batch in over(run, loader(kind=kind)):
                train(model, optimizer, batch)
    report, steps = run.report, run.report.steps
    assert own_ms(report) == plain_ms(30)
    assert {report.phases[path].calls for path in ("gradient", "gradient/zero_grad", *plain_ms(30))} == {30}
    assert (steps.count, steps.min_s, steps.max_s, steps.samples_per_step) == (30, ms(STEP_MS), ms(STEP_MS), 2)
    assert (report.iterations.count, report.phases["gradient"].iteration_s) == (3, ms(10 * STEP_MS))
    assert (report.settings.batch_size, report.settings.num_workers, report.settings.accumulate_grad_batches) == (
        2,
        0,
        1,
    )
    assert (report.system.module, report.system.parameters, report.system.precision) == ("Net", 5, "32-true")
    assert (report.memory.parameter_bytes, report.memory.gradient_bytes) == (20, 20)


def test_warmup_and_iterations_with_rollouts(over):
    model, optimizer = parts()
    with profiled(model, optimizer, warmup_steps=3) as run:
        for iteration in run.iterations(range(3)):
            with phase("rollout"):
                spend(100 if iteration else 500)
            for _ in range(2):
                for batch in over(run, loader(5)):
                    train(model, optimizer, batch)
    assert own_ms(run.report) == plain_ms(27) | {"warmup": 3 * STEP_MS, "rollout": 700}
    assert (run.report.iterations.count, run.report.iterations.averaged) == (3, 2)
    assert run.report.phases["rollout"].iteration_s == ms(100)


def test_what_follows_the_update_is_step_time_but_not_forward(over):
    model, optimizer = parts()
    with profiled(model, optimizer) as run:
        for batch in over(run, loader()):
            train(model, optimizer, batch)
            spend(3)
            with phase("gradient/ema"):
                spend(2)
        spend(1000)
    assert own_ms(run.report) == plain_ms(10) | {"other": 1030, "gradient/ema": 20}
    assert run.report.steps.max_s == ms(STEP_MS + 5)


def test_accumulation(over):
    model, optimizer = parts()
    with profiled(model, optimizer) as run:
        for index, batch in enumerate(over(run, loader(12))):
            model(batch).backward()
            if index % 4 == 3:
                optimizer.step()
    assert own_ms(run.report) == plain_ms(12, optimizer=48)
    assert (run.report.steps.count, run.report.settings.accumulate_grad_batches) == (12, 4)


@pytest.mark.parametrize("second_every", [1, 2])
def test_two_optimizers_each_with_a_forward_of_its_own(over, second_every):
    (first, first_optimizer), (second, second_optimizer) = parts(), parts()
    with profiled([first, second], [first_optimizer, second_optimizer]) as run:
        for index, batch in enumerate(over(run, loader())):
            train(first, first_optimizer, batch)
            if index % second_every == 0:
                train(second, second_optimizer, batch)
    assert own_ms(run.report) == plain_ms(10 + 10 // second_every, data=10)
    assert (run.report.steps.count, run.report.steps.samples_per_step, run.report.system.parameters) == (10, 2, 10)


@pytest.mark.parametrize("first_scale", [1.0, 2.0**127])
def test_a_grad_scaler_even_where_it_skips_updates(over, first_scale):
    (model, optimizer), scaler = parts(), torch.amp.GradScaler("cpu", first_scale)
    with profiled(model, optimizer) as run:
        for batch in over(run, loader()):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(batch)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert own_ms(run.report) == plain_ms(10, optimizer=160 * (first_scale == 1))
    assert (run.report.phases["gradient/optimizer"].calls, run.report.system.precision) == (10, "16-mixed")


def test_clipping_scheduler_and_checkpoints(over):
    class SlowToSave:
        def __reduce__(self):
            spend(100)
            return int, ()

    model, optimizer = parts()
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: spend(5) or 1.0)
    with profiled(model, optimizer) as run:
        for index, batch in enumerate(over(run, loader())):
            model(batch).backward()
            torch.nn.utils.clip_grad_norm_((spend(1) or one for one in model.parameters()), 1.0)
            optimizer.step()
            scheduler.step()
            __import__("pickle").dumps(batch)
            if index % 5 == 4:
                torch.save(SlowToSave(), "last.pt")
    assert own_ms(run.report) == plain_ms(10) | {"gradient/clip": 20, "gradient/scheduler": 50, "checkpoint": 200}
    assert (run.report.steps.max_s, run.report.phases["checkpoint"].calls) == (ms(STEP_MS + 7), 2)


@pytest.mark.parametrize("has_loader", [True, False])
def test_a_closure_runs_forward_inside_the_update(has_loader):
    model, calls = parts()[0], []
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=3)

    def closure():
        optimizer.zero_grad()
        calls.append(loss := model(BATCH))
        loss.backward()
        return loss

    with profiled(model, optimizer) as run:
        for _ in loader() if has_loader else range(10):
            optimizer.step(closure)
    assert len(calls) > run.report.steps.count == 10
    assert own_ms(run.report) == plain_ms(len(calls), data=10 * has_loader, optimizer=0)


def test_a_forward_pass_after_an_update_with_a_closure_is_forward():
    model, optimizer = parts()
    with profiled(model, optimizer) as run:
        for batch in loader():
            optimizer.step(lambda batch=batch: model(batch).backward())
            train(model, optimizer, batch)
    assert own_ms(run.report) == plain_ms(20, data=10)


def test_recomputation_is_part_of_backward(over):
    model, optimizer = parts()
    with profiled(model, optimizer) as run:
        for batch in over(run, loader()):
            checkpoint(model, batch.requires_grad_(), use_reentrant=True).backward()
            optimizer.step()
    assert own_ms(run.report) == plain_ms(10, backward=120)
    assert run.report.phases["gradient/backward"].calls == 10


def evaluate_under_no_grad(model, batches):
    with torch.no_grad():
        for batch in batches():
            model(batch)


def evaluate_with_no_grad_inside(model, batches):
    for batch in batches():
        with torch.inference_mode():
            model(batch)


def evaluate_a_few(model, batches):
    for index, batch in enumerate(batches()):
        model(batch)
        if index == 2:
            break


@pytest.mark.parametrize("wrapped", [True, False])
@pytest.mark.parametrize("when", ["after each epoch", "after an update", "before a forward"])
@pytest.mark.parametrize("evaluate", [evaluate_under_no_grad, evaluate_with_no_grad_inside, evaluate_a_few])
def test_a_loop_that_runs_no_backward_is_validation(over, evaluate, when, wrapped):
    model, optimizer = parts()
    held_out = loader(5 if evaluate is evaluate_a_few else 3, batch_size=7)

    def validate(moment, is_due=True):
        if moment == when and is_due:
            evaluate(model, lambda: run.steps(held_out) if wrapped else held_out)

    with profiled(model, optimizer) as run:
        for _ in range(2):
            for index, batch in enumerate(over(run, loader())):
                validate("before a forward", index == 5)
                train(model, optimizer, batch)
                validate("after an update", index == 5)
            validate("after each epoch")
    report = run.report
    assert own_ms(report) == plain_ms(20) | validation_ms(6)
    assert (report.steps.count, report.steps.max_s, report.steps.samples_per_step) == (20, ms(STEP_MS), 2)
    assert [report.phases[path].calls for path in ("validation", "validation/forward", "gradient/forward")] == [
        2,
        6,
        20,
    ]
    assert (report.iterations.count, report.settings.batch_size, report.settings.val_num_workers) == (2, 2, 0)


@pytest.mark.parametrize("evaluate", [evaluate_under_no_grad, evaluate_with_no_grad_inside])
def test_validation_before_training(over, evaluate):
    model, optimizer = parts()
    with profiled(model, optimizer) as run:
        evaluate(model.eval(), lambda: over(run, loader(3)))
        for batch in over(run, loader()):
            train(model.train(), optimizer, batch)
    assert (own_ms(run.report), run.report.iterations.count) == (plain_ms(10) | validation_ms(3), 1)


def one_ahead(batches):
    """As Accelerate's loaders do, to know which batch is the last."""
    iterator = iter(batches)
    current = next(iterator)
    for following in iterator:
        yield current
        current = following
    yield current


@pytest.mark.parametrize("fetch", [iter, one_ahead])
@pytest.mark.parametrize("batches", [1, 2, 3])
@pytest.mark.parametrize("when", ["after each epoch", "after an update", "before a forward"])
@pytest.mark.parametrize("evaluate", [evaluate_under_no_grad, evaluate_with_no_grad_inside])
def test_validation_ends_with_its_last_batch(evaluate, when, batches, fetch):
    model, optimizer = parts()

    def validate(moment, is_due=True):
        if moment == when and is_due:
            evaluate(model, lambda: fetch(loader(batches)))
            with torch.no_grad():
                spend(50)  # such as a moving average, which is no part of validation

    with profiled(model, optimizer) as run:
        for _ in range(2):
            for index, batch in enumerate(loader()):
                validate("before a forward", index == 5)
                train(model, optimizer, batch)
                validate("after an update", index == 5)
            validate("after each epoch")
    training = plain_ms(20, forward=180) if when == "before a forward" else plain_ms(20) | {"other": 100}
    assert own_ms(run.report) == training | validation_ms(2 * batches)
    assert run.report.phases["validation"].calls == 2


def test_a_named_evaluation_over_a_loader_is_counted_once_under_compile(monkeypatch):
    monkeypatch.setattr(inference, "uses_compile", lambda: True)
    model, optimizer = parts()
    with profiled(model, optimizer) as run:
        for _ in range(2):
            for batch in loader():
                train(model, optimizer, batch)
            evaluate_under_no_grad(model, lambda: loader(3))
    phases = run.report.phases
    assert (phases["validation"].calls, phases["validation/forward"].calls) == (2, 6)


def test_one_function_that_both_trains_and_validates(over):
    model, optimizer = parts()

    def run_epoch(batches, trains):
        model.train(trains)
        for batch in over(run, batches):
            with torch.set_grad_enabled(trains):
                train(model, optimizer, batch) if trains else model(batch)

    with profiled(model, optimizer) as run:
        for batches, trains in [(loader(), True), (loader(3), False)] * 2:
            run_epoch(batches, trains)
    assert (own_ms(run.report), run.report.iterations.count) == (plain_ms(20) | validation_ms(6), 2)


@pytest.mark.parametrize(("where", "steps"), [("after the update", 6), ("at the top", 5)])
def test_break(over, where, steps):
    model, optimizer = parts()
    with profiled(model, optimizer) as run:
        for index, batch in enumerate(over(run, loader())):
            if index == 5 and where == "at the top":
                break
            train(model, optimizer, batch)
            if index == 5:
                break
        spend(1000)
    assert own_ms(run.report) == plain_ms(steps, data=6) | {"other": 1000}
    assert (run.report.steps.count, run.report.steps.max_s) == (steps, ms(STEP_MS))


@pytest.mark.parametrize(("wrapped", "steps"), [(True, 20), (False, 14)])
def test_continue(wrapped, steps):
    model, optimizer = parts()
    with profiled(model, optimizer) as run:
        for _ in range(2):
            for index, batch in enumerate(run.steps(loader()) if wrapped else loader()):
                if index % 4 == 0:
                    continue
                train(model, optimizer, batch)
    assert own_ms(run.report) == plain_ms(14, data=20)
    assert (run.report.steps.count, run.report.steps.samples_per_step) == (steps, 2)


def endless(batches):
    while True:
        yield from batches


@pytest.mark.parametrize("wrapped", [True, False])
def test_an_iterator_that_is_kept_and_asked_for_batches(wrapped):
    (model, optimizer), batches = parts(), endless(loader(4))
    with profiled(model, optimizer) as run:
        for _ in run.steps(range(10)) if wrapped else range(10):
            train(model, optimizer, next(batches))
        spend(1000)
    assert own_ms(run.report) == plain_ms(10) | {"other": 1000}
    assert (run.report.steps.count, run.report.steps.max_s, run.report.steps.samples_per_step) == (10, ms(STEP_MS), 2)


def test_a_new_iterator_for_every_batch():
    (model, optimizer), batches = parts(), loader()
    with profiled(model, optimizer) as run:
        for _ in range(10):
            train(model, optimizer, next(iter(batches)))
    assert (own_ms(run.report), run.report.steps.count, run.report.iterations.count) == (plain_ms(10), 10, 1)


def test_two_loaders_in_step(over):
    model, optimizer = parts()
    labelled, unlabelled = loader(), endless(loader(3, batch_size=5))
    with profiled(model, optimizer) as run:
        for _ in range(2):
            for batch, _ in over(run, zip(labelled, unlabelled, strict=False)):
                train(model, optimizer, batch)
    assert own_ms(run.report) == plain_ms(20, data=40)
    assert (run.report.steps.count, run.report.steps.samples_per_step, run.report.iterations.count) == (20, 2, 2)


def test_a_first_look_at_the_data_is_no_step(over):
    (model, optimizer), batches = parts(), loader()
    with profiled(model, optimizer) as run:
        next(iter(batches))
        spend(500)
        for batch in over(run, batches):
            train(model, optimizer, batch)
    assert own_ms(run.report) == plain_ms(10, data=11) | {"other": 500}
    assert run.report.steps.max_s == ms(STEP_MS)


def test_batches_that_are_fetched_one_ahead():
    def one_ahead(batches):
        for batch, _ in itertools.pairwise(itertools.chain(batches, [None])):
            yield batch

    (model, optimizer), batches = parts(), loader()
    with profiled(model, optimizer) as run:
        for _ in range(2):
            for batch in one_ahead(batches):
                train(model, optimizer, batch)
    assert own_ms(run.report) == plain_ms(20)
    assert (run.report.steps.count, run.report.steps.samples_per_step, run.report.iterations.count) == (20, 2, 2)


def test_an_updates_batches_that_are_fetched_together_are_one_step():
    model, optimizer = parts()
    with profiled(model, optimizer) as run:
        batches = iter(loader(12))
        while group := list(itertools.islice(batches, 4)):
            for batch in group:
                model(batch).backward()
            optimizer.step()
    assert own_ms(run.report) == plain_ms(12, optimizer=48)
    assert (run.report.steps.count, run.report.steps.samples_per_step) == (3, 8)


@pytest.mark.parametrize("optimizers", [1, 2])
def test_with_no_loader_a_step_ends_with_its_updates(optimizers):
    pairs = [parts() for _ in range(optimizers)]
    with profiled(None, [optimizer for _, optimizer in pairs], warmup_steps=1) as run:
        for _ in run.iterations(range(2)):
            with phase("rollout"):
                spend(100)
            for _ in range(5):
                for model, optimizer in pairs:
                    train(model, optimizer, BATCH)
        spend(1000)
    steps = run.report.steps
    assert (steps.count, steps.min_s, steps.max_s) == (10, ms(28 * optimizers), ms(28 * optimizers))
    warmup = {"warmup": 28 * optimizers - 4, "other": 1004}  # the first forward comes before any sign of a step
    assert own_ms(run.report) == plain_ms(9 * optimizers, data=0) | warmup | {"rollout": 200}


@pytest.mark.parametrize(("keeps_iterator", "steps"), [(False, 100), (True, 68)])
def test_a_loop_that_trains_on_one_batch_from_a_loader(keeps_iterator, steps):
    model, optimizer = parts()
    with profiled(model, optimizer) as run:
        batch = next(batches := iter(loader()))
        batches = batches if keeps_iterator else None
        for _ in range(100):
            train(model, optimizer, batch)
    assert (run.report.steps.count, run.report.steps.p50_s) == (steps, ms(28))


def test_rates_leave_out_steps_whose_batch_is_not_seen():
    model, optimizer = parts()
    with profiled(model, optimizer) as run:
        for batch in itertools.islice(itertools.cycle(loader(5)), 30):
            train(model, optimizer, batch)
    steps = run.report.steps
    assert (steps.count, steps.samples_per_step, steps.samples_per_s) == (30, 2, pytest.approx(2000 / STEP_MS))


def test_a_step_that_fetches_several_batches_counts_them_all():
    (model, optimizer), batches = parts(), endless(loader(100))
    with profiled(model, optimizer) as run:
        for _ in run.steps(range(5)):
            for _ in range(4):
                model(next(batches)).backward()
            optimizer.step()
    assert (own_ms(run.report), run.report.steps.samples_per_step) == (plain_ms(20, optimizer=80), 8)


@pytest.mark.parametrize("fetch", ["kept", "new", "whole"])
def test_validation_in_a_loop_with_no_loader(fetch):
    (model, optimizer), held_out = parts(), loader(1 if fetch == "whole" else 50)
    kept = iter(held_out)
    with profiled(model, optimizer) as run:
        for step in range(12):
            train(model, optimizer, BATCH)
            if step % 4 == 1 and fetch == "whole":
                evaluate_with_no_grad_inside(model, lambda: held_out)
            elif step % 4 == 1:
                with torch.no_grad():
                    model(next(kept if fetch == "kept" else iter(held_out)))
    assert own_ms(run.report) == plain_ms(12, data=0, forward=44) | validation_ms(3) | {"other": 4}
    assert (run.report.steps.count, run.report.steps.samples_per_s) == (12, None)


def test_training_batches_that_are_fetched_under_no_grad():
    @torch.no_grad()
    def features(batches):
        yield from batches

    (model, optimizer), batches = parts(), loader()
    with profiled(model, optimizer) as run:
        for _ in range(3):
            for batch in features(batches):
                train(model, optimizer, batch)
    assert own_ms(run.report) == plain_ms(30, data=29, forward=116) | {"validation/data": 1, "other": 4}
    assert (run.report.steps.count, run.report.steps.samples_per_step, run.report.iterations.count) == (30, 2, 3)


def test_accuracy_on_the_training_loader_is_no_epoch():
    (model, optimizer), batches = parts(), loader()
    with profiled(model, optimizer) as run:
        for _ in range(3):
            model.train()
            for batch in batches:
                train(model, optimizer, batch)
            evaluate_with_no_grad_inside(model.eval(), lambda: batches)
    assert (own_ms(run.report), run.report.iterations.count) == (plain_ms(30) | validation_ms(30), 3)


def test_gradients_that_come_from_no_backward_call(over):
    model, optimizer = parts()
    with profiled(model, optimizer) as run:
        for batch in over(run, loader()):
            [model.layer.weight.grad] = torch.autograd.grad(model(batch), model.layer.weight)
            optimizer.step()
    assert (own_ms(run.report), run.report.steps.count) == (plain_ms(10, forward=120, backward=0), 10)


def test_an_optimizer_that_never_updates_is_not_waited_for():
    model, optimizer = parts()
    with profiled(model, [optimizer, idle := SlowSGD(model.parameters(), lr=1)]) as run:
        for _ in range(10):
            train(model, optimizer, BATCH)
    assert (run.report.steps.count, run.report.steps.p50_s, idle.state) == (9, ms(28), {})


def test_a_loop_that_trains_nothing_still_has_its_steps():
    with profiled() as run:
        for _ in run.steps(range(10)):
            spend(5)
    assert (own_ms(run.report), run.report.steps.count) == ({"gradient/forward": 50}, 10)
    assert (run.report.system.parameters, run.report.system.precision) == (None, None)


def test_marks_need_not_nest_with_the_steps(over):
    model, optimizer = parts()
    with profiled(model, optimizer) as run:
        for _ in range(2):
            with phase("epoch"):
                spend(7)
                batches = iter(over(run, loader(6)))
                for _ in range(5):
                    with phase("load"):
                        batch = next(batches)
                    range_push("everything")
                    with phase("loss"):
                        loss = model(batch)
                    loss.backward()
                    range_pop()
                    optimizer.step()
                del batches
    assert own_ms(run.report) == plain_ms(10, forward=0) | {"gradient/forward/everything/loss": 40, "other/epoch": 14}


def test_the_users_marks_win(over):
    model, optimizer = parts()
    with profiled(model, optimizer) as run:
        for batch in over(run, loader()):
            with phase("rollout"):
                for step in loader(2):
                    model(step).backward()
            train(model, optimizer, batch)
        with phase("validation"):
            for batch in over(run, loader(3)):
                model(batch)
    assert own_ms(run.report) == plain_ms(10) | {"rollout": 260, "validation": 12, "validation/data": 3}
    assert run.report.steps.count == 10


@pytest.mark.parametrize("persistent", [False, True])
def test_loader_workers(over, persistent):
    model, optimizer = parts()
    batches = DataLoader(Rows(8), 2, num_workers=1, persistent_workers=persistent, multiprocessing_context="fork")
    with profiled(model, optimizer) as run:
        for _ in range(3):
            for batch in over(run, batches):
                train(model, optimizer, batch)
    assert (own_ms(run.report), run.report.iterations.count) == (plain_ms(12, data=0), 3)
    assert (run.report.phases["gradient/data/start"].calls, run.report.settings.num_workers) == (3, 1)


def test_refiled_time_is_the_same_on_a_simulated_device(cuda, over):
    def launching(model):
        model.register_forward_hook(lambda *_: cuda.launch(50))
        return model

    model, optimizer = parts()
    with profiled(launching(model), optimizer) as run:
        for batch in over(run, loader(4)):
            train(model, optimizer, batch)
            train(model, optimizer, batch)
        evaluate_with_no_grad_inside(model, lambda: loader(3))
    phases = run.report.phases
    assert (run.report.timeline, cuda.waits) == ("device", 0)
    assert (phases["gradient/forward"].device_s, phases["validation/forward"].device_s) == (ms(4 + 8 * 50), ms(3 * 50))
