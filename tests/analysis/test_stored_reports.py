"""What users stored must open in every later release; what is damaged must give a message."""

import contextlib
import dataclasses
import json
import random
import re
from pathlib import Path

import pytest

from lightning_prof import Report
from lightning_prof._errors import InputError
from lightning_prof.cli.config.loading import load_config
from lightning_prof.cli.main import main
from lightning_prof.render.html import page
from lightning_prof.report.diagnostic import DIAGNOSTIC_FIELDS
from lightning_prof.report.reading import parse_report
from tests.toys import ROOT

SCHEMA_1 = Path(__file__).with_name("report_schema_1.json")  # never regenerate this file
DAMAGE = [None, 0, -1, 1e29, 1e-320, 0.5, "", "text", "\ud800", True, [], {}, [0], {"": {}}]


def holds_all_of(now, stored):
    if isinstance(stored, dict):
        return all(key in now and holds_all_of(now[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(now) == len(stored) and all(map(holds_all_of, now, stored))
    return now == stored


def test_a_schema_1_report_opens_whole(capsys):
    assert holds_all_of(Report.load(SCHEMA_1).to_dict(), json.loads(SCHEMA_1.read_text()))
    assert main(["report", str(SCHEMA_1), "--html", "page.html"]) == 0
    assert main(["compare", str(SCHEMA_1), str(SCHEMA_1), "--fail-above", "500"]) == 0
    assert "rollout_bound" in capsys.readouterr().out


def parsed(**changes):
    return parse_report(json.dumps(json.loads(SCHEMA_1.read_text()) | changes).encode(), "it")


def test_unknown_keys_are_passed_over_whatever_they_hold():
    assert parsed(later=[float("nan"), 1e99], **{"\ud800": 1}) == parsed()


def test_numbers_take_their_fields_type_and_absent_keys_their_default():
    steps = parsed(steps={"count": 3.0, "mean_s": 2, "warmup": 2**53 + 1}).steps
    assert (repr(steps.count), repr(steps.mean_s), steps.warmup, steps.slowest) == ("3", "2.0", 2**53 + 1, [])


@pytest.mark.parametrize(
    "file", [SCHEMA_1, *sorted(SCHEMA_1.with_name("reports").glob("*.json"))], ids=lambda file: file.stem
)
def test_a_report_whose_diagnostic_fields_are_null_opens_and_is_shown(file):
    def without_diagnostics(value):
        if isinstance(value, list):
            return list(map(without_diagnostics, value))
        if not dataclasses.is_dataclass(value):
            return value
        members = {name: without_diagnostics(member) for name, member in vars(value).items()}
        assert set(DIAGNOSTIC_FIELDS.get(type(value), ())) <= set(members)
        return members | dict.fromkeys(DIAGNOSTIC_FIELDS.get(type(value), ()))

    whole = parse_report(file.read_bytes(), "it")
    Path("report.json").write_text(json.dumps(without_diagnostics(whole), default=vars))
    report = Report.load("report.json")
    assert (report.blocks, report.samples, report.phases) == ([], None, whole.phases)
    assert main(["report", "report.json"]) == 0


def test_lone_surrogates_are_kept():
    assert parsed(unmeasured={"\ud800": "\udc80"}).unmeasured == {"\ud800": "\udc80"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(
            ({"wall_s": absurd}, "wall_s should be a number, but is NaN, infinite, or 1e+30")
            for absurd in (float("nan"), float("inf"), float("-inf"), 1e30, -1e30, 10**31)
        ),
        ({"wall_s": "1"}, "wall_s should be a number, but is text"),
        ({"wall_s": True}, "wall_s should be a number, but is true or false"),
        ({"wall_s": "\ud800"}, r"the text '\ud800' stands where"),
        ({"steps": {"count": 0.5}}, "steps.count should be a whole number"),
        ({"steps": None}, "steps should be an object, but is null"),
        ({"steps": []}, "steps should be an object, but is a list"),
        ({"findings": {}}, "findings should be a list, but is an object"),
        ({"findings": [{"kind": "a", "rank": "1"}]}, "findings[0].rank should be a whole number"),
        ({"findings": [{}]}, "findings[0] does not fit (Object missing required field `kind`)"),
        ({"phases": {"rollout": {"total_s": None}}}, ".total_s should be a number"),
        ({"status": "done"}, "status does not fit (Invalid enum value 'done')"),
    ],
)
def test_a_message_names_the_bad_field(changes, message):
    with pytest.raises(InputError, match=re.escape(message)):
        parsed(**changes)


def damaged(rng):
    data = json.loads(SCHEMA_1.read_text())
    for _ in range(rng.choice([1, 1, 2, 6])):
        holder, key = data, rng.choice(list(data))
        while isinstance(holder[key], dict | list) and holder[key] and rng.random() < 0.9:
            holder = holder[key]
            key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if rng.random() < 0.3:
            del holder[key]
        else:
            is_number = type(holder[key]) in (int, float) and rng.random() < 0.8
            holder[key] = rng.choice(DAMAGE[:6] if is_number else json.loads(json.dumps(DAMAGE)))
    return data


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 600), marks=pytest.mark.slow)])
def test_a_damaged_report_gives_a_message_or_a_result(seeds, monkeypatch, capsys):
    draw = page.render_figures
    for seed in seeds:
        monkeypatch.setattr(page, "render_figures", draw if seed % 20 == 0 else lambda *_: {})
        text = json.dumps(damaged(random.Random(seed)))
        for name in ("damaged.json", "report-rank0.json", "report-rank1.json"):
            Path(name).write_text(text)
        for command in (
            ["report", "damaged.json", "--html", "x.html"],
            ["report", "."],
            ["compare", "damaged.json", str(SCHEMA_1)],
        ):
            status = main(command)
            assert (status == 2) == (".json" in capsys.readouterr().err), (seed, command)


@pytest.mark.slow
def test_a_damaged_config_gives_a_message_or_a_result():
    original = (ROOT / "configs/step_benchmark.yaml").read_bytes()
    pieces = [
        b"\t",
        b"\x00",
        b"\xff",
        b": ",
        b"${",
        b"${a}",
        b"*a",
        b"&a ",
        b"!!int ",
        b"!!binary ",
        b"? ",
        b"- ",
        b"{",
        b"???",
        b"null: ",
        b"\n",
    ]
    results = []
    for seed in range(300):
        rng = random.Random(seed)
        at = rng.choice([index + 1 for index, byte in enumerate(original) if byte in b" \n"][60:])
        Path("damaged.yaml").write_bytes(
            original[:at] + rng.choice(pieces) + original[at + rng.choice([0, 0, 9, 900]) :]
        )
        with contextlib.suppress(InputError):
            results.append(load_config(["damaged.yaml"]))
    assert 0 < len(results) < 300
    assert all(isinstance(result, dict) for result in results)
