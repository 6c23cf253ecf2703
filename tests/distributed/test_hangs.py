"""Jobs that hang or die: what is printed while they do, and what their reports say."""

import re
import threading
import time
from dataclasses import replace

import pytest

from lightning_prof import Report, phase, profile
from lightning_prof._threads import OwnThread
from lightning_prof.analysis.findings.hangs import explain_pause
from lightning_prof.cli.main import main
from lightning_prof.engine import background
from lightning_prof.report.findings import Failure
from lightning_prof.report.lines import Place
from lightning_prof.report.ranks import Hang
from tests import toys
from tests.callbacks.test_endings import saved_report
from tests.distributed import jobs
from tests.distributed.jobs import line_of, output_of, running
from tests.plain.test_profile import fitted
from tests.toys import merged_from, spend

# By job: the rank to blame, whether the job has a culprit's line, and what the finding must say.
HANGS = {
    "log_on_one_rank": (0, True, r"different collectives.*Rank 1 waits .* in all_reduce.*sync_dist"),
    "gather_on_one_rank": (1, True, r"different collectives.*Call all_gather on every rank"),
    "checkpoint_on_one_rank": (0, True, r"different collectives.*save on every rank"),
    "unequal_loaders": (1, False, r"Rank 0 has finished after 20 steps.*unequal length"),
    "stuck_worker": (1, True, r"Rank 1 waits for a loader worker, which is in time.sleep.*Rank 0 waits for other"),
    "suspended_rank": (1, False, r"Rank 1 has stopped reporting"),
    "stuck_in_a_plain_loop": (
        2,
        True,
        r"Rank 2 waits in time.sleep .*\(step 10, gradient/forward\). Ranks 0-1, 3 wait",
    ),
    "unequal_loaders_in_a_plain_loop": (0, False, r"different collectives.*unequal length"),
}


@pytest.mark.real_time
def test_real_hangs_are_printed_once_and_are_findings(subtests):
    with running(*(getattr(jobs, name) for name in HANGS), jobs.evaluation_on_one_rank):
        for name, (rank, has_line, words) in HANGS.items():
            with subtests.test(name):
                printed = output_of(name, "Try:")
                [finding] = [one for one in Report.load(name).findings if one.kind == "hang"]
                assert (finding.rank, printed.count("Try:")) == (rank, 1)
                assert re.search(words, f"{finding.evidence} {finding.advice}")
                if has_line:
                    assert finding.place.line == line_of(getattr(jobs, name))
                    assert f"jobs.py:{finding.place.line} in" in printed
        printed = output_of("evaluation_on_one_rank", "Rank 0 is still working. Rank 1 waits for other ranks")
        assert f"jobs.py:{line_of(jobs.evaluation_on_one_rank)}" in printed
        assert "hang" not in [one.kind for one in Report.load("evaluation_on_one_rank").findings]


@pytest.mark.slow
def test_the_first_error_is_reported_and_a_killed_rank_is_named(capsys):
    with running(jobs.error_on_one_rank, jobs.killed_rank):
        printed, after_the_kill = output_of("error_on_one_rank", "ENDED"), output_of("killed_rank", "ENDED")
    error = Report.load("error_on_one_rank").error
    assert (error.type, error.rank, error.step, error.is_consequence) == ("ValueError", 1, 10, False)
    assert set(re.findall(r"Stopped +(\w+ on rank \d)", printed)) == {"ValueError on rank 1"}
    killed = Report.load("killed_rank")
    assert (killed.error.is_consequence, killed.all_ranks.silent) == (True, [1])
    assert main(["report", "killed_rank"]) == 0
    assert all("No ending was saved by rank 1" in text for text in (after_the_kill, capsys.readouterr().out))


@pytest.fixture
def pausing(clock, monkeypatch, capsys):
    """Spends so many seconds, slowly enough for the background thread to look after each, and returns the notices."""
    monkeypatch.setattr(background, "PAUSE_S", 0.001)
    rounds, repeat = threading.Semaphore(0), background.BackgroundThread._repeat

    def counting(thread):
        jobs = thread.run_jobs
        thread.run_jobs = lambda: (jobs(), rounds.release())
        repeat(thread)

    def pause(seconds):
        for _ in range(seconds):
            spend(1000)
            while rounds.acquire(blocking=False):
                pass
            assert all(rounds.acquire(timeout=60) for _ in range(2))
        return capsys.readouterr().err

    monkeypatch.setattr(background.BackgroundThread, "_repeat", counting)
    return pause


@pytest.mark.parametrize("step_ms", [0, 950])
def test_a_pause_is_announced_within_15_s_and_so_is_its_end(pausing, step_ms):
    notices = []

    def after_step(step):
        spend(step_ms)
        if step == 7:
            notices.append(pausing(1))  # the usual step is learnt in the background
            with phase("upload"):
                notices.extend((pausing(4), pausing(10), pausing(20)))
            notices.append(pausing(1))

    report = fitted(after_step=after_step)
    assert re.fullmatch(
        r"\nlightning_prof: .* Rank 0 .* at test_hangs.py:\d+ \(step 7, \S*upload\)\.\n.*", notices[2], re.S
    )
    assert notices[4] == "\nlightning_prof: the run goes on, after a pause of about 35.0 s.\n"
    assert (notices[:2], notices[3], report.hang) == (["", ""], "", None)


def test_a_long_checkpoint_is_no_hang_and_is_mentioned_once(pausing):
    notices, findings = [], []

    def after_step(step):
        if step in (5, 8):
            with phase("checkpoint"):
                notices.append(pausing(20))
                findings.extend(Report.load("profile").findings)
            pausing(1)

    fitted(after_step=after_step)
    assert "The run is still saving a checkpoint after 9.00 s, which can be normal." in notices[0]
    assert not re.search("hang |stuck|Try", notices[0])
    assert (notices[1], [one for one in findings if one.kind == "hang"]) == ("", [])


def test_a_slow_first_batch_becomes_a_hang_after_five_minutes(pausing):
    with profile():
        early = pausing(15)
        spend(400_000)
        late = pausing(1)
    assert ("still on its first step" in early, "Try:" in early, "Try:" in late) == (True, False, True)


@pytest.mark.parametrize(("ending", "is_kept"), [(KeyboardInterrupt, True), (ValueError, False)])
def test_a_hang_that_is_interrupted_stays_in_the_report(clock, ending, is_kept):
    def after_step(step):
        if step == 6:
            spend(8000)
            saved_report(lambda report: report.hang)
            raise ending

    with pytest.raises(ending):
        fitted(after_step=after_step)
    assert ("hang" in [one.kind for one in Report.load("profile").findings]) == is_kept


@pytest.mark.real_sampler
def test_a_thread_that_training_waits_for_gives_the_line(clock):
    release, seen = threading.Event(), []

    def download():
        while not release.is_set():
            time.sleep(0.2)  # culprit

    def look():
        seen.append(saved_report(lambda report: report.hang and report.hang.where == "thread"))
        release.set()

    def after_step(step):
        if step == 6:
            OwnThread("looks", look)  # so that training is not taken to wait for it
            (thread := threading.Thread(target=download)).start()
            threading.Timer(0.5, spend, [8000]).start()
            thread.join()

    fitted(after_step=after_step)
    assert seen[0].findings[0].place.line == line_of(download)


def ranks_in(clock, hangs, **changes):
    one = toys.profile()
    one.system.world_size = len(hangs)
    return [replace(one, rank=rank, status="running", hang=hang, **changes) for rank, hang in enumerate(hangs)]


def waiting(line=80, collective="all_reduce", **changes):
    place = Place("/src/train.py", line, "main")
    return Hang(
        9.0, "rank_wait", 4, place=place, stack=[place], activity="collective", collective=collective, **changes
    )


def test_a_thousand_ranks_print_as_two(clock):
    stuck = Hang(9.0, "gradient/data", 4, place=Place("/src/data.py", 7, "read"), activity="waiting")
    report = merged_from(*ranks_in(clock, [stuck if rank == 612 else waiting() for rank in range(1000)]))
    assert (report.findings[0].rank, report.findings[0].place, report.hang.ranks) == (612, stuck.place, [612])
    assert report.findings[0].evidence.endswith(
        "Rank 612 waits at data.py:7 (step 4, gradient/data). "
        "Ranks 0-611, 613-999 wait for other ranks in all_reduce at train.py:80 (step 4, rank_wait)."
    )


@pytest.mark.parametrize(
    ("hangs", "is_hang", "words"),
    [
        ([waiting(), waiting()], True, "All ranks have been in the same collective"),
        ([waiting(expected="first_step")] * 2, False, "All ranks have been in the same collective"),
        (
            [waiting(), waiting(), waiting(91, "barrier")],
            True,
            "Rank 2 waits for other ranks in barrier at train.py:91",
        ),
        ([waiting(), Hang(9.0, "gradient/forward", expected="compile")], False, "still compiling"),
    ],
)
def test_what_is_said_of_ranks_that_all_pause(clock, hangs, is_hang, words):
    pause = explain_pause(merged_from(*ranks_in(clock, hangs)))
    assert (pause.is_hang, words in pause.finding.evidence) == (is_hang, True)


def test_a_rank_that_waits_does_not_blame_itself_in_its_own_file(clock):
    assert not explain_pause(ranks_in(clock, [waiting(), None])[0]).is_hang


@pytest.mark.parametrize(
    ("errors", "first"),
    [
        ([(100.0, True), (101.0, False)], 1),  # the clocks differ
        ([(100.2, False), (100.1, False)], 1),
        ([(100.1, True), (100.2, True)], 0),
        ([(None, False), (None, False)], 0),  # older reports have no times
    ],
)
def test_which_error_is_the_first(clock, errors, first):
    reports = ranks_in(clock, [None, None])
    for report, (at, is_consequence) in zip(reports, errors, strict=True):
        report.status, report.error = "failed", Failure("Error", raised_at=at, is_consequence=is_consequence)
    assert merged_from(*reports).error.rank == first
