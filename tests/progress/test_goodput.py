"""Goodput, restarts, what a finding costs, and what a sweep prints."""

import json
import sys
import textwrap
import time
from contextlib import nullcontext, suppress
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_prof
from lightning_prof import CallGraph, ProfilerSuite, Report, phase
from lightning_prof.analysis.runs import list_runs
from lightning_prof.cli.main import main
from lightning_prof.hardware import host
from tests.processes import python, run_script
from tests.toys import MS, STEP_MS, Toy, loader, merged_from, ms, profile, spend, trainer

WORK_MS = STEP_MS - 1  # of a step, without its wait for data
on_the_clock = pytest.mark.usefixtures("clock")


@on_the_clock
class TestGoodput:
    def test_it_counts_from_the_start_of_the_process(self):
        spend(1000)
        progress = profile(val=loader(10)).progress
        assert (progress.elapsed_s, progress.training_s) == (ms(1000 + 10 * STEP_MS + 70), ms(10 * WORK_MS))
        assert progress.goodput == pytest.approx(305 / 1385)

    def test_rollouts_are_training_and_compiling_is_not(self):
        class Compiles(Toy):
            def on_train_epoch_start(self):
                with phase("rollout"):
                    spend(200)

            def training_step(self, batch, batch_idx):
                spend(5000 * (batch_idx == 0))
                return self.loss(batch)

        assert profile(Compiles(), suite=ProfilerSuite()).progress.training_s == ms(200 + 10 * WORK_MS)

    def test_a_later_fit_counts_from_the_end_of_the_last(self):
        spend(1000)
        profile()
        spend(50)
        trainer(suite := ProfilerSuite()).test(Toy(), loader(10))
        assert suite.report.progress.goodput is None
        assert profile().progress.elapsed_s == ms(50 + 70 + 10 * STEP_MS)

    def test_a_persons_time_at_a_prompt_is_not_the_jobs(self, monkeypatch):
        monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
        spend(9000)
        assert profile().progress.elapsed_s == ms(10 * STEP_MS)

    def test_a_fit_inside_a_fit_has_only_its_own_time(self):
        inner = []

        class Probes(Toy):
            def on_train_epoch_end(self):
                inner.append(profile())

        spend(1000)
        assert profile(Probes()).progress.elapsed_s == ms(1000 + 20 * STEP_MS)
        assert inner[0].progress.elapsed_s == ms(10 * STEP_MS)


def test_the_age_of_a_real_process():
    began = time.monotonic()
    source = "import time; time.sleep(0.3); from lightning_prof.hardware import host; print(host.process_age_s())"
    age_s = float(run_script(source, cold=True).stdout)
    assert 0.3 <= age_s <= time.monotonic() - began + 0.02 < host.process_age_s()  # the system counts in 10 ms


class Preempted(Toy):
    def __init__(self, at=None, width=4):
        super().__init__()
        self.save_hyperparameters("width")
        self.at = at

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == self.at:
            raise SystemExit(1)


def attempt(at=None, resume=None, folder="saved", **arguments):
    spend(2000)
    saver = ModelCheckpoint(folder, filename="{step}", save_top_k=-1)
    with suppress(SystemExit):
        profile(Preempted(at, **arguments), saver, enable_checkpointing=True, max_epochs=4, ckpt_path=resume)


@on_the_clock
class TestRestarts:
    def test_start_up_and_repeated_steps_are_lost(self, capsys):
        attempt(at=16)
        attempt(at=13, resume="saved/step=10.ckpt", folder="second")  # it saves nothing, so the next starts there too
        attempt(resume="saved/step=10.ckpt", folder="third")
        [job] = list_runs(".").jobs
        assert job.paths == ["profile/previous/1/report.json", "profile/previous/2/report.json", "profile/report.json"]
        assert (job.startup_s, job.repeated_updates) == (ms(6000), 6 + 3)
        assert job.repeated_s == pytest.approx(9 * STEP_MS * MS, rel=0.02)  # the step that was cut off had its batch
        assert job.goodput == pytest.approx(40 * WORK_MS / (6000 + 49 * STEP_MS), rel=0.01)
        capsys.readouterr()
        main(["runs", "."])
        assert "6.00 s to start-up · 288 ms to 9 updates done twice" in capsys.readouterr().out
        main(["runs", ".", "--json"])
        assert json.loads(capsys.readouterr().out)["jobs"][0]["repeated_updates"] == 9

    def test_a_killed_run_is_called_so_and_its_job_is_not_exact(self, capsys):
        attempt(at=16)
        saved = Path("profile/report.json")
        saved.write_text(json.dumps(json.loads(saved.read_text()) | {"status": "running"}))
        assert list_runs(".").runs[0].status == "running"  # its process is this one
        attempt(resume="saved/step=10.ckpt")
        listing = list_runs(".")
        assert ([run.status for run in listing.runs], listing.jobs[0].is_exact) == (["killed", "finished"], False)
        main(["runs", "."])
        assert "A run was killed" in capsys.readouterr().out

    def test_two_jobs_that_take_turns_are_kept_apart(self):
        attempt(at=16, folder="a")
        attempt(at=27, folder="b")
        attempt(resume="a/step=10.ckpt", folder="a")
        attempt(resume="b/step=20.ckpt", folder="b")
        assert [job.repeated_updates for job in list_runs(".").jobs] == [6, 7]

    def test_other_experiments_are_no_restarts(self):
        attempt(at=16)
        attempt(at=16)  # from the beginning
        attempt(resume="saved/step=10.ckpt", width=8)
        attempt(resume="saved/step=10.ckpt", width=8)
        assert list_runs(".").jobs == []

    def test_a_plain_loop_is_followed_by_its_optimizers_state(self):
        def train(steps, resume):
            model = Toy()
            optimizer = torch.optim.Adam(model.parameters())
            with lightning_prof.profile(model, optimizer) as run:
                if resume:
                    optimizer.load_state_dict(torch.load("optimizer.pt"))
                for step, batch in enumerate(run.steps(loader(steps))):
                    model.loss(batch).backward()
                    optimizer.step()
                    if step == 9:
                        torch.save(optimizer.state_dict(), "optimizer.pt")
            return run.report.progress

        train(14, resume=False)
        progress = train(8, resume=True)
        assert (progress.first_update, progress.last_update) == (10, 18)
        assert [job.repeated_updates for job in list_runs(".").jobs] == [4]


class SlowHook(Toy):
    fails_at = None

    def on_train_batch_end(self, *_):
        spend(360)
        assert self.global_step != self.fails_at


@on_the_clock
class TestCost:
    def test_a_finished_run_costs_what_it_lost(self):
        [finding] = profile(SlowHook()).findings
        assert (finding.seconds_lost, finding.device_hours, finding.cost) == (ms(3600), pytest.approx(0.001), None)

    def test_an_unfinished_run_is_scaled_to_its_length_and_priced(self, capsys):
        module = SlowHook()
        module.fails_at = 10
        with pytest.raises(AssertionError):
            profile(module, suite=(suite := ProfilerSuite(warmup_steps=0, price_per_hour=2.5)), max_epochs=4000)
        [finding] = suite.report.findings
        assert (finding.device_hours, finding.cost) == pytest.approx((4, 10))
        printed = " ".join(capsys.readouterr().out.split())
        assert "Over the whole run that is 4.00 device-hours, which cost 10.00." in printed
        assert "step 10 of 40,000 (0%) · the rest would take about 261 min" in printed

    def test_every_rank_pays(self):
        reports = [profile(SlowHook()) for _ in range(4)]
        for rank, report in enumerate(reports):
            report.rank, report.system.world_size = rank, 4
        assert merged_from(*reports).findings[0].device_hours == pytest.approx(0.004)

    @pytest.mark.parametrize("option", [{"price_per_hour": "$2"}, {"price_per_hour": -1}, {"total_steps": 1.5}])
    def test_bad_values_are_refused(self, option):
        with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
            ProfilerSuite(**option)


@pytest.mark.slow
def test_the_flags_of_run_reach_a_script_that_has_its_own_suite():
    source = """
        from lightning_prof import ProfilerSuite
        from tests.toys import profile
        profile(suite=ProfilerSuite())
    """
    Path("train.py").write_text(textwrap.dedent(source))
    python("-m", "lightning_prof", "run", "--total-steps", "500", "--price-per-hour", "3", "train.py")
    report = Report.load("profile")
    assert (report.progress.total_steps, report.settings.price_per_hour) == (500, 3)


class TrialPruned(Exception):
    pass


@on_the_clock
def test_later_reports_are_one_line_unless_they_have_news(capsys):
    def lines_printed(module=None, *callbacks, error=None):
        module = module or Toy()
        if error:
            module.on_train_end = Mock(side_effect=error)
        with pytest.raises(type(error)) if error else nullcontext():
            profile(module, *callbacks)
        return capsys.readouterr().out.strip().splitlines()

    assert len(lines_printed()) > 10
    [line] = lines_printed()
    assert line.startswith("lightning_prof: fit finished in 315 ms · 10 steps · 63.5 samples/s · peak ")
    assert line.endswith(" · profile/report.json")
    assert len(lines_printed(SlowHook())) > 10
    [line] = lines_printed(SlowHook())
    assert " · slow_hook" in line
    assert [len(lines_printed(Toy(), CallGraph())) > 10 for _ in range(2)] == [True, False]
    assert [len(lines_printed(error=KeyError())) > 10 for _ in range(2)] == [True, True]
    [line] = lines_printed(error=TrialPruned())
    assert "fit interrupted after" in line
