import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from lightning_prof.sandbox.linux import landlock
from tests.toys import ROOT

ORDINARY_USER = 12345
HOST = """
import sys
from lightning_prof._errors import InputError
from lightning_prof.sandbox.host import open_host
from lightning_prof.sandbox.launch import Program

try:
    with open_host([], "--allow-writes" in sys.argv) as host:
        for _ in range(2 if "--twice" in sys.argv else 1):
            outcome = host.run(Program(["train.py"], None, int))
            print(outcome.output + outcome.suspicion(), end="")
except InputError as error:
    print(error, file=sys.stderr)
    sys.exit(2)
print(host.protection.name, end="", file=sys.stderr)
sys.exit(outcome.status)
"""


class Machine:
    """A user's project, home and temporary folder, and a way to run commands there as that user."""

    def __init__(self, root, user):
        self.root, self.user = root, user
        self.project, self.home, self.temporary = root / "project", root / "home", root / "tmp"
        self.variables = {"HOME": str(self.home), "TMPDIR": str(self.temporary), "PYTHONPATH": str(ROOT)}
        root.chmod(0o755)
        for folder in (self.project, self.home, self.temporary):
            folder.mkdir()
            self.give(folder)

    def give(self, path):
        if self.user != os.geteuid():
            os.lchown(path, self.user, self.user)

    def write(self, name, text="precious"):
        path = self.project / name
        for folder in reversed(path.parents):
            if not folder.exists():
                folder.mkdir()
                self.give(folder)
        path.write_text(textwrap.dedent(text))
        self.give(path)
        return path

    def state(self, root=None):
        """All that a change to any file or folder would show in, apart from the time of the temporary folder."""
        state = {}
        for path in (root or self.root).rglob("*"):
            status = path.lstat()
            content = path.read_bytes() if path.is_file() else None
            state[path] = None if path == self.temporary else (status.st_mode, status.st_ctime_ns, content)
        return state

    def run(self, system, *arguments):
        if system not in ("neither", "overlay_alone") and not landlock.version():
            pytest.skip("needs Landlock")
        command = [sys.executable, str(Path(__file__).with_name("as_system.py")), system, str(self.user)]
        kept = {name: value for name, value in os.environ.items() if not name.startswith(("XDG_", "HF_HOME", "TORCH"))}
        environment = {**kept, "PYTHONDONTWRITEBYTECODE": "1", "USER": "someone", **self.variables}
        command += [sys.executable, *arguments]
        return subprocess.run(command, cwd=self.project, env=environment, capture_output=True, text=True, timeout=300)

    def run_unchanged(self, system, *arguments):
        """Run Python, and check that it changes nothing and leaves nothing behind."""
        before = self.state()
        done = self.run(system, *arguments)
        assert self.state() == before, done.stderr
        return done

    def host(self, system, script, *options):
        self.write("train.py", script)
        return self.run_unchanged(system, "-c", HOST, *options)


@pytest.fixture(params=["this_user", pytest.param("ordinary_user", marks=pytest.mark.slow)])
def machine(request):
    is_another_user = request.param == "ordinary_user" and os.geteuid() == 0
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    with tempfile.TemporaryDirectory() as root:  # pytest's own folders are closed to other users
        yield Machine(Path(root).resolve(), ORDINARY_USER if is_another_user else os.geteuid())
