"""Small jobs with planted faults. Run as a module with their names, it forks a process for each."""

import contextlib
import inspect
import os
import signal
import sys
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import all_reduce as imported_all_reduce
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_prof import ProfilerSuite, phase, profile
from tests.processes import started
from tests.toys import Toy, trainer

FOREVER = 3600
SLOW_S = 0.05


def line_of(job):
    """The number of the job's line that ends in `# culprit`."""
    lines, first = inspect.getsourcelines(job)
    return next(number for number, line in enumerate(lines, first) if line.rstrip().endswith("# culprit"))


class Batches(IterableDataset):
    def __init__(self, count=30, before=lambda index: None):
        self.count, self.before = count, before

    def __iter__(self):
        for index in range(self.count):
            self.before(index)
            yield torch.randn(2, 4)


def fit(at_step_10=lambda module, loss: None, batches=lambda rank: Batches(), workers=0, devices=2, each_step=None):
    class Module(Toy):
        def train_dataloader(self):
            return DataLoader(batches(self.global_rank), batch_size=None, num_workers=workers)

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            if batch_idx == 10 or each_step:
                (each_step or at_step_10)(self, loss)
            return loss

    strategy = "ddp_fork" if devices > 1 else "auto"
    trainer(ProfilerSuite(dirpath="profile"), strategy=strategy, devices=devices, limit_val_batches=0).fit(Module())


def on_ranks(count=2):
    def decorate(job):
        def work(rank):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=count)
            job(rank)
            dist.barrier()

        def launch():
            # Unlike a launcher, this lets the other ranks live when one has died.
            ranks = [
                torch.multiprocessing.get_context("fork").Process(target=work, args=(one,)) for one in range(count)
            ]
            for process in ranks:
                process.start()
            for process in ranks:
                process.join()

        launch.__wrapped__ = job
        return launch

    return decorate


def train(model, each_step=lambda step: None, batches=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with profile(model, optimizer):
        for step, batch in enumerate(DataLoader(Batches(), batch_size=None) if batches is None else batches):
            each_step(step)
            model(batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()


def layers(*more):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4), *more)


def slow_on(rank):
    return DataLoader(Batches(before=lambda index: time.sleep(SLOW_S * (dist.get_rank() == rank))), batch_size=None)


# Hangs


def log_on_one_rank():
    def fault(module, loss):
        if module.global_rank == 0:
            module.log("best", loss, sync_dist=True, prog_bar=True)  # culprit

    fit(fault)


def gather_on_one_rank():
    def fault(module, loss):
        if module.global_rank == 1:
            module.all_gather(loss)  # culprit

    fit(fault)


def checkpoint_on_one_rank():
    def fault(module, loss):
        if module.global_rank == 0:
            module.trainer.save_checkpoint("last.ckpt")  # culprit

    fit(fault)


def unequal_loaders():
    fit(batches=lambda rank: Batches(20 + 5 * rank))


def stuck_worker():
    def read(index):
        if index == 12:
            time.sleep(FOREVER)  # culprit

    fit(batches=lambda rank: Batches(before=read) if rank == 1 else Batches(), workers=1)


def suspended_rank():
    fit(lambda module, loss: module.global_rank == 1 and os.kill(os.getpid(), signal.SIGSTOP))


@on_ranks(4)
def stuck_in_a_plain_loop(rank):
    def fault(step):
        if (rank, step) == (2, 10):
            time.sleep(FOREVER)  # culprit

    train(DistributedDataParallel(layers()), fault)


@on_ranks()
def unequal_loaders_in_a_plain_loop(rank):
    model = DistributedDataParallel(layers())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with profile(model, optimizer):
        for batch in DataLoader(Batches(20 + 5 * rank), batch_size=None):
            model(batch).sum().backward()
            optimizer.step()
        dist.barrier()


@on_ranks()
def evaluation_on_one_rank(rank):
    def evaluate(step):
        while (rank, step) == (0, 10):
            with phase("validation"):
                time.sleep(0.1)
        dist.barrier()  # culprit

    train(DistributedDataParallel(layers()), evaluate)


# Endings


@on_ranks()
def error_on_one_rank(rank):
    train(DistributedDataParallel(layers()), lambda step: (rank, step) == (1, 10) and int("bad shard"))


@on_ranks()
def killed_rank(rank):
    train(DistributedDataParallel(layers()), lambda step: (rank, step) == (1, 10) and os.kill(os.getpid(), 9))


# Waiting


@on_ranks()
def wait_for_buffers(rank):
    train(DistributedDataParallel(layers(nn.BatchNorm1d(4))), batches=slow_on(1))


@on_ranks()
def wait_in_own_collective(rank):
    def work(step):
        time.sleep(SLOW_S * rank)  # culprit
        imported_all_reduce(torch.ones(1))

    train(DistributedDataParallel(layers()), work)


@on_ranks()
def wait_for_a_handle(rank):
    train(layers(), lambda step: dist.all_reduce(torch.ones(1), async_op=True).wait(), slow_on(1))


@on_ranks()
def wait_in_fsdp(rank):
    from torch.distributed.fsdp import fully_shard

    train(fully_shard(layers(), mesh=dist.device_mesh.init_device_mesh("cpu", (2,))), batches=slow_on(1))


def split_layers(mesh):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    return parallelize_module(layers(nn.Tanh()), mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})


@on_ranks()
def wait_in_tensor_parallelism(rank):
    train(split_layers(dist.device_mesh.init_device_mesh("cpu", (2,))), batches=slow_on(1))


@on_ranks(4)
def fsdp_with_tensor_parallelism(rank):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    train(fully_shard(split_layers(mesh["inner"]), mesh=mesh["outer"]), batches=DataLoader(Batches(8), batch_size=None))


@on_ranks()
def one_share_for_both_ranks(rank):
    rows = torch.ones(16, 4)
    train(layers(), batches=DataLoader(rows, 2, sampler=DistributedSampler(rows, num_replicas=1, rank=0)))


@on_ranks()
def compiled_collective(rank):
    from torch._dynamo.testing import CompileCounter

    @torch.compile(backend=(counter := CompileCounter()), fullgraph=True)
    def total(value):
        value = value.sin()
        dist.all_reduce(value)
        return value

    before = dist.all_reduce, vars(dist.Work)["wait"]
    train(DistributedDataParallel(layers()), lambda step: total(torch.ones(2)))
    print("GRAPHS", counter.frame_count, "RESTORED", before == (dist.all_reduce, vars(dist.Work)["wait"]), flush=True)


def many_synchronised_logs():
    def log(module, loss):
        for index in range(20):
            module.log(f"m{index}", loss, sync_dist=True, prog_bar=True)  # culprit

    fit(each_step=log, batches=lambda rank: Batches(100))


# Jobs to look into


def long_fit():
    fit(each_step=lambda module, loss: time.sleep(0.02), batches=lambda rank: Batches(10**6), devices=1)


@on_ranks()
def long_plain_loop(rank):
    batches = DataLoader(Batches(10**6), batch_size=None)
    train(DistributedDataParallel(layers()), lambda step: time.sleep(0.02 + SLOW_S * rank), batches)


@contextlib.contextmanager
def running(*jobs, in_turn=False):
    """Each job works in a folder of its name, and prints to `output` there. All are killed at the end of the block."""
    names = [name for job in jobs for name, value in globals().items() if value is job]
    with started("-m", __name__, *["--in-turn"] * in_turn, *names):
        yield


def output_of(name, containing="", seconds=120):
    file, deadline = Path(name, "output"), time.monotonic() + seconds
    while containing not in (text := file.read_text() if file.exists() else "") and time.monotonic() < deadline:
        time.sleep(0.2)
    assert containing in text, f"{name} printed: {text}"
    return text


def _fork(name):
    if child := os.fork():
        return child
    try:
        # Lightning frees the port that it picks, and another job can get it. The system hands out none of these.
        os.environ["MASTER_PORT"] = str(20_000 + os.getpid() % 10_000)
        os.mkdir(name)
        os.chdir(name)
        for descriptor in (1, 2):
            os.dup2(os.open("output", os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
        globals()[name]()
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
    finally:
        print("ENDED", flush=True)
        os._exit(0)


if __name__ == "__main__":
    from lightning_prof.engine.output import Output

    Output._save_page = lambda self, report: None
    children = map(_fork, [name for name in sys.argv[1:] if name != "--in-turn"])
    for child in children if "--in-turn" in sys.argv else list(children):
        os.waitpid(child, 0)
