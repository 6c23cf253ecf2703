"""The life of a run: what it saves, logs and prints, and when."""

import gc
from pathlib import Path
from types import SimpleNamespace

import pytest

from lightning_prof import CallGraph, Report, StepTimer, TraceCapture, phase, profile
from lightning_prof._errors import Guard
from lightning_prof._threads import own_threads
from lightning_prof.collectors.memory.breakdown import MemoryBreakdown
from lightning_prof.engine.config import Config, Options
from lightning_prof.render.html import page
from tests import toys
from tests.callbacks.test_endings import saved_report
from tests.plain.test_profile import fitted
from tests.toys import spend

pytestmark = pytest.mark.usefixtures("clock")


def test_nothing_is_logged_once_an_error_has_ended_the_run():
    class Failing(toys.Toy):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            assert batch_idx < 3

    logger = toys.pl.loggers.CSVLogger("logs")
    with pytest.raises(AssertionError):
        toys.profile(Failing(), logger=logger, log_every_n_steps=2)
    assert Path(logger.log_dir, "metrics.csv").read_text().count("\n") == 2  # the heading, and step 1


@pytest.mark.parametrize("fails", [False, True])
def test_a_rank_other_than_the_first_prints_only_its_failure(fails, monkeypatch, capsys):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    try:
        fitted(after_step=lambda step: fails and 1 / 0)
    except ZeroDivisionError:
        assert fails
    assert ("lightning_prof: fit" in capsys.readouterr().out, Report.load("profile/report-rank1.json").rank) == (
        fails,
        1,
    )


def test_the_background_thread_has_ended_before_any_collector_stops(monkeypatch):
    stop, threads = MemoryBreakdown.stop, []

    def noting_threads(collector, error):
        threads.append([thread.name for thread in own_threads()])
        stop(collector, error)

    monkeypatch.setattr(MemoryBreakdown, "stop", noting_threads)
    fitted()
    assert threads == [[]]


def test_the_end_of_a_hang_is_saved_at_once():
    with profile():
        spend(6000)
        saved_report(lambda report: report.hang)
        with phase("moving again"):
            assert saved_report(lambda report: not report.hang).status == "running"


def test_every_earlier_run_is_kept():
    for steps in range(1, 6):
        fitted(toys.loader(steps))
    assert [Report.load(f"profile/previous/{number}").steps.count for number in range(1, 5)] == [1, 2, 3, 4]


def test_uploads_are_off_if_the_suite_says_so_beside_other_callbacks():
    suite = Options("ProfilerSuite", upload_artifacts=False)
    assert [Config(given, Guard()).upload_artifacts for given in ([StepTimer()], [StepTimer(), suite])] == [True, False]


def test_a_logger_that_changes_its_metrics_changes_no_others():
    rows = []
    loggers = [lambda metrics, step: metrics.clear(), lambda metrics, step: rows.append(metrics)]
    fitted(loggers=[SimpleNamespace(log_metrics=log) for log in loggers])
    assert ["prof/step_time_s" in row for row in rows] == [True]


def test_two_windows_of_one_kind_write_to_different_files():
    with toys.profiler_warnings() as messages:
        fitted(
            callbacks=[
                CallGraph(start_step=3),
                CallGraph(start_step=5),
                TraceCapture(start_step=50),
                TraceCapture(start_step=60),
            ]
        )
    assert sorted(path.name for path in Path("profile").rglob("*.prof")) == [
        "rank0.steps3-3.prof",
        "rank0.steps5-5-2.prof",
    ]
    assert len(messages) == 2


@pytest.mark.page
@pytest.mark.parametrize("is_collecting", [True, False])
def test_drawing_the_page_sets_off_no_garbage_collection(is_collecting, monkeypatch, request):
    html_page, collections = page.html_page, []

    def counting_collections(report):
        before = sum(generation["collections"] for generation in gc.get_stats())
        text = html_page(report)
        collections.append(sum(generation["collections"] for generation in gc.get_stats()) - before)
        return text

    monkeypatch.setattr(page, "html_page", counting_collections)
    request.addfinalizer(gc.enable)
    if not is_collecting:
        gc.disable()
    fitted()
    assert (collections, gc.isenabled()) == ([0], is_collecting)
