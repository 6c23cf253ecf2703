"""The package works from a wheel and from a git URL, outside the checkout."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from lightning_prof import Report
from tests.toys import ROOT


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_dagger_runs_from_an_install(source):
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir=dist", ROOT)
        [package] = Path("dist").glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    venv.create("new", with_pip=True)
    run("new/bin/python", "-m", "pip", "install", "--no-deps", package)
    # The dependencies take minutes to install, so they are borrowed. The editable install does not come with them.
    [site] = Path("new").absolute().glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert str(site) in run("new/bin/python", "-c", "import lightning_prof; print(lightning_prof.__file__)")
    assert (site / "lightning_prof/py.typed").exists()
    assert list((site / "lightning_prof/hardware").glob("*.y*ml"))
    run("new/bin/lightning-prof", "dagger", "--dirpath=out", "--override", "trainer.max_epochs=1")
    assert (Report.load("out").status, Report.load("out").warnings) == ("finished", [])
    assert Path("out/report.html").exists()
