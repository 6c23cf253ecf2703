"""Wherever the quick rank waits, the slow one is named. Real processes, over gloo."""

import pytest

from lightning_prof import Report
from tests.distributed import jobs
from tests.distributed.jobs import SLOW_S, line_of, output_of, running
from tests.toys import assert_sound

SLOW_IN = {
    "wait_for_buffers": "gradient/data",
    "wait_in_own_collective": "gradient/forward",
    "wait_for_a_handle": "gradient/data",
    "wait_in_fsdp": "gradient/data",
    "wait_in_tensor_parallelism": "gradient/data",
}


def report_of(name):
    output_of(name, "ENDED")
    report = Report.load(f"{name}/profile/report.json")
    assert_sound(report)
    assert report.warnings == []
    return report


@pytest.mark.real_time
def test_the_slow_rank_is_named_and_the_wait_is_a_wait(subtests):
    with running(*(getattr(jobs, name) for name in SLOW_IN), in_turn=True):
        for name, path in SLOW_IN.items():
            with subtests.test(name):
                report = report_of(name)
                [finding] = [one for one in report.findings if one.kind != "cpu_contention"][:1]
                assert (finding.kind, finding.rank, finding.phase) == ("straggler", 1, path)
                assert report.phases["rank_wait"].steady_s > SLOW_S * report.steps.timed / 2
                assert report.system.ranks_per_batch == (2 if "tensor" in name else 1)
    own = Report.load("wait_in_own_collective").findings
    assert [one.place.line for one in own if one.kind == "straggler"] == [line_of(jobs.wait_in_own_collective)]


@pytest.mark.slow
def test_ranks_that_share_a_batch_count_it_once():
    with running(jobs.fsdp_with_tensor_parallelism, jobs.one_share_for_both_ranks):
        for name, batches in {"fsdp_with_tensor_parallelism": 2, "one_share_for_both_ranks": 1}.items():
            report = report_of(name)
            slowest_s = max(rank.steps.mean_s for rank in report.ranks)
            assert report.steps.samples_per_s == pytest.approx(2 * batches / slowest_s)


@pytest.mark.slow
def test_a_compiled_collective_stays_in_one_graph_and_torch_is_put_back():
    with running(jobs.compiled_collective):
        assert output_of("compiled_collective", "ENDED").count("GRAPHS 1 RESTORED True") == 2


@pytest.mark.slow
def test_many_synchronised_logs():
    with running(jobs.many_synchronised_logs):
        findings = report_of("many_synchronised_logs").findings
    [finding] = [one for one in findings if one.place and one.place.line == line_of(jobs.many_synchronised_logs)]
    assert (finding.kind, "sync_dist" in finding.advice) == ("collective_bound", True)
