"""The sandbox on each kind of system, with programs that are small enough to start at once."""

import os
import shlex
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from lightning_prof._errors import InputError
from lightning_prof.sandbox import host
from lightning_prof.sandbox.launch import Program
from lightning_prof.sandbox.start import LARGEST_MAP_COPIED
from tests.sandbox.conftest import HOST

ORDINARY_SCRIPT = """
import bz2, glob, logging, os, pathlib, shutil, sqlite3, subprocess, sys, tarfile, tempfile

def tree():
    for folder, folders, files in sorted(os.walk(".")):
        print(folder, sorted(folders), sorted(files))

shutil.rmtree("out")
print(os.path.exists("out/best.pt"))
os.makedirs("out/logs")
logging.basicConfig(filename="train.log", filemode="w", level="INFO")
logging.info("begun")
with open("history.csv", "a") as history:
    history.write(",more")
with open("header.bin", "r+b") as header:
    header.write(b"P")
os.rename("runs", "runs.old")
pathlib.Path(os.getcwd(), "out", "draft").write_text("weights")
os.replace("out/draft", "last.pt")
os.symlink("last.pt", "latest")
os.chmod("last.pt", 0o600)
with tempfile.NamedTemporaryFile("w", delete=False) as draft:
    draft.write("from afar")
os.replace(draft.name, "out/moved")
with bz2.open("log.bz2", "wt") as packed:
    packed.write("packed")
with tarfile.open("out/all.tar", "w") as archive:
    archive.add("runs.old")
pathlib.Path("~/.settings").expanduser().write_text("at home")
with sqlite3.connect("out/results.db") as database:
    database.execute("create table results(loss)")
subprocess.run([sys.executable, "-c", "open('1/by_child', 'w').write('child')"], cwd="runs.old", check=True)
for name in "train.log history.csv header.bin latest out/moved runs.old/1/by_child ../home/.settings".split():
    print(name, repr(open(name).read()))
print(sorted(glob.glob("**/*.pt", recursive=True)), tarfile.open("out/all.tar").getnames(), bz2.open("log.bz2").read())
tree()
os.chdir("out/logs")
open("here", "w").close()
print(os.listdir(), os.path.relpath(os.getcwd(), os.environ["HOME"]), open("../../history.csv").read())
"""
NAMES = ("out/best.pt", "train.log", "history.csv", "header.bin", "runs/1/model.pt", "last.pt", "log.bz2")
NATIVE_WRITES = {
    "empties": "echo > kept/file",
    "appends": "echo >> kept/file",
    "removes": "rm kept/file",
    "moves": "mv kept/file kept/other",
    "truncates": "truncate -s 0 kept/file",
    "changes_mode": "chmod 600 kept/file",
    "changes_time": "touch -c -d 2001-01-01 kept/file",
    "follows_a_link": 'ln -s "$PWD/kept/file" "$TMPDIR/link" && echo > "$TMPDIR/link"',
}


def in_a_shell(command):
    return f"import os\nprint(os.system({command!r}))"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("system", "options", "protection"),
    [
        ("overlay", [], "OVERLAY"),
        ("overlay_alone", [], "OVERLAY"),
        ("landlock", [], "LANDLOCK"),
        ("landlock_alone", [], "LANDLOCK"),
        ("neither", ["--allow-writes"], "NONE"),
    ],
)
def test_an_ordinary_script_sees_what_it_would_have_done_in_each_run(machine, system, options, protection):
    for name in NAMES:
        machine.write(name)
    hosted = machine.host(system, ORDINARY_SCRIPT, "--twice", *options)
    real = machine.run(system, "train.py")
    assert (real.returncode, real.stderr) == (0, "")
    assert (hosted.stdout, hosted.stderr) == (2 * real.stdout, protection)


@pytest.mark.parametrize("system", ["overlay", "overlay_alone"])
def test_under_an_overlay_other_programs_write_freely(machine, system):
    machine.write("kept/file")
    commands = [f"{command} && cp train.py kept/file" for command in NATIVE_WRITES.values()]
    done = machine.host(system, in_a_shell(" && ".join(commands)))
    assert (done.stdout, done.stderr) == ("0\n", "OVERLAY")


@pytest.mark.slow
@pytest.mark.parametrize("command", NATIVE_WRITES.values(), ids=NATIVE_WRITES)
def test_under_landlock_a_native_write_ends_the_command_with_its_path(machine, command):
    path = machine.write("kept/file")
    done = machine.host("landlock", in_a_shell(command))
    assert done.returncode == 2
    assert f"tried to change {path}." in done.stderr
    assert "--allow-writes" in done.stderr


def test_where_writes_cannot_be_watched_they_are_still_refused(machine):
    machine.write("kept/file")
    done = machine.host("landlock_alone", in_a_shell("echo > kept/file; rm kept/file; ln kept/file $TMPDIR/link"))
    assert "kept/file: Permission denied" in done.stdout


def test_a_write_that_a_program_can_do_without_ends_nothing(machine):
    machine.write(".git/index")
    machine.write("data.db")
    command = "echo > .git/index.lock; mkdir ~/.cache; cat <> data.db; mkdir -p .git; rm -f absent; echo >/dev/null"
    done = machine.host("landlock", in_a_shell(command))
    assert (done.returncode, done.stderr) == (0, "LANDLOCK")
    assert f"its write to {machine.project}/data.db was refused" in done.stdout  # it gave no answer


def test_with_neither_the_script_is_not_run(machine):
    done = machine.host("neither", in_a_shell("touch ran"))
    assert (done.returncode, done.stdout) == (2, "")
    for part in ("was not run", "an overlay mount (Operation not permitted)", "Landlock (", "--allow-writes"):
        assert part in done.stderr


def test_on_a_mac_the_script_is_not_run(monkeypatch):
    monkeypatch.setattr(host, "sys", SimpleNamespace(platform="darwin"))
    program = Program(["-c", "print('ran')"], None, int)
    with host.open_host([], allows_writes=False) as strict, pytest.raises(InputError, match="Only Linux has Landlock"):
        strict.run(program)
    with host.open_host([], allows_writes=True) as lenient:
        assert lenient.run(program).output == "ran\n"


def test_allow_writes_gives_up_protection_only_once_a_write_is_refused(machine):
    path = machine.write("log")
    assert machine.host("overlay", in_a_shell("echo new > log"), "--allow-writes").stderr == "OVERLAY"
    done = machine.run("landlock", "-c", HOST, "--allow-writes")
    assert f"The write to {path} was refused, so the script starts again" in done.stderr
    assert path.read_text() == "new\n"


@pytest.fixture
def far_folder(machine):
    """It shares no overlay with the project, the home or the temporary folder."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as root:
        Path(root).chmod(0o755)
        yield machine.write(Path(root, "mine/best.pt")).parent


def test_a_far_folder_gets_an_overlay_when_it_is_written_in(machine, far_folder):
    before = machine.state(far_folder.parent)
    done = machine.host("overlay", in_a_shell(f"cd {far_folder} && echo new > best.pt && cat best.pt"))
    assert (done.stdout, done.stderr) == ("new\n0\n", "OVERLAY")
    assert machine.state(far_folder.parent) == before


def test_what_no_overlay_covers_is_read_only_even_without_landlock(machine, far_folder):
    before = machine.state(far_folder.parent)
    done = machine.host("overlay_alone", in_a_shell(f"cd {far_folder}; echo > best.pt; chmod 600 best.pt"))
    assert done.stdout.count("Read-only file system") == 2
    assert machine.state(far_folder.parent) == before


def test_a_project_that_a_group_shares_is_diverted(machine):
    if machine.user == os.geteuid():
        pytest.skip("needs root, to hand a file to another group")
    os.chown(machine.write("train.log"), machine.user, machine.user + 1)
    done = machine.host("overlay", "open('train.log', 'a').write('!')\nprint(open('train.log').read())")
    assert (done.stdout, done.stderr) == ("precious!\n", "LANDLOCK")


@pytest.mark.parametrize("system", ["overlay", "landlock"])
def test_only_the_listed_caches_are_really_written(machine, system):
    hub = machine.write(machine.home / ".cache/huggingface/hub/version.txt").parent
    other = machine.write(machine.home / ".cache/mine/results")
    download = shlex.quote(str(hub / "model"))
    machine.write("train.py", f"open({str(other)!r}, 'w')\n" + in_a_shell(f"echo weights > {download}"))
    assert machine.run(system, "-c", HOST).returncode == 0
    assert ((hub / "model").read_text(), other.read_text()) == ("weights\n", "precious")


def test_a_cache_that_holds_the_project_is_not_writable(machine):
    machine.variables["HF_HUB_CACHE"] = str(machine.root)
    machine.write("best.pt")
    assert machine.host("overlay", in_a_shell("rm best.pt")).stdout == "0\n"


@pytest.mark.parametrize("system", ["overlay", "landlock"])
def test_odd_names_of_folders_do_no_harm(machine, system):
    machine.project = machine.write("a b,c:d\\é/best.pt").parent
    machine.temporary = machine.write("../t m,p/kept").parent
    machine.variables["TMPDIR"] = str(machine.temporary.resolve())
    machine.temporary = machine.temporary.resolve()
    done = machine.host(system, "import os\nos.remove('best.pt')\nprint(os.listdir())")
    assert (done.stdout, done.stderr) == ("['train.py']\n", system.upper())


@pytest.mark.slow
@pytest.mark.parametrize("system", ["overlay", "landlock"])
def test_a_large_mapped_dataset_is_not_copied(machine, system):
    os.truncate(dataset := machine.write("tokens.bin"), LARGEST_MAP_COPIED + 1)
    script = """
    import numpy, os
    tokens = numpy.memmap("tokens.bin")
    tokens[0] = 7
    tokens.flush()
    print(tokens[:2].tolist(), os.stat("tokens.bin").st_mtime_ns)
    """
    assert machine.host(system, script).stdout == f"[7, {ord('r')}] {dataset.stat().st_mtime_ns}\n"
