"""`lightning-prof trace`, on good files and bad."""

import codecs
import gzip
import json
from pathlib import Path

import pytest
import torch

from lightning_prof.cli.main import main
from tests.processes import run_script
from tests.traces.test_gpu import training

STARVED = training(fetch=20_000)
CONTENT = STARVED.content()


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(CONTENT, id="plain"),
        pytest.param(gzip.compress(CONTENT), id="gzipped"),
        pytest.param(codecs.BOM_UTF8 + CONTENT, id="with a byte order mark"),
        pytest.param(CONTENT.decode().encode("utf-16"), id="UTF-16"),
        pytest.param(json.dumps(STARVED.records).encode(), id="a bare list"),
        pytest.param(CONTENT.replace(b'"add"', b'"a\x01\xffdd", "occupancy": inf'), id="torch's invalid JSON"),
    ],
)
def test_a_trace_reads_alike_however_it_was_saved(content, capsys):
    Path("trace").write_bytes(content)
    assert main(["trace", "trace", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["idle_share"] == pytest.approx(0.545, abs=0.001)
    assert [finding["kind"] for finding in result["findings"]] == ["gpu_idle"]


def test_the_text_ends_with_findings_and_names_stay_text(capsys):
    Path("trace.json").write_bytes(CONTENT.replace(b"gemm_nt", rb"[red]x\u001b[2J"))
    assert main(["trace", "trace.json"]) == 0
    printed = capsys.readouterr().out
    assert printed.index("GPU idle") < printed.index("[red]x") < printed.index("1. gpu_idle")
    assert "\x1b" not in printed


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CONTENT[:-200], "is cut short"),
        (gzip.compress(CONTENT)[:-200], "is cut short"),
        (b"", "is empty"),
        (b"step,loss\n1,0.5\n", "is not a torch.profiler trace"),
        (b'{"schema": 1, "status": "finished"}', "is not a torch.profiler trace"),
        (CONTENT.replace(b'"ts"', b'"at"'), "is a damaged trace"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_told_what_it_is(content, words, capsys):
    Path("trace.json").write_bytes(content)
    assert main(["trace", "trace.json"]) == 2
    assert words in capsys.readouterr().err


def test_a_trace_of_the_cpu_has_no_device_events(capsys):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        torch.ones(3).sum()
    profiler.export_chrome_trace("trace.json")
    assert main(["trace", "trace.json"]) == 2
    assert "has no device events" in capsys.readouterr().err


def test_it_needs_no_torch():
    Path("trace.json").write_bytes(CONTENT)
    script = """
        import sys
        sys.modules["torch"] = None
        from lightning_prof.cli.main import main
        sys.exit(main(["trace", "trace.json"]))
    """
    assert "gpu_idle" in run_script(script, cold=True).stdout
