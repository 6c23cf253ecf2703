"""The ranks make room for a run, although in a plain loop they do not wait for each other."""

import os
from itertools import permutations
from pathlib import Path

import pytest

from lightning_prof import Report
from lightning_prof._errors import Guard
from lightning_prof.engine.job import Ranks
from lightning_prof.engine.output import Output
from lightning_prof.report.schema import to_json
from lightning_prof.report.times import Steps


@pytest.mark.parametrize(
    ("content", "is_old", "stays"),
    [
        (to_json(Report(status="running")), False, True),
        (to_json(Report(status="running")), True, False),
        (to_json(Report(status="finished")), False, False),
        (b"{", False, False),
    ],
    ids=["of this run", "of a killed run", "of this process's earlier run", "damaged"],
)
def test_another_ranks_report_stays_only_if_it_is_of_this_run(content, is_old, stays):
    file = Path("profile/report-rank1.json")
    file.parent.mkdir()
    file.write_bytes(content)
    if is_old:
        os.utime(file, (0, 0))
    output = Output("profile", "fit", Ranks(0, 0, 2, 2), guard := Guard())
    output.claim(lambda: False)
    output.release()
    output.close()
    assert (file.exists(), Path("profile/previous/1", file.name).exists(), guard.warnings) == (stays, not stays, {})


def run_ranks(order, steps):
    for rank in order:
        output = Output("profile", "fit", Ranks(rank, rank, 3, 3), guard := Guard())
        output.claim(lambda: False)
        output.save(Report(status="running", rank=rank, steps=Steps(count=steps)))
        output.release()
        output.close()
        assert guard.warnings == {}


def end_processes():
    for file in Path("profile").glob("*.json"):
        os.utime(file, (0, 0))


def steps_in(folder):
    return {file.name: Report.load(file).steps.count for file in Path(folder).glob("*.json")}


@pytest.mark.parametrize("order", [*permutations(range(3)), (1,), (2, 1)], ids=str)
def test_each_run_stays_whole_whichever_rank_starts_first(order):
    for steps in (1, 2, 3):
        run_ranks(order, steps)
        end_processes()
    folders = ("profile/previous/1", "profile/previous/2", "profile")
    names = [f"report-rank{rank}.json" for rank in order]
    if 0 in order:
        names.append("report.json")
    assert [steps_in(folder) for folder in folders] == [dict.fromkeys(names, steps) for steps in (1, 2, 3)]
