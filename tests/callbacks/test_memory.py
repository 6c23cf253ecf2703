"""The memory audit: on the CPU against real memory, and its CUDA logic against the simulated device."""

import mmap
import pickle
import platform
import resource
from collections import deque
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import psutil
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader

from lightning_prof import MemoryAudit, Report, TraceCapture, phase
from lightning_prof.collectors.memory import sampler
from lightning_prof.hardware.host import host_capacity
from lightning_prof.tensors.storages import ByteCount
from tests.processes import run_script
from tests.toys import Rows, Toy, loader, profile

pytestmark = pytest.mark.usefixtures("clock")
MB = 10**6
GB = 10**9


def block(size):
    return torch.ones(size, dtype=torch.uint8)


def fresh_block(size):
    """Pages straight from the system: the heap may hold freed ones from earlier tests, and would not grow."""
    return torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=torch.uint8).fill_(1)


def each_step(action):
    return LambdaCallback(on_before_backward=lambda fitter, module, loss: action(fitter.fit_loop.total_batch_idx))


def kinds(report):
    return [finding.kind for finding in report.findings]


@pytest.mark.slow
def test_a_spike_inside_one_step_is_caught_and_a_lower_one_before_it_does_not_hide_it():
    block(200 * MB)
    before = psutil.Process().memory_info().rss
    memory = profile(Toy(), each_step(lambda step: step == 137 and block(400 * MB)), train=loader(300)).memory
    assert memory.measure == "rss"
    assert memory.peak_bytes - before == pytest.approx(400 * MB, rel=0.1)
    assert memory.activation_bytes == pytest.approx(400 * MB, rel=0.1)
    assert memory.headroom_bytes == memory.capacity_bytes - memory.peak_bytes
    assert memory.growth_bytes_per_step == 0


def test_an_earlier_peak_stays_the_scripts_and_the_run_gives_its_sampled_readings():
    class Wasteful(Toy):
        def training_step(self, batch, batch_idx):
            return (self.layer.bias * fresh_block(40 * MB).view(torch.float32)).sum()  # backward frees the block

    block(300 * MB)
    scripts_peak, before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, psutil.Process().memory_info().rss
    memory = profile(Wasteful(), train=loader(3)).memory
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss == scripts_peak
    assert 35 * MB < memory.peak_bytes - before < 150 * MB
    assert "highest of sampled readings" in memory.notes[0]


class Hoarding(Rows):
    def __getitem__(self, index):
        self.cache = getattr(self, "cache", None) or [block(300 * MB)]
        return super().__getitem__(index)


def test_workers_count():
    memory = profile(train=DataLoader(Hoarding(40), batch_size=2, num_workers=1)).memory
    assert 300 * MB < memory.worker_bytes < memory.host_peak_bytes - psutil.Process().memory_info().rss + 100 * MB


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/jobs/a\n", {"jobs/a/memory.max": "max\n", "jobs/memory.max": "123456789\n"}),
        ("0::/hidden/by/namespace\n", {"memory.max": "123456789\n"}),
        ("5:cpu:/x\n4:memory:/a\n", {"memory/a/memory.limit_in_bytes": "123456789\n"}),
    ],
)
def test_capacity_respects_a_cgroup(tmp_path, membership, files):
    for name, text in {"self": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host_capacity(tmp_path / "self", tmp_path) == 123456789
    assert host_capacity(tmp_path / "absent", tmp_path) == psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("membership", "file", "no_limit"),
    [("0::/\n", "memory.max", "max\n"), ("4:memory:/\n", "memory/memory.limit_in_bytes", "9223372036854771712\n")],
)
def test_capacity_sees_a_limit_that_is_set_later(tmp_path, membership, file, no_limit):
    (tmp_path / "memory").mkdir()
    (tmp_path / "self").write_text(membership)
    (tmp_path / file).write_text(no_limit)
    assert host_capacity(tmp_path / "self", tmp_path) == psutil.virtual_memory().total
    (tmp_path / file).write_text("123456789\n")
    assert host_capacity(tmp_path / "self", tmp_path) == 123456789


def test_parts_count_shared_storage_once():
    class Tied(Toy):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.view = torch.nn.Parameter(self.layer.weight.data[0], requires_grad=False)
            self.register_buffer("table", torch.ones(100))

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            self.optimizers().step()
            self.optimizers().zero_grad()

        def configure_optimizers(self):
            return torch.optim.Adam(self.layer.parameters())

    memory = profile(Tied()).memory
    assert (memory.parameter_bytes, memory.buffer_bytes, memory.gradient_bytes, memory.optimizer_bytes) == (
        20,
        400,
        20,
        48,
    )


def test_sparse_tensors_count_what_they_store():
    dense = torch.eye(1000)
    assert ByteCount().of([dense.to_sparse()]) == 1000 * (16 + 4)
    assert 1001 * 8 + 1000 * 12 <= ByteCount().of([dense.to_sparse_csr()]) <= 1001 * 8 + 1000 * 20


class Wide(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(4, 512), torch.nn.GELU(), torch.nn.Linear(512, 512), torch.nn.GELU()
        )

    def on_train_epoch_start(self):
        with phase("rollout"):
            block(30 * MB)

    def training_step(self, batch, batch_idx):
        return self.net(batch).square().mean()

    def validation_step(self, batch, batch_idx):
        block(50 * MB if len(batch) > 1 else 0)
        return self.net(batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def allocator_peaks(batch_size):
    """Each part's peak in a plain loop, from the allocator's own events."""
    with torch.profiler.profile(profile_memory=True) as profiler:
        module = Wide()
        optimizer = module.configure_optimizers()
        for _ in range(2):
            batch = torch.ones(batch_size, 4)
            with torch.profiler.record_function("gradient/forward"):
                loss = module.training_step(batch, 0)
            optimizer.zero_grad()
            with torch.profiler.record_function("gradient/backward"):
                loss.backward()
            with torch.profiler.record_function("gradient/optimizer"):
                optimizer.step()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    level, part, peaks = 0, None, {}
    for event in events:
        part = event.name() if event.name().startswith("gradient/") else part
        level += event.nbytes() if event.name() == "[memory]" else 0
        peaks[part] = max(peaks.get(part, 0), level)
    del peaks[None]
    return peaks


def test_phase_peaks_match_the_allocator():
    expected = allocator_peaks(1024)
    report = profile(Wide(), suite=MemoryAudit(measure_phases=True), train=loader(6, 1024), val=loader(1))
    memory = report.memory
    assert {path: memory.phases[path] for path in expected} == pytest.approx(expected, rel=0.01)
    assert memory.phases["rollout"] == pytest.approx(30 * MB + memory.parameter_bytes, rel=0.01)
    assert memory.phases["validation"] == pytest.approx(
        50 * MB + memory.parameter_bytes + memory.optimizer_bytes, rel=0.01
    )
    assert memory.training_peak_bytes == pytest.approx(max(expected.values()), rel=0.02)
    assert memory.inference_peak_bytes == pytest.approx(memory.parameter_bytes, rel=0.01)
    assert (memory.batch_size, report.steps.timed) == (1024, 3)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [2, 256])
def test_the_largest_batch_uses_the_headroom(monkeypatch, batch_size):
    monkeypatch.setattr(sampler, "host_capacity", lambda: psutil.Process().memory_info().rss + 300 * MB)
    memory = profile(Wide(), suite=MemoryAudit(measure_phases=True), train=loader(4, batch_size)).memory
    needed = max(allocator_peaks(memory.max_batch_size).values()) - memory.training_peak_bytes
    assert needed == pytest.approx(0.9 * memory.headroom_bytes, rel=0.02)


def test_a_batch_that_cannot_be_resized_gets_no_invented_figures():
    class Captioned(Toy):
        def training_step(self, batch, batch_idx):
            captions, rows = batch
            return self.loss(torch.stack([rows[index] for index in range(len(captions))]))

    train = DataLoader([("a caption", torch.ones(4))] * 24, batch_size=6)
    report = profile(Captioned(), suite=MemoryAudit(measure_phases=True), train=train)
    memory = report.memory
    assert (memory.batch_size, memory.inference_peak_bytes, memory.max_batch_size) == (6, None, None)
    assert memory.training_peak_bytes > memory.parameter_bytes
    assert (report.unmeasured["memory.max_batch_size"], report.warnings) == (
        "the batch could not be run at another size",
        [],
    )


def test_inference_where_validation_takes_other_batches():
    class Paired(Wide):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch["a"], batch_idx)

    report = profile(Paired(), suite=MemoryAudit(measure_phases=True), train={"a": loader(), "b": loader()})
    assert (report.warnings, report.memory.inference_peak_bytes > report.memory.parameter_bytes) == ([], True)


def test_a_trace_wins_over_phase_peaks():
    report = profile(Wide(), TraceCapture(start_step=1, num_steps=1), suite=MemoryAudit(measure_phases=True))
    assert "trace" in [artifact.kind for artifact in report.artifacts]
    assert report.memory.phases["gradient/forward"] > 0
    assert "a trace needed" in report.memory.notes[0]


@pytest.mark.parametrize("in_callback", [False, True])
def test_a_leak_is_found_with_its_owner(in_callback):
    module, hoarder = Toy(), each_step(lambda _: owner.outputs.append({"logits": fresh_block(2 * MB)}))
    owner = hoarder if in_callback else module
    owner.outputs = []
    report = profile(module, hoarder, train=loader(120))
    memory = report.memory
    assert memory.growth_bytes_per_step == pytest.approx(2 * MB, rel=0.1)
    assert memory.steps_until_limit == pytest.approx(memory.headroom_bytes / (2 * MB), rel=0.15)
    assert kinds(report) == ["memory_leak"]
    assert f"{type(owner).__name__}.outputs: 120 tensors, 240 MB" in report.findings[0].evidence


@pytest.mark.parametrize("capacity", [40, 105, 1000])
def test_a_replay_buffer_with_a_cap_is_no_leak(capacity):
    module = Toy()
    module.replay = deque(maxlen=capacity)
    report = profile(module, each_step(lambda _: module.replay.append(fresh_block(2 * MB))), train=loader(120))
    assert (report.memory.growth_bytes_per_step, kinds(report)) == (0, [])


def test_a_capped_buffer_that_will_not_fit_is_a_threat():
    module = Toy()
    module.replay = deque(maxlen=10**7)
    report = profile(module, each_step(lambda _: module.replay.append(fresh_block(2 * MB))), train=loader(120))
    [finding] = report.findings
    assert "Toy.replay: 120 tensors, 240 MB, and 20.0 TB when full" in finding.evidence
    assert "Lower the maxlen" in finding.advice


def test_a_deque_beside_a_leak_does_not_hide_it():
    def keep(step):
        module.stats["all"].append(fresh_block(2 * MB))
        module.stats["recent"].append(float(step))

    module = Toy()
    module.stats = {"recent": deque(maxlen=100), "all": []}
    [finding] = profile(module, each_step(keep), train=loader(120)).findings
    assert "Toy.stats: 120 tensors, 240 MB." in finding.evidence


def test_a_sum_that_was_never_detached_is_named():
    class Summing(Toy):
        total = 0

        def training_step(self, batch, batch_idx):
            self.total = self.total + (self.layer.bias * fresh_block(2 * MB).view(torch.float32)).sum()
            self.latest = loss = self.loss(batch)
            return loss

    report = profile(Summing(), train=loader(120))
    assert [(holder.name, holder.keeps_graphs) for holder in report.memory.growing] == [("Summing.total", True)]
    assert report.findings[0].advice == (
        "Call .detach() or .item() on what goes into Summing.total. "
        "If that comes from validation, run the validation under torch.no_grad()."
    )


def test_outputs_that_are_cleared_at_the_end_of_the_only_epoch_are_no_leak():
    module = Toy()
    module.outputs = []
    clearing = LambdaCallback(on_train_epoch_end=lambda *_: module.outputs.clear())
    report = profile(
        module, clearing, each_step(lambda _: module.outputs.append(fresh_block(2 * MB))), train=loader(120)
    )
    assert (kinds(report), report.memory.notes) == (
        [],
        ["Memory grew because Toy.outputs filled. It has been emptied since."],
    )


def test_a_preallocated_array_that_fills_is_no_leak():
    replay = np.zeros((1000, 2 * MB), np.uint8)
    report = profile(Toy(), each_step(lambda step: replay[step].fill(1)), train=loader(120))
    assert (report.memory.growth_bytes_per_step, kinds(report)) == (0, [])


def test_running_out_of_memory(capsys):
    class Greedy(Toy):
        def training_step(self, batch, batch_idx):
            self.kept = block(80 * MB)
            with phase("attention"):
                torch.empty(2**60 if batch_idx == 5 else 1, dtype=torch.uint8)
            return self.loss(batch)

    with pytest.raises(RuntimeError, match="allocate"):
        profile(Greedy())
    report = Report.load("profile")
    assert (report.error.out_of_memory, report.error.step, report.error.phase) == (
        True,
        5,
        "gradient/forward/attention",
    )
    assert kinds(report)[0] == "memory_pressure"
    assert "Greedy.kept: 1 tensor, 80.0 MB" in report.findings[0].evidence
    assert "Out of memory" in capsys.readouterr().out


class OnGpu(Toy):
    """Holds 1 GB. Forward adds 3 GB, which backward frees after needing 1 GB more."""

    def __init__(self, cuda):
        super().__init__()
        self.gpu = lambda: cuda
        cuda.allocate(GB)

    def training_step(self, batch, batch_idx):
        self.gpu().allocate(3 * GB * len(batch) // 2)
        return self.loss(batch) + len(batch) * 0

    def backward(self, loss):
        self.gpu().allocate(GB)
        self.gpu().free(self.gpu().allocated - GB)
        super().backward(loss)


def test_cuda_peaks_without_a_reset(cuda):
    memory = profile(OnGpu(cuda), train=loader(200)).memory
    assert (memory.measure, memory.peak_bytes, memory.reserved_bytes) == ("cuda_allocated", 5 * GB, 6.25 * GB)
    assert (memory.capacity_bytes, memory.headroom_bytes) == (80 * GB, 74 * GB)
    assert (cuda.resets, cuda.waits, cuda.peak) == (0, 0, 5 * GB)


def test_an_earlier_cuda_peak_stays_the_scripts(cuda):
    cuda.allocate(50 * GB)
    cuda.free(50 * GB)
    memory = profile(OnGpu(cuda)).memory
    assert (memory.peak_bytes, cuda.resets, cuda.peak) == (4 * GB, 0, 50 * GB)  # as backward begins
    assert "highest of sampled readings" in memory.notes[0]


def test_the_peak_survives_another_tools_resets(cuda):
    def spike(step):
        cuda.allocate(size := 20 * GB if step == 301 else GB if step == 0 else 0)
        cuda.free(size)

    resetting = LambdaCallback(on_train_batch_start=lambda *_: cuda.reset_peak_memory_stats())
    memory = profile(Toy(), resetting, each_step(spike), train=loader(400)).memory
    assert memory.peak_bytes == 20 * GB
    assert "reset the peak counter" in memory.notes[0]


def test_cuda_phase_peaks_and_largest_batch(cuda):
    module = OnGpu(cuda)
    memory = profile(module, suite=MemoryAudit(measure_phases=True)).memory
    assert (memory.phases["gradient/forward"], memory.phases["gradient/backward"]) == (4 * GB, 5 * GB)
    assert (memory.peak_bytes, memory.notes) == (5 * GB, [])
    assert memory.max_batch_size == int(2 + 0.9 * 74 / 1.5)


def busy(cuda):
    """A GPU that gets no work would be a finding of its own."""
    module = Toy()
    module.layer.register_forward_hook(lambda *_: cuda.launch(40))
    return module


def test_a_cuda_leak_and_pressure(cuda):
    report = profile(busy(cuda), each_step(lambda _: cuda.allocate(GB)), train=loader(75))
    memory = report.memory
    assert (memory.growth_bytes_per_step, memory.growth_measure, memory.steps_until_limit) == (
        GB,
        "cuda_allocated",
        80 - 1 - 75,
    )
    assert kinds(report) == ["memory_pressure", "memory_leak"]


def test_allocator_warmup_is_no_leak(cuda):
    report = profile(busy(cuda), each_step(lambda step: cuda.allocate(int(GB * 0.8**step))), train=loader(100))
    assert (report.memory.growth_bytes_per_step, kinds(report)) == (0, [])


def test_a_cuda_snapshot_on_out_of_memory(cuda):
    error = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB")

    def fail(step):
        if step == 4:
            raise error

    with pytest.raises(torch.OutOfMemoryError) as caught:
        profile(Toy(), each_step(fail), suite=MemoryAudit(snapshot=True))
    [artifact] = Report.load("profile").artifacts
    assert (caught.value, artifact.kind) == (error, "snapshot")
    assert "segments" in pickle.loads(Path("profile", artifact.path).read_bytes())
    assert cuda.history == [{"max_entries": 100_000, "stacks": "python"}, {"enabled": None}]


HOLES = """
import ctypes, torch, lightning_prof
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
libc.mallopt(-3, 2**25)  # M_MMAP_THRESHOLD: these blocks come from the heap
model = torch.nn.Linear(2, 2)
with lightning_prof.profile(model) as run:
    for step in run.steps(range(120)):
        model(torch.ones(2)).sum().backward()
        size = {megabytes} * 10**6 + 1024 * step  # too large for any earlier hole
        _, used, _ = (libc.malloc(size) for _ in range(3))  # its neighbours stay, and are never touched
        ctypes.memset(used, 1, size)
        if {frees}:
            libc.free(ctypes.c_void_p(used))
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads glibc's heap")
@pytest.mark.parametrize(
    ("megabytes", "frees", "leak"),
    [(1, True, None), (1, False, "No attribute, global or local"), (6, True, "MALLOC_MMAP_THRESHOLD_")],
    ids=["a little is kept", "native code leaks", "most is kept"],
)
def test_memory_that_the_allocator_keeps_is_told_from_a_leak(megabytes, frees, leak):
    run_script(HOLES.format(megabytes=megabytes, frees=frees))
    report = Report.load("profile")
    advice = [finding.advice for finding in report.findings if finding.kind == "memory_leak"]
    assert [leak in text for text in advice] == ([True] if leak else [])
    assert any("the C allocator kept" in note for note in report.memory.notes) == (leak is None)


COUNTING_INVENTORIES = """
from lightning_prof.collectors.memory.inventory import Inventories
steps, record = [], Inventories.record
Inventories.record = lambda inventories, step: steps.append(step) or record(inventories, step)
"""
KEEPING = """
import torch, lightning_prof
model, kept = torch.nn.Linear(2, 2), []
with lightning_prof.profile(model) as run:
    for step in run.steps(range(120)):
        model(torch.ones(2)).sum().backward()
        kept.append(torch.ones(10**6))
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads glibc's heap")
@pytest.mark.parametrize(
    ("script", "least", "most"),
    [(HOLES.format(megabytes=4, frees=True), 1, 2), (HOLES.format(megabytes=4, frees=False), 3, 6), (KEEPING, 8, 12)],
    ids=["the allocator keeps it", "native code leaks", "a list grows"],
)
def test_the_programs_objects_are_searched_often_only_while_that_finds_an_owner(script, least, most):
    run_script(f"{COUNTING_INVENTORIES}{script}assert {least} <= len(steps) <= {most}, steps")


NATIVE_GROWTH = """
import ctypes, torch, lightning_prof
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
model = torch.nn.Linear(2, 2)
batches = [torch.ones(2 + 37 * step % {shapes}, 2) for step in range(120)]
with lightning_prof.profile(model) as run:
    for batch in run.steps(batches):
        with lightning_prof.phase({phase!r}):
            model(batch)
        model(batch).sum().backward()
        ctypes.memset(libc.malloc(10**6), 1, 10**6)
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="calls glibc")
@pytest.mark.parametrize(
    ("shapes", "phase", "is_a_leak"), [(80, "teacher", False), (8, "teacher", True), (1, "rollout/generate", False)]
)
def test_growth_on_a_cpu_is_a_leak_only_once_the_shapes_recur(shapes, phase, is_a_leak):
    run_script(NATIVE_GROWTH.format(shapes=shapes, phase=phase))
    report = Report.load("profile")
    assert any(finding.kind == "memory_leak" for finding in report.findings) == is_a_leak
    assert any("oneDNN keeps a kernel" in note for note in report.memory.notes) != is_a_leak
