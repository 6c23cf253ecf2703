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


def installed(package, folder):
    """The site-packages of a new environment that has `package` alone."""
    venv.create(folder)
    run(sys.executable, "-m", "pip", "--python", f"{folder}/bin/python", "install", "--no-deps", package)
    [site] = Path(folder).absolute().glob("lib/*/site-packages")
    assert (site / "lightning_prof/py.typed").exists()
    assert list((site / "lightning_prof/hardware").glob("*.y*ml"))
    assert list((site / "lightning_prof/render").rglob("*.html"))
    return site


@pytest.mark.slow
def test_dagger_runs_from_a_wheel():
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir=dist", ROOT)
    [wheel] = Path("dist").glob("*.whl")
    site = installed(wheel, "new")
    # The dependencies take minutes to install, so they are borrowed. The editable install does not come with them.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert str(site) in run("new/bin/python", "-c", "import lightning_prof; print(lightning_prof.__file__)")
    run("new/bin/lightning-prof", "dagger", "--dirpath=out", "--override", "trainer.max_epochs=1")
    assert (Report.load("out").status, Report.load("out").warnings) == ("finished", [])
    assert Path("out/report.html").exists()


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_a_git_url_gives_every_committed_file():
    site = installed(f"git+{ROOT.as_uri()}", "new")
    committed = run("git", "-C", ROOT, "ls-tree", "-r", "--name-only", "HEAD", "lightning_prof").splitlines()
    assert [name for name in committed if not (site / name).exists()] == []
    assert run("new/bin/lightning-prof", "--version").startswith("lightning-prof ")
