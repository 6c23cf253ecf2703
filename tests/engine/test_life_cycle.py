"""A report's folder has one owner, and never passes an earlier run off as the latest."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from lightning_prof import ProfilerSuite, Report, profile
from lightning_prof._errors import ProfilerWarning
from lightning_prof.cli.main import main
from lightning_prof.engine.background import Autosave
from lightning_prof.engine.job import job_name
from lightning_prof.report import schema
from lightning_prof.report.requests import Process
from tests.plain.test_scripts import PLAIN, _process_state_is_restored, run, write  # noqa: F401
from tests.processes import TORCHRUN, python
from tests.toys import Toy, loader, trainer

# It needs no torch, so many can start at once. It says where it saved, and holds the folder until its stdin closes.
CLAIMANT = """
import sys
from lightning_prof._errors import Guard
from lightning_prof.engine.job import ranks_of_this_process
from lightning_prof.engine.output import Output
from lightning_prof.report.schema import Report

ranks = ranks_of_this_process()
output = Output("profile", "fit", ranks, Guard(is_silent=True))
print(flush=True)
sys.stdin.readline()
output.claim(lambda: False)
output.save(Report(status="running", rank=ranks.rank, started_at=sys.argv[1]))
print(output.location, flush=True)
sys.stdin.read()
output.close()
"""


@pytest.fixture
def claimants():
    """Starts a process for each name, with those variables, has all claim at one moment, and returns them."""
    with ExitStack() as stack:

        def start(**variables_by_name):
            processes = []
            for name, variables in variables_by_name.items():
                command, environment = [sys.executable, "-c", CLAIMANT, name], {**os.environ, **variables}
                process = subprocess.Popen(
                    command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
                )
                processes.append(stack.enter_context(process))
            for process in processes:
                process.stdout.readline()
            for process in processes:
                print(file=process.stdin, flush=True)
            for process in processes:
                process.location = os.path.relpath(process.stdout.readline().strip())
            return processes

        yield start


def rank(number, port):
    return {"RANK": str(number), "WORLD_SIZE": "2", "MASTER_PORT": str(port)}


def fit_in_profile():
    trainer(ProfilerSuite(dirpath="profile"), limit_val_batches=0).fit(Toy(), loader(5))


def test_jobs_that_start_together_each_keep_their_report(claimants):
    jobs = claimants(a={}, b={}, c={}, d={})
    assert [job.location for job in jobs].count("profile") == 1
    assert [Report.load(job.location).started_at for job in jobs] == ["a", "b", "c", "d"]


def test_the_ranks_of_a_job_stay_together(claimants):
    first = claimants(a0=rank(0, 1), a1=rank(1, 1))
    [early] = claimants(b1=rank(1, 2))
    for process in first:
        process.communicate()
    [late] = claimants(b0=rank(0, 2))
    assert [process.location for process in first] == ["profile", "profile"]
    assert early.location == late.location == "profile/concurrent/port-2"


def test_a_run_in_a_folder_that_is_in_use_says_where_it_saves(claimants):
    claimants(other={})
    with pytest.warns(ProfilerWarning, match="another job is using .*profile, so this one saves in"):
        fit_in_profile()
    assert Report.load("profile").started_at == "other"
    assert Report.load(f"profile/concurrent/{job_name(1)}").steps.count == 5


def test_a_killed_job_blocks_nobody_and_no_lock_stays(claimants):
    [other] = claimants(other={})
    other.kill()
    other.wait()
    fit_in_profile()
    assert (Report.load("profile").steps.count, Report.load("profile/previous/1").started_at) == (5, "other")
    assert sorted(os.listdir("profile")) == ["previous", "report.json"]


def test_a_script_that_starts_leaves_a_live_jobs_report_alone(claimants):
    claimants(other={})
    write(train="1 / 0")
    with pytest.raises(ZeroDivisionError), pytest.warns(ProfilerWarning, match="another job"):
        main(["run", "train.py"])
    assert Report.load("profile").started_at == "other"
    assert Report.load(f"profile/concurrent/{job_name(1)}").status == "failed"


def test_a_plain_script_has_a_report_from_its_first_step():
    check = "\n        assert Report.load('profile').status == 'running'"
    run("from lightning_prof import Report" + PLAIN.replace("optimizer, batch)", f"optimizer, batch){check}"))


def test_a_young_run_is_saved_each_time_that_its_age_doubles(clock):
    saved_at = []
    autosave = Autosave(clock, lambda: None, lambda: False, lambda: saved_at.append(clock()))
    autosave.set_up()
    for clock.now in range(100):
        autosave.in_background()
    assert saved_at == [5, 10, 20, 40, 60, 80]


@pytest.mark.parametrize(
    ("script", "kind", "status"),
    [
        ("def broken(:", SyntaxError, "failed"),
        ("import absent_package", ModuleNotFoundError, "failed"),
        ("raise SystemExit('no data')", SystemExit, "failed"),
        ("raise KeyboardInterrupt", KeyboardInterrupt, "interrupted"),
        ("from tests.toys import trainer\ntrainer()\nraise MemoryError", MemoryError, "failed"),
    ],
)
def test_a_script_that_fails_before_it_trains_has_the_latest_report(script, kind, status, capsys):
    earlier = run(PLAIN)
    write(train=script)
    with pytest.raises(kind):
        main(["run", "train.py"])
    report = Report.load("profile")
    assert (report.status, report.error.type, report.system.script) == (status, kind.__name__, "train.py")
    assert (os.listdir("profile/previous"), Report.load("profile/previous/1")) == (["1"], earlier)
    assert main(["report", "profile", "--html", "page.html"]) == 0
    assert "during set-up" in capsys.readouterr().out


@pytest.mark.parametrize(
    "script",
    [
        "raise SystemExit(0)",
        "from tests.toys import Toy, loader, trainer\ntrainer().validate(Toy(), loader(2))",
        PLAIN + "from tests.toys import Toy, trainer\ntrainer().validate(Toy(), loader(2))",
    ],
    ids=["help", "another stage", "a loop before another stage"],
)
def test_a_script_that_makes_no_fit_leaves_the_last_one_in_place(script):
    earlier = run(PLAIN)
    write(train=script)
    with ExitStack() as stack:
        if "SystemExit" in script:
            stack.enter_context(pytest.raises(SystemExit))
        main(["run", "train.py"])
    assert (Report.load("profile"), Path("profile/previous").exists()) == (earlier, False)


def test_a_script_that_is_killed_as_it_starts_leaves_no_stale_report(capsys):
    earlier = run(PLAIN)
    write(train="import os\nos.kill(os.getpid(), 9)")
    python("-m", "lightning_prof", "run", "train.py", status=-9, cold=True)
    assert main(["report", "profile"]) == 2
    assert "was killed before it did" in capsys.readouterr().err
    assert Report.load("profile/previous/1") == earlier


def test_a_trainer_that_fails_before_setup_has_the_latest_report():
    class Unprepared(Toy):
        def prepare_data(self):
            assert not Path("profile/report.json").exists()  # a kill here must not leave the earlier one either
            raise FileNotFoundError("no data")

    fit_in_profile()
    with pytest.raises(FileNotFoundError):
        trainer(ProfilerSuite(dirpath="profile")).fit(Unprepared(), loader(5))
    assert (Report.load("profile").error.message, Report.load("profile/previous/1").steps.count) == ("no data", 5)


def test_a_run_inside_one_that_was_sent_aside_follows_it(claimants):
    claimants(other={})
    with pytest.warns(ProfilerWarning, match="another job"), profile(), profile():
        pass
    assert Report.load(f"profile/concurrent/{job_name(1)}/report-inner/1").status == "finished"


@pytest.mark.parametrize(
    ("process", "age_s", "status"),
    [
        (Process(socket.gethostname(), os.getpid()), 0, "running"),
        (Process(socket.gethostname(), 2**22 + 1), 0, "killed"),
        (Process(socket.gethostname(), os.getpid()), 10**8, "killed"),
        (Process("a-node", 1), 90, "running"),
        (Process("a-node", 1), 600, "killed"),
    ],
    ids=["alive", "gone", "its id is reused", "elsewhere", "elsewhere and silent"],
)
def test_every_surface_calls_a_killed_run_so(process, age_s, status, capsys):
    Path("report.json").write_bytes(
        schema.to_json(schema.Report(status="running", process=process, saved_at=time.time() - age_s))
    )
    assert main(["report", ".", "--html", "page.html"]) == 0
    for text in (capsys.readouterr().out, Path("page.html").read_text(), Report.load(".")._repr_html_()):
        assert f"fit {status}" in text
    assert main(["runs", ".", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["runs"][0]["status"] == status
    assert main(["report", ".", "--json"]) == 0
    Path("printed.json").write_text(capsys.readouterr().out)
    assert (Report.load("printed.json").status, Report.load(".").status) == (status, "running")


DDP = """
import datetime, os, signal, time, torch
from torch import distributed

distributed.init_process_group("gloo")
group = distributed.new_group(timeout=datetime.timedelta(seconds=4))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters())
for step in range(100):
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
    if step == 10:
        {fault}
        distributed.barrier(group)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "saved", "shown"),
    [
        ("os.environ['RANK'] == '1' and time.sleep(600)", "failed", "failed"),
        (
            "os.environ['RANK'] == '0' and (signal.signal(15, lambda *_: os._exit(1)), time.sleep(600))",
            "failed",
            "failed",
        ),
        ("distributed.barrier(); signal.raise_signal(signal.SIGTERM)", "running", "killed"),
    ],
    ids=["rank 1 hangs", "rank 0 hangs and saves no ending", "out of time"],
)
def test_a_job_of_several_ranks_that_ends_badly_has_a_report_json(fault, saved, shown, capsys):
    write(train=DDP.format(fault=fault))
    python(*TORCHRUN, "-m", "lightning_prof", "run", "train.py", status=1)
    report = Report.load("profile/report.json")
    assert (report.status, report.system.world_size) == (saved, 2)
    assert saved == "running" or report.all_ranks.count == 2
    assert main(["report", "profile"]) == 0
    assert f"fit {shown} after" in capsys.readouterr().out
