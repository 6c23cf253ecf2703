"""The console's short report: what it says, and what it leaves to `report --all`."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from lightning_prof import Report, compare, count, phase
from lightning_prof.analysis.findings import find
from lightning_prof.cli.main import main
from lightning_prof.render.flamegraph import sampled_stacks
from lightning_prof.render.html.page import html_page
from lightning_prof.render.phase_rows import main_phases
from lightning_prof.render.tables import line_table, phase_table, source_table
from lightning_prof.render.wording.findings import finding_cost
from lightning_prof.report.captures import Capture, Cost
from lightning_prof.report.compilation import Compile, GraphBreak
from lightning_prof.report.findings import Finding
from lightning_prof.report.gpu import GpuUse, Sensors
from lightning_prof.report.lines import GARBAGE_COLLECTOR, Line, Place, SampledStack, Samples
from lightning_prof.report.operators import OperatorLine, Operators
from lightning_prof.report.progress import Progress
from lightning_prof.report.schema import to_json
from lightning_prof.report.times import Phase, Steps
from tests.render.test_console import in_full, rendered
from tests.toys import ROOT, Toy, full_report, profile, spend

pytestmark = pytest.mark.usefixtures("clock")
SAVED = sorted((ROOT / "tests/analysis/reports").glob("*.json"))


class Busy(Toy):
    """A healthy run with far more phases than a glance can take in."""

    def training_step(self, batch, batch_idx):
        count("frames", 3)
        for number in range(20):
            with phase(f"part_{number}"):
                spend(20 + number)
        with phase("brief"):
            spend(0.005)
        return self.loss(batch)


def phase_names(text):
    table = re.search(r"^Phase.*?\n(.*?)\n\n", text, re.S | re.M)[1]
    return [row.split()[0] for row in table.splitlines()]


def test_a_healthy_run_says_what_ran_that_all_is_well_the_speed_the_phases_and_the_peak():
    text = rendered(profile(), saved_as="profile/report.json")
    assert len(text.splitlines()) <= 20
    assert "Toy · 5 parameters" in text
    assert "No findings" in text
    assert "Speed     63.5 samples/s · 31.5 ms per step · 10 steps" in text
    assert {"gradient", "forward", "backward"} <= set(phase_names(text))
    assert re.search(r"^Memory +peak \S+ [MG]B of", text, re.M)
    assert "More      lightning-prof report profile/report.json --all" in text


@pytest.mark.parametrize(
    ("own_s", "limit", "rows"),
    [(0.9, 2, ["gradient"]), (0.9, 3, ["gradient", "hooks", "hooks/lightning_prof"]), (0.3, 2, ["gradient", "hooks"])],
)
def test_the_profilers_own_work_does_not_pass_for_the_users_hooks(own_s, limit, rows):
    seconds = {"gradient": 9.0, "hooks": 1.0, "hooks/lightning_prof": own_s}
    phases = {path: Phase(total_s=total_s) for path, total_s in seconds.items()}
    assert list(main_phases(phases, limit)) == rows


@pytest.mark.parametrize("saved_as", [None, "page.html", "a b/report.json", "$(x)/report.json", "-a/report.json"])
def test_the_command_for_more_names_no_file_that_it_would_misread(saved_as):
    assert "More      lightning-prof report DIR --all" in rendered(profile(), saved_as=saved_as)


def test_the_phases_make_room_for_whatever_else_a_healthy_run_has_to_say():
    report = profile(Busy())
    assert len(rendered(report, saved_as="report.json").splitlines()) == 20
    report.wall_s = 600.0
    report.progress = Progress(700.0, 560.0, 0.8, total_steps=1000, left_s=900.0)
    report.gpu = GpuUse(idle_s=0.1, sensors=Sensors(9, 0.97, 310.0, energy_j=1e5, clock_mhz=1980.0))
    report.compile = Compile(30.0, 3, [GraphBreak(Place("a_long_name_of_a_file.py", 120, "forward"))] * 5)
    text = rendered(report, saved_as="report.json")
    assert len(text.splitlines()) == 20
    assert all(f"\n{label} " in text for label in ("Counts", "GPU", "Compile", "Progress", "Goodput"))


def test_notes_that_do_not_fit_are_counted_and_left_to_all():
    report = profile()
    report.unmeasured = {}
    report.memory.notes = [f"Caveat {number}. {'It takes two lines. ' * 5}" for number in range(6)]
    text = rendered(report, saved_as="report.json")
    assert len(text.splitlines()) == 20
    assert re.findall(r"Caveat (\d)", text) == ["0", "1", "2"]
    assert "--all has 3 more notes" in text
    assert len(re.findall(r"Caveat \d", in_full(report))) == 6


@pytest.mark.parametrize("path", SAVED, ids=lambda path: path.stem)
def test_a_finding_adds_a_few_lines_to_a_real_run(path):
    report = Report.load(path)
    report.captures, report.artifacts, report.error = [], [], None
    assert len(rendered(report, saved_as="report.json").splitlines()) <= 20 + 12 * len(report.findings)
    report.findings = []
    assert len(rendered(report, saved_as="report.json").splitlines()) <= 20


def test_all_has_every_phase_and_the_short_report_the_longest(capsys):
    report = profile(Busy())
    short = phase_names(capsys.readouterr().out)
    assert short == ["gradient", "forward", *(f"part_{number}" for number in range(19, 19 - len(short) + 2, -1))]
    assert sorted(phase_names(full_report(capsys))) == sorted(path.rpartition("/")[2] for path in report.phases)


def test_a_brief_phase_has_no_row_although_there_is_room():
    report = Report(phases={"gradient": Phase(1, 1.0), "gradient/forward": Phase(1, 0.9), "logging": Phase(1, 5e-5)})
    assert phase_names(rendered(report)) == ["gradient", "forward"]


def test_all_has_every_finding_whole():
    report = profile()
    report.findings = [Finding("slow_hook", seconds_lost=1.0, advice=f"Remedy {number}.") for number in range(5)]
    assert re.findall(r"Remedy (\d)", rendered(report)) == ["0", "1", "2"]
    assert re.findall(r"Remedy (\d)", in_full(report)) == ["0", "1", "2", "3", "4"]


def test_a_brief_operator_has_no_row():
    report = profile()
    operators = {"gradient/forward": [Cost("aten::mm", 1, 0.5), Cost("aten::t", 1, 2e-5)]}
    report.captures = [Capture("TraceCapture", 3, 3, 3, operators=operators)]
    assert re.findall(r"aten::\w+", rendered(report)) == ["aten::mm"]
    assert re.findall(r"aten::\w+", in_full(report)) == ["aten::mm", "aten::t"]


@pytest.mark.parametrize("epochs", [1, 2])
def test_the_time_per_iteration_is_shown_only_where_it_is_not_the_total(epochs):
    class Collects(Toy):
        def on_train_epoch_start(self):
            with phase("rollout"):
                spend(100)

    report = profile(Collects(), max_epochs=epochs)
    views = [rendered(report), in_full(report), html_page(report).decode()]
    assert ["per iteration" in view for view in views] == [epochs > 1] * 3
    assert "iteration_s" in phase_table(report).flattened()[0]  # a tracker's columns do not vary


@pytest.mark.parametrize(
    ("hours", "cost", "says"),
    [
        (0.00035, None, None),
        (0.00035, 0.0007, None),
        (0.2, 0.5, "Over the whole run that is 0.20 device-hours, which cost 0.50."),
        (3.0, None, "Over the whole run that is 3.00 device-hours."),
    ],
)
def test_a_cost_is_given_only_where_someone_would_care(hours, cost, says):
    assert finding_cost(Finding("slow_hook", device_hours=hours, cost=cost)) == says


@pytest.mark.parametrize(("wall_s", "is_shown"), [(0.3, False), (70.0, False), (600.0, True)])
def test_goodput_is_shown_only_for_a_run_that_outlasts_its_imports(wall_s, is_shown, capsys):
    report = profile()
    report.wall_s = wall_s
    Path("profile/report.json").write_bytes(to_json(report))
    capsys.readouterr()
    assert main(["runs", "."]) == 0
    views = [capsys.readouterr().out, rendered(report), in_full(report), html_page(report).decode()]
    assert [bool(re.search(r"goodput( \d| {3}|</dt>)", view, re.I)) for view in views] == [is_shown] * 4


LOG, LOSS = Place("train.py", 7, "step"), Place("train.py", 5, "step")


def with_a_collection(call, path="gradient/forward"):
    """A run of 10 s, of which a collection at a line that logs takes 4 s."""
    top = path.partition("/")[0]
    return Report(
        wall_s=10.0,
        steps=Steps(100, mean_s=0.1),
        phases={top: Phase(100, 10.0), path: Phase(100, 10.0, 10.0)},
        lines=[
            Line(LOG, path, seconds=4.0, source="self.log(loss)", kind="garbage", call=call),
            Line(LOSS, path, seconds=5.8, source="loss = model(batch)", kind="arithmetic"),
            Line(LOG, path, seconds=0.2, source="self.log(loss)"),
        ],
        samples=Samples(frames=[LOG, Place("", 0, call)], stacks=[SampledStack(path, [0, 1], 4.0)]),
    )


@pytest.mark.parametrize(("call", "seconds"), [(GARBAGE_COLLECTOR, 0.2), ("gc.collect", 4.2)])
def test_a_collection_is_a_lines_cost_only_if_the_line_asks_for_it(call, seconds):
    report = with_a_collection(call)
    for table in (source_table(report), line_table(report)):
        assert sum(row.item.seconds for row in table.rows if row.item.line.place == LOG) == pytest.approx(seconds)
    [(_, frames, _)] = sampled_stacks(report)
    assert (LOG in frames) == (call == "gc.collect")


def test_no_finding_blames_a_line_for_a_collection_that_it_set_off():
    assert find(with_a_collection(GARBAGE_COLLECTOR)) == []


@pytest.mark.parametrize(("longest_s", "place"), [(0.3, LOG), (4.0, None)], ids=["many", "one"])
def test_a_pause_names_a_line_only_if_it_sets_off_collections_again_and_again(longest_s, place):
    report = with_a_collection(GARBAGE_COLLECTOR)
    report.gc_s, report.samples.longest_collection = 4.0, {"gradient/forward": longest_s}
    assert [(finding.kind, finding.place) for finding in find(report)] == [("gc_pause", place)]


@pytest.mark.parametrize(("call", "places"), [(GARBAGE_COLLECTOR, []), ("gc.collect", [LOG])])
def test_nor_does_a_comparison(call, places):
    base, new = profile(max_epochs=5), profile(max_epochs=5)
    base.lines = [Line(LOG, "gradient/forward", seconds=0.01)]
    new.lines = [*base.lines, replace(base.lines[0], seconds=5.0, kind="garbage", call=call)]
    base.samples, new.samples = Samples(1000), Samples(1000)
    assert [line.place for line in compare(base, new).lines] == places


def test_a_pause_in_the_recorded_step_does_not_make_a_line_costlier_than_its_phase_allows():
    report = with_a_collection(GARBAGE_COLLECTOR)
    unseen = Place("train.py", 4, "step")
    report.operators = Operators(lines=[OperatorLine(unseen, forward_s=30.0)])
    seconds = {row.item.line.place: row.item.seconds for row in source_table(report).rows}
    assert seconds == pytest.approx({LOSS: 5.8, unseen: 4.0, LOG: 0.2})


@pytest.mark.parametrize(("backward_s", "forward_s"), [(0.0, None), (2.0, 5.8)])
def test_a_line_in_a_mark_of_the_step_is_forward_only_if_it_causes_a_backward_pass(backward_s, forward_s):
    report = with_a_collection(GARBAGE_COLLECTOR, "gradient/mine")
    report.operators = Operators(lines=[OperatorLine(LOSS, forward_s=5.8, backward_s=backward_s)])
    assert source_table(report).rows[0].item.forward_s == forward_s
