"""Whatever a program does to its files, it sees in the sandbox what it sees without one."""

from pathlib import Path

import pytest

from tests.sandbox.conftest import HOST

SEEDS = 60
SHOWING = HOST.replace("None, int)", "None, int, is_interactive=True)")


@pytest.mark.slow
@pytest.mark.parametrize("system", ["overlay", "landlock"])
def test_random_file_operations(machine, system):
    for seed in range(SEEDS):
        for name in ("a/a/a", "a/b", "b"):
            machine.write(f"{seed}/{name}", name)
        (link := machine.project / f"{seed}/a/c").symlink_to("a")
        machine.give(link)
    machine.write("train.py", Path(__file__).with_name("shuffle_files.py").read_text())
    hosted = machine.run_unchanged(system, "-c", SHOWING)
    real = machine.run(system, "train.py")
    assert real.stdout.count("seed") == SEEDS
    assert hosted.stderr.splitlines() == [*real.stdout.splitlines(), system.upper()]
