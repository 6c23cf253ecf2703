import multiprocessing
import os
import signal
from functools import partial
from pathlib import Path

import pytest

from lightning_prof import ProfilerSuite, Report
from lightning_prof.dagger import EnvError
from tests.dagger.toys import Corridor, events, explode, fit, toy


def in_the_second_iteration(disaster, env):
    if len(events("journal", "reset")) > 2 + 12 and env.env_id == "west" and not Path("victim").exists():
        Path("victim").write_text(f"level west with seed {env.seed}")
        disaster(env)


def die(env):
    os.kill(os.getpid(), signal.SIGKILL)


def interrupt(env):
    raise KeyboardInterrupt


def run_into(disaster, **options):
    make_env = partial(Corridor, journal="journal", trap=partial(in_the_second_iteration, disaster))
    fit(toy(make_env=make_env, **options), 3, callbacks=[ProfilerSuite(dirpath="profile")])


@pytest.mark.slow
@pytest.mark.parametrize("num_workers", [0, 1])
def test_an_env_that_raises_is_named_and_all_are_closed(num_workers):
    with pytest.raises(EnvError, match="OSError: the simulator is on fire") as caught:
        run_into(explode, num_workers=num_workers)
    assert Path("victim").read_text() in str(caught.value)
    assert "on fire" in str(caught.value.__cause__)
    assert sorted(events("journal", "close")) == sorted(events("journal", "make"))
    assert not multiprocessing.active_children()
    report = Report.load("profile")
    assert (report.status, report.steps.count) == ("failed", 4)


@pytest.mark.slow
def test_a_worker_that_dies_is_named_and_the_others_close_their_envs():
    with pytest.raises(EnvError, match="worker died with exit code -9") as caught:
        run_into(die, num_workers=3)
    assert Path("victim").read_text() in str(caught.value)
    made, closed = ({pid for pid, _ in events("journal", kind)} for kind in ("make", "close"))
    assert len(made - closed) == 1
    assert str(os.getpid()) not in made
    assert not multiprocessing.active_children()
    assert Report.load("profile").status == "failed"


def test_ctrl_c_closes_the_envs():
    handler = signal.getsignal(signal.SIGINT)
    try:
        with pytest.raises(SystemExit):
            run_into(interrupt)
    finally:
        signal.signal(signal.SIGINT, handler)  # Lightning leaves it ignored
    assert sorted(events("journal", "close")) == sorted(events("journal", "make"))
    assert Report.load("profile").status == "interrupted"


def test_an_oracle_that_raises_is_named():
    with pytest.raises(EnvError, match=r"The oracle failed on level east with seed \d+\. ZeroDivisionError"):
        fit(toy(make_oracle=lambda: lambda observation, last_action: 1 / 0))


def test_an_env_that_cannot_be_made_is_named():
    with pytest.raises(EnvError, match=r"make_env failed on level east with seed \d+\. OSError"):
        fit(toy(make_env=explode))
