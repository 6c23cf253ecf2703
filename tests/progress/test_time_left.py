"""On the injected clock, the time that was left at each step is known afterwards."""

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers.logger import DummyLogger

import lightning_prof
from lightning_prof import PhaseBreakdown, ProfilerSuite, phase
from tests.toys import CLOCK, STEP_MS, Stream, TimedSGD, Toy, loader, ms, profile, spend, trainer

pytestmark = pytest.mark.usefixtures("clock")


class Forecasts(DummyLogger):
    def __init__(self):
        super().__init__()
        self.made = {}

    def log_metrics(self, metrics, step=None):
        if "prof/time_left_s" in metrics:
            self.made[step] = CLOCK.now + metrics["prof/time_left_s"]

    def misses_ms(self, since=0):
        """By how much each forecast missed the run's real end."""
        return {round(1000 * (end - CLOCK.now), 3) for step, end in self.made.items() if step >= since}


class SavesSlowly(Toy):
    def on_save_checkpoint(self, checkpoint):
        spend(700)


class Collects(Toy):
    def on_train_epoch_start(self):
        with phase("rollout"):
            spend(900)


class TwoOptimizers(Toy):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        return [TimedSGD([parameter], lr=0.1) for parameter in self.parameters()]


def forecasts(module=None, *callbacks, **options):
    profile(module, *callbacks, logger=(logger := Forecasts()), log_every_n_steps=1, **options)
    return logger


@pytest.mark.parametrize(
    "options",
    [
        {"max_epochs": 3},
        {"max_steps": 25},
        {"max_epochs": 2, "max_steps": 500},
        {"max_epochs": 3, "limit_train_batches": 4},
        {"max_steps": 7, "train": loader(kind=Stream)},
    ],
)
def test_steps_alone(options):
    assert forecasts(**options).misses_ms() == {0}


def test_each_optimizer_counts_towards_max_steps():
    assert forecasts(TwoOptimizers(), max_steps=40).misses_ms(since=1) == {0}


@pytest.mark.parametrize(
    "options",
    [{"max_epochs": 4}, {"max_epochs": 4, "val_check_interval": 5}, {"max_epochs": 6, "check_val_every_n_epoch": 2}],
)
def test_validation_counts_before_it_has_run(options):
    assert forecasts(val=loader(20), **options).misses_ms(since=21) == {0}
    early = forecasts(val=loader(20), num_sanity_val_steps=1, **options)
    assert early.made[0] == pytest.approx(CLOCK.now)


@pytest.mark.parametrize(("every", "since"), [({"every_n_epochs": 1}, 10), ({"every_n_train_steps": 7}, 7)])
def test_checkpoints_count_once_one_has_been_saved(every, since):
    logger = forecasts(SavesSlowly(), ModelCheckpoint("saved", **every), enable_checkpointing=True, max_epochs=4)
    # A checkpoint that was saved inside the step just logged is still taken to be due.
    assert logger.misses_ms(since) <= {0, 700}
    assert logger.made[since + 2] == pytest.approx(CLOCK.now)


def test_no_rollout_follows_the_last_step():
    assert forecasts(Collects(), max_epochs=4).misses_ms() == {0}


def test_a_long_run_is_looked_at_less_often_and_loses_no_validation():
    logger = forecasts(train=loader(600), val=loader(30), val_check_interval=100)
    assert max(map(abs, logger.misses_ms(since=250))) <= 210  # at most the validation that is nearest
    assert logger.made[350] == pytest.approx(CLOCK.now)


def test_a_run_with_no_known_end_has_no_forecast():
    class Stops(Toy):
        def on_train_batch_end(self, *_):
            if self.global_step == 8:
                raise KeyError

    with pytest.raises(KeyError):
        profile(
            Stops(),
            train=loader(kind=Stream),
            suite=(suite := ProfilerSuite()),
            logger=(logger := Forecasts()),
            log_every_n_steps=1,
        )
    assert (logger.made, suite.report.progress.total_steps, suite.report.progress.left_s) == ({}, None, None)
    assert "total_steps" in suite.report.unmeasured["progress.total_steps"]


def test_a_limit_on_time_comes_first():
    logger = forecasts(Toy(), train=loader(5), max_epochs=-1, max_steps=5, max_time={"seconds": 50})
    assert logger.misses_ms() == {0}

    class Stops(Toy):
        def on_train_epoch_end(self):
            self.trainer.should_stop = True

    logger = forecasts(Stops(), max_epochs=10**6, max_time={"seconds": 500})
    assert logger.made[5] - CLOCK.now == pytest.approx(500, abs=30)  # Lightning's own clock is the real one


@pytest.mark.parametrize(
    ("options", "total"),
    [
        ({"max_epochs": 3, "accumulate_grad_batches": 4}, 30),
        ({"max_steps": 7, "accumulate_grad_batches": 4}, 24),  # an epoch has updates of 4, 4 and 2 batches
        ({"max_steps": 6, "accumulate_grad_batches": 2}, 12),
    ],
)
def test_the_total_counts_batches(options, total):
    class Fails(Toy):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            assert batch_idx < 5

    with pytest.raises(AssertionError):
        profile(Fails(), suite=(suite := ProfilerSuite()), **options)
    assert suite.report.progress.total_steps == total == profile(**options).steps.count


def test_a_resumed_run_has_only_its_own_steps_left():
    trainer(ModelCheckpoint("saved", filename="one"), enable_checkpointing=True, limit_val_batches=0).fit(
        Toy(), loader()
    )
    assert forecasts(ckpt_path="saved/one.ckpt", max_epochs=3).misses_ms() == {0}


def test_prediction_has_a_length_too():
    class Fails(Toy):
        def on_predict_batch_end(self, outputs, batch, batch_idx, dataloader_idx=0):
            assert batch_idx < 5

    with pytest.raises(AssertionError):
        trainer(suite := ProfilerSuite()).predict(Fails(), loader(20))
    assert (suite.report.progress.total_steps, suite.report.progress.left_s) == (20, ms(14 * 7))


def test_only_the_step_timer_logs_it():
    trainer(PhaseBreakdown(), logger=(logger := Forecasts()), log_every_n_steps=1, limit_val_batches=0).fit(
        Toy(), loader()
    )
    assert logger.made == {}


def plain(epochs, **options):
    model, logger = Toy(), Forecasts()
    optimizer = model.configure_optimizers()
    with lightning_prof.profile(
        model, optimizer, loggers=[logger], log_every_n_steps=1, warmup_steps=0, **options
    ) as run:
        for _ in epochs(run):
            for batch in run.steps(loader()):
                model.loss(batch).backward()
                optimizer.step()
            with torch.no_grad():
                for batch in loader(30):
                    model.loss(batch)
    return logger


def test_a_plain_loop_knows_its_length_after_one_iteration():
    logger = plain(lambda run: run.iterations(range(4)))
    assert min(logger.made) == 10
    assert logger.misses_ms() == {0}


def test_iterations_need_not_know_their_length():
    class Rounds:
        def __iter__(self):
            return iter(range(3))

        def __len__(self):
            raise NotImplementedError

    assert plain(lambda run: run.iterations(Rounds())).made == {}
    assert lightning_prof.Report.load("profile").iterations.count == 3


def test_a_plain_loop_can_be_told_its_length():
    assert plain(lambda run: range(4)).made == {}
    assert plain(lambda run: range(4), total_steps=40).misses_ms(since=10) == {0}


def test_a_short_trial_can_stand_for_a_long_run():
    progress = profile(suite=ProfilerSuite(total_steps=1010)).progress
    assert (progress.total_steps, progress.left_s) == (1010, ms(1000 * STEP_MS))


def test_a_run_that_stops_early_has_nothing_left():
    class Stops(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.should_stop = True

    progress = profile(Toy(), Stops(), max_epochs=9).progress
    assert (progress.total_steps, progress.left_s) == (10, 0)
