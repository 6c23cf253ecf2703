import json
import random

import pytest

from lightning_prof import ProfilerSuite, compare, phase
from lightning_prof.cli.main import main
from lightning_prof.render.comparison import comparison_markdown
from lightning_prof.report.clues import Clues
from lightning_prof.report.findings import Finding
from lightning_prof.report.lines import Line, Place, Samples
from tests.toys import Toy, loader, profile, spend

pytestmark = pytest.mark.usefixtures("clock")


def run(name, *, forward=0.0, rollout=0.0, warmup=0.0, noise=0.0, seed=0, epochs=4, batch_size=2):
    """Steps of 31.5 ms, ten an epoch."""
    rng = random.Random(seed)

    class Variant(Toy):
        def on_train_epoch_start(self):
            if rollout:
                with phase("rollout/a|b<i>"):
                    spend(rollout + warmup * (self.current_epoch == 0))

        def training_step(self, batch, batch_idx):
            spend(forward + noise * rng.random() + warmup * (self.global_step == 0))
            return self.loss(batch)

    return profile(Variant(), train=loader(10, batch_size), suite=ProfilerSuite(dirpath=name), max_epochs=epochs)


def test_a_slower_rollout_fails_although_steps_are_the_same():
    comparison = compare(run("a", rollout=185), run("b", rollout=425))
    assert (comparison.verdict, comparison.exit_status) == ("slower", 1)
    assert comparison.total.percent == pytest.approx(48)
    assert comparison.phases["gradient"].percent == pytest.approx(0, abs=1e-6)
    assert comparison.phases["rollout"].new_s == pytest.approx(0.425 / 20)


def test_warmup_and_length_do_not_count():
    comparison = compare(run("a", rollout=185), run("b", rollout=185, warmup=9000, epochs=7))
    assert (comparison.verdict, comparison.total.percent) == ("not_slower", pytest.approx(0, abs=1e-6))


def test_a_changed_batch_size_is_judged_by_the_sample_and_warned_of():
    comparison = compare(run("a"), run("b", batch_size=4))
    assert comparison.total.percent == pytest.approx(-50)
    assert comparison.warnings == ["The batch size differs: 2 in base, 4 in new."]


def test_other_hardware_and_versions_are_warned_of():
    base, new = run("a"), run("b")
    new.system.torch, new.system.gpu_name = "9.9", "H100"
    assert [warning.split()[1] for warning in compare(base, new).warnings] == ["gpu_name", "torch"]


def test_noise_gives_no_verdict():
    comparison = compare(run("a", noise=200), run("b", noise=200, forward=6, seed=3))
    assert (comparison.verdict, comparison.exit_status) == ("too_noisy", 3)
    assert comparison.total.low_percent < 5 < comparison.total.high_percent


def test_several_reports_a_side_show_the_noise_between_runs():
    base = [run(f"a{index}", forward=extra) for index, extra in enumerate((0, 8, 4))]
    new = [run(f"b{index}", forward=extra) for index, extra in enumerate((9, 1, 8))]
    assert compare(base[0], new[0]).verdict == "slower"
    assert compare(base, new).verdict == "too_noisy"
    assert main(["compare", "--base", "a0", "a1", "a2", "--new", "b0", "b1", "b2"]) == 3


def test_runs_in_pairs_cancel_the_machines_drift():
    drift = (0, 12, 3, 20, 8)
    base = [run("a", forward=extra, epochs=1) for extra in drift]
    new = [run("b", forward=1.15 * (31.5 + extra) - 31.5, epochs=1) for extra in drift]
    new[2] = run("b", forward=90, epochs=1)
    comparison = compare(base, new)
    assert (comparison.verdict, comparison.total.percent) == ("slower", pytest.approx(15))
    assert compare(base[:4], new[:4]).verdict == "too_noisy"


def test_the_memory_limit():
    base, new = run("a"), run("b")
    new.memory.peak_bytes = 2 * base.memory.peak_bytes
    assert compare(base, new).exit_status == 0
    assert (compare(base, new, fail_memory_above=50).exit_status, compare(base, new).memory_percent) == (1, 100)
    new.memory = None
    new.ranks = []
    assert compare(base, new, fail_memory_above=50).exit_status == 3


@pytest.mark.parametrize(
    ("field", "value", "status"),
    [("status", "failed", 3), ("status", "running", 3), ("stage", "test", 3), ("status", "interrupted", 0)],
)
def test_a_run_that_crashed_or_did_other_work_cannot_pass(field, value, status):
    base, new = run("a", forward=10), run("b")
    setattr(new, field, value)
    comparison = compare(base, new)
    assert (comparison.exit_status, comparison_markdown(comparison).startswith("**No pass")) == (status, bool(status))


def test_the_command(capsys):
    run("a", rollout=100)
    run("b", rollout=100, forward=4.15)
    capsys.readouterr()
    assert main(["compare", "a", "b/report.json"]) == 1
    assert "Slower: +10.0% per sample" in (printed := capsys.readouterr().out)
    assert max(map(len, printed.splitlines())) <= 80
    assert main(["compare", "a", "b", "--fail-above", "12%", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["total"]["percent"] == pytest.approx(10)
    assert main(["compare", "a", "b", "--markdown"]) == 1
    markdown = capsys.readouterr().out
    assert "| `gradient/forward` | 2.00 ms | " in markdown
    assert "<i>" not in markdown
    assert {line.count("|") for line in markdown.splitlines() if line.startswith("|")} == {6}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a"], "two reports"),
        (["a", "missing"], "missing does not exist"),
        (["a", "a", "--fail-above", "x"], "--fail-above"),
        (["a", "a", "--fail-above", "nan"], "percentage"),
        (["a", "short"], "short has no step outside warm-up"),
    ],
)
def test_bad_input(arguments, message, capsys):
    run("a", epochs=1)
    profile(suite=ProfilerSuite(dirpath="short"), max_steps=2)
    assert main(["compare", *arguments]) == 2
    assert message in capsys.readouterr().err


def sampled(report, folder, lines, count=2000, effective=2000.0):
    report.samples = Samples(count)
    report.internal |= Clues(effective_samples=effective).as_section()["internal"]
    report.lines = [
        Line(Place(f"{folder}/train.py", number, "step"), "gradient/forward", seconds=seconds, source=source)
        for number, source, seconds in lines
    ]
    return report


def test_lines_that_got_slower_are_named_although_they_have_moved():
    base = sampled(run("a"), "/main", [(10, "x = decode(a|b)", 0.1), (11, "y = same(x)", 0.5)])
    lines = [(20, "x = decode(a|b)", 0.5), (21, "y = same(x)", 0.51), (22, "check(y)", 0.2)]
    comparison = compare(base, sampled(run("b", forward=15), "/branch", lines))
    assert [(line.place.line, line.change.percent) for line in comparison.lines] == [
        (20, pytest.approx(400)),
        (22, None),
    ]
    assert comparison.lines[0].change.new_s == pytest.approx(0.5 / 74)
    assert "| train.py&#58;20  x = decode(a&#124;b) | 1.35 ms | 6.76 ms | +400% |" in comparison_markdown(comparison)
    assert json.loads(json.dumps(comparison.to_dict()))["lines"][1]["source"] == "check(y)"


@pytest.mark.parametrize(("effective", "is_named"), [(2000.0, True), (20.0, False)])
def test_samples_that_were_mostly_taken_early_do_not_make_a_line_sure(effective, is_named):
    base = sampled(run("a"), ".", [(10, "x = decode(row)", 0.2)], effective=effective)
    new = sampled(run("b", forward=15), ".", [(10, "x = decode(row)", 0.5)], effective=effective)
    assert bool(compare(base, new).lines) == is_named


def test_lines_that_were_mended_or_removed_are_named_as_faster():
    lines = [(10, "x = decode(row)", 0.5), (11, "y = same(x)", 0.5), (12, "check(y)", 0.2)]
    new = sampled(run("b"), ".", [(20, "x = decode(row[0])", 0.1), (21, "y = same(x)", 0.49)])
    comparison = compare(sampled(run("a", forward=15), ".", lines), new)
    changes = [(line.place.line, line.change.percent) for line in comparison.faster_lines]
    assert (changes, comparison.lines) == ([(10, pytest.approx(-80)), (12, -100)], [])
    markdown = comparison_markdown(comparison)
    assert ("Faster lines" in markdown, "Slower lines" in markdown) == (True, False)
    assert "| train.py&#58;10  x = decode(row) | 6.76 ms | 1.35 ms | -80.0% |" in markdown


def test_an_edited_line_is_compared_with_its_earlier_self():
    base = sampled(run("a"), ".", [(10, "row = table.loc[index]", 0.1), (11, "count += 1", 0.1)])
    new = sampled(run("b", forward=15), ".", [(11, "row = table.copy().loc[index]", 0.5), (12, "save(row)", 0.3)])
    assert [line.change.percent for line in compare(base, new).lines] == [pytest.approx(400), None]


def test_lines_are_matched_in_a_copy_of_the_script():
    base = sampled(run("a"), ".", [(10, "x = decode(row)", 0.1), (11, "y = same(x)", 0.5)])
    new = sampled(run("b", forward=15), ".", [(10, "x = decode(row)", 0.5), (11, "y = same(x)", 0.5)])
    for line in new.lines:
        line.place.file = "train_v2.py"
    assert [(line.place.line, line.change.percent) for line in compare(base, new).lines] == [(10, pytest.approx(400))]


def test_a_run_that_waited_for_the_cpu_is_warned_of():
    busy = run("b")
    busy.findings = [Finding("cpu_contention")]
    assert compare(run("a"), busy).warnings[0].startswith("A new run had to wait for the CPU.")


def test_no_line_is_named_on_weak_evidence():
    before, after = [(10, "x = f()", 0.1)], [(10, "x = f()", 0.4)]
    slower = run("b", forward=15)
    assert compare(sampled(run("a"), ".", before, count=20), sampled(slower, ".", after, count=20)).lines == []
    assert compare(sampled(run("a"), ".", [], count=0), sampled(slower, ".", after)).lines == []
    a_little, noisy = [(10, "x = f()", 1.05)], run("c", noise=60)
    assert (
        compare(sampled(run("a"), ".", [(10, "x = f()", 1.0)], 10**6), sampled(noisy, ".", a_little, 10**6)).lines == []
    )
