"""Real two-process runs over loopback, and merging many ranks."""

import copy
import json
from dataclasses import replace
from pathlib import Path

import pytest

from lightning_prof import Report
from lightning_prof.cli.main import main
from lightning_prof.report.schema import to_json
from tests.processes import run_script
from tests.toys import assert_sound, merged_from, profile

SCRIPT = """
    import os, sys, time, torch
    from lightning.pytorch.loggers import CSVLogger
    from lightning_prof import ProfilerSuite, TraceCapture
    from lightning_prof.engine import background, ranks
    from tests.toys import Rows, Toy, trainer, weights

    strategy, case = sys.argv[1:]
    background.SAVE_EVERY_S, ranks.WAIT_FOR_RANKS_S = (0.1, 2) if case.startswith("dies") else (60, 60)

    class SlowOnRankOne(Rows):
        def __getitem__(self, index):
            time.sleep(0.05 * torch.distributed.get_rank() * (case != "turns"))
            return super().__getitem__(index)

    class Module(Toy):
        def on_train_start(self):
            if case == "own_disks":  # as on a node of its own
                self.trainer.profiler.driver.run.output.location += f"-{self.global_rank}"

        def training_step(self, batch, batch_idx):
            time.sleep(0.15 * (case == "turns" and batch_idx % 2 == self.global_rank))
            self.log("loss", loss := self.loss(batch), sync_dist=strategy == "ddp_fork")
            return loss

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss(batch), sync_dist=True)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if case == "dies" and self.global_rank == 1 and batch_idx == 15:
                os._exit(1)

        def on_train_end(self):
            if case == "dies_at_end" and self.global_rank == 1:
                os._exit(0)

    if __name__ == "__main__":
        # A rank's sleep costs just as much as its wait for the other's, so a finding for that line would tie for first.
        suite = ProfilerSuite(sample_stacks=case != "turns", count_flops=True, measure_phases=case == "own_disks")
        capture = [TraceCapture(start_step=3, num_steps=1, ranks=[1])] if case == "slow" else []
        data = torch.utils.data.DataLoader(SlowOnRankOne(96), batch_size=2)
        options = {"logger": CSVLogger("logs"), "num_sanity_val_steps": 1, "enable_checkpointing": case == "slow"}
        fitter = trainer(suite, *capture, strategy=strategy, devices=2, **options)
        fitter.fit(Module(), data, torch.utils.data.DataLoader(Rows(4), batch_size=2))
        if fitter.is_global_zero:
            print("RANKS", len(suite.report.ranks))
"""
FOLDER = Path("logs/lightning_logs/version_0/profile")


@pytest.mark.real_time
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_fork"])
def test_the_slow_rank_is_named(strategy):
    printed = run_script(SCRIPT, strategy, "slow").stdout
    assert "RANKS 2" in printed
    assert (printed.count("lightning_prof: fit"), printed.count("slow in gradient/data")) == (1, 1)
    report = Report.load(FOLDER / "report.json")
    assert_sound(report)
    assert [(finding.kind, finding.rank, finding.phase) for finding in report.findings] == [
        ("straggler", 1, "gradient/data")
    ]
    slowest = max(rank.steps.mean_s for rank in report.ranks)
    assert (report.steps.samples_per_s, report.warnings) == (pytest.approx(4 / slowest), [])
    assert [artifact.path for artifact in report.artifacts if artifact.kind == "trace"] == [
        "report-files/rank1.steps3-3.pt.trace.json.gz"
    ]
    assert [rank.steps.captured for rank in report.ranks] == [2, 2]
    assert "rank_wait" in report.phases


@pytest.mark.real_time
def test_ranks_that_take_turns_are_found():
    run_script(SCRIPT, "ddp_fork", "turns")
    report = Report.load(FOLDER)
    assert (report.findings[0].kind, len(report.recent_work)) == ("imbalance", report.steps.timed)


@pytest.mark.slow
def test_no_shared_disk_is_needed():
    run_script(SCRIPT, "ddp_fork", "own_disks")
    assert [path.name for path in Path(f"{FOLDER}-1").iterdir()] == ["report-rank1.json"]
    report = Report.load(f"{FOLDER}-0")
    assert [rank.rank for rank in report.ranks] == [0, 1]
    assert report.memory.phases["gradient/backward"] > 0


@pytest.mark.slow
def test_what_ranks_saved_before_one_died_can_be_merged(capsys):
    assert run_script(SCRIPT, "ddp_fork", "dies", status=None).returncode != 0
    assert Report.load(FOLDER / "report.json").status != "finished"
    assert main(["report", str(FOLDER), "--json"]) == 0
    merged = json.loads(capsys.readouterr().out)
    assert merged["status"] != "finished"
    assert [rank["steps"]["count"] >= 8 for rank in merged["ranks"]] == [True, True]


@pytest.mark.slow
def test_a_rank_that_dies_at_the_end_is_not_waited_for_for_ever():
    printed = run_script(SCRIPT, "ddp_fork", "dies_at_end", status=None).stdout
    assert Report.load(FOLDER / "report.json").unmeasured["ranks"].startswith("rank 1 saved no ending")
    assert "rank 1 saved no ending" in printed


@pytest.mark.slow
def test_sharded_tensors_count_their_local_bytes():
    script = """
        import torch, torch.distributed as dist
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        from lightning_prof.collectors.memory.footprints import ByteCount

        def count(rank):
            dist.init_process_group("gloo", "file://" + __file__ + ".store", rank=rank, world_size=2)
            sharded = distribute_tensor(torch.ones(100, 10), init_device_mesh("cpu", (2,)), [Shard(0)])
            print("BYTES", ByteCount().of([sharded]), flush=True)
            dist.destroy_process_group()

        torch.multiprocessing.start_processes(count, nprocs=2, start_method="fork")
    """
    assert run_script(script).stdout.count("2000") == 2


@pytest.mark.slow
def test_merging_256_ranks(clock, capsys):
    one = profile(max_epochs=4)
    one.system.world_size = 256
    Path("many").mkdir()
    for rank in range(256):
        report = copy.deepcopy(one)
        report.rank = rank
        for path in ("gradient", "gradient/forward" if rank == 77 else "gradient/backward"):
            report.phases[path].total_s += 2
            report.phases[path].steady_s += 2
        Path(f"many/report-rank{rank}.json").write_bytes(to_json(report))
    merged = Report.load("many")
    assert [(finding.kind, finding.rank, finding.phase) for finding in merged.findings] == [
        ("straggler", 77, "gradient/forward")
    ]
    assert merged.findings[0].seconds_lost == pytest.approx(2)
    assert merged.steps.samples_per_s == pytest.approx(256 * one.steps.samples_per_s)
    assert len(to_json(merged)) < 2_000_000
    capsys.readouterr()
    assert main(["report", "many"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 45
    assert any(line.startswith("77 slow in gradient/forward") for line in lines)


@pytest.mark.slow
def test_a_large_job_keeps_its_outliers_and_its_spread(clock, capsys):
    one, count = profile(max_epochs=4), 16_384
    one.system.world_size = count

    def of_rank(rank):
        phases, memory = dict(one.phases), replace(one.memory, peak_bytes=10**9 * (1 + (rank == 4321)))
        for path in ("gradient", "gradient/forward" if rank == 9999 else "gradient/backward"):
            phases[path] = replace(phases[path], steady_s=phases[path].steady_s + 2)
        return replace(one, rank=rank, phases=phases, memory=memory)

    merged = merged_from(*(of_rank(rank) for rank in range(count) if rank != 5))
    assert [(finding.kind, finding.rank) for finding in merged.findings] == [("straggler", 9999)]
    assert {0, 4321, 9999} <= {rank.rank for rank in merged.ranks}
    everyone = merged.all_ranks
    assert (everyone.count, everyone.missing, everyone.spreads["peak_bytes"].max) == (count - 1, [5], 2e9)
    assert (everyone.spreads["waiting_s"].min, everyone.spreads["waiting_s"].p50) == (0, pytest.approx(2))
    assert Path("report.json").write_bytes(to_json(merged)) < 2_000_000
    capsys.readouterr()
    assert main(["report", "."]) == 0
    assert len(capsys.readouterr().out.splitlines()) <= 50
