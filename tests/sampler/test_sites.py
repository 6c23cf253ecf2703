"""What a stack means. Each is read at the moment of a chosen call, so nothing here depends on timing."""

import copy
import dis
import gc
import sys
import threading
import time
from time import sleep

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch.utils.data import DataLoader

from lightning_prof._origins import library_of, users_frame
from lightning_prof._secrets import masked_source
from lightning_prof.sampler.sites import SiteReader
from lightning_prof.sampler.stacks import Stack, read_stack

ROWS = torch.ones(4, 4)
NAMES = ["record"]
LAYER = torch.nn.Sequential(torch.nn.Linear(4, 4))


def site_inside(function, builtin, is_late=False):
    """The site at which `function` first calls the built-in of that name."""
    stacks = []

    def note(frame, event, called):
        if event == "c_call" and called.__name__ == builtin:
            stack = read_stack(threading.get_ident(), ("site_inside",))
            ours = stack.codes.index(note.__code__) + 1
            module = frame.f_globals.get("__name__")
            stacks.append(Stack(stack.codes[ours:], stack.offsets[ours:], module, is_late=is_late))

    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
    return SiteReader(tuple).read(stacks[0])


@pytest.mark.parametrize(
    ("function", "builtin", "call", "kind"),
    [
        (lambda: time.sleep(abs(0)), "sleep", "time.sleep", "python"),
        (lambda: sleep(0), "sleep", "time.sleep", "python"),
        (lambda: sorted([2, 1], key=abs), "sorted", "sorted", "python"),
        (lambda: gc.collect(0), "collect", "gc.collect", "garbage"),
        (lambda: np.zeros(3), "zeros", "numpy.zeros", "python"),
        (lambda: torch.tensor([1.0]), "tensor", "torch.tensor", "python"),
        (lambda: ROWS.sum().item(), "item", ".item", "python"),
        (lambda: ROWS.sum().item(), "sum", ".sum", "tensor"),
        (lambda: torch.exp(ROWS if ROWS.ndim else None), "exp", "torch.exp", "tensor"),
        (lambda: F.relu(ROWS), "relu", "torch.relu", "tensor"),
        (lambda: F.linear(ROWS, ROWS), "linear", "torch.nn.functional.linear", "layer"),
        (lambda: torch.einsum("ij,jk", ROWS, ROWS), "einsum", "torch.einsum", "layer"),
        (lambda: LAYER(ROWS), "linear", "torch.Sequential.forward", "layer"),
        (lambda: LAYER(ROWS).sum().backward(), "run_backward", "torch.Tensor.backward", "layer"),
        (lambda: copy.deepcopy(ROWS), "new_empty", "copy.deepcopy", "python"),
        (lambda: iter(ROWS), "unbind", "torch.Tensor.__iter__", "python"),
        (lambda: LAYER.state_dict(), "detach", "torch.Module.state_dict", "python"),
    ],
)
def test_what_a_line_calls_and_its_kind(function, builtin, call, kind):
    site = site_inside(function, builtin)
    assert (site.call, site.kind, site.place.line) == (call, kind, function.__code__.co_firstlineno)


def searches_and_appends(kept=[]):  # noqa: B006
    if "a" not in NAMES:
        kept.append("a")


def searches_and_adds(kept=set()):  # noqa: B006
    if "a" not in NAMES:
        kept.add("a")


def searches_before_a_tensor():
    is_known = "a" in NAMES or "b" in NAMES
    return torch.full((2,), is_known)


@pytest.mark.parametrize(
    ("function", "builtin"),
    [(searches_and_appends, "append"), (searches_and_adds, "add"), (searches_before_a_tensor, "full")],
)
def test_a_late_sample_belongs_to_the_search_before_it(function, builtin):
    search = function.__code__.co_firstlineno + 1
    late, punctual = site_inside(function, builtin, is_late=True), site_inside(function, builtin)
    assert (late.place.line, late.call, punctual.place.line) == (search, "operator.contains", search + 1)


def test_a_metric_is_no_layer_although_it_is_a_module():
    metric = torchmetrics.MeanMetric()
    site = site_inside(lambda: metric(ROWS), "isnan")
    assert (site.call, site.kind) == ("torchmetrics.Metric.forward", "python")


def test_loops_are_found_through_a_helper_and_a_comprehension_belongs_to_its_function():
    def helper():
        return [abs(value) for value in range(2)]

    def outer():
        for _ in range(2):
            try:
                helper()
            except ValueError:
                continue

    first = helper.__code__.co_firstlineno
    site = site_inside(outer, "abs")
    assert (site.place.line, site.place.function) == (first + 1, "helper")
    assert [loop.line for loop in site.loops] == [first + 1, first + 4]


@pytest.mark.parametrize(
    ("function", "builtin", "contact"),
    [
        (lambda: ROWS.sum().item(), "item", "sync"),
        (lambda: ROWS.cpu(), "cpu", "sync"),
        (lambda: f"{ROWS.sum():.2f}", "item", "sync"),
        (lambda: print(ROWS), "isfinite", "sync"),
        (lambda: ROWS.to("cpu"), "to", "copy"),
        (lambda: ROWS.float(), "float", None),
        (lambda: time.sleep(0), "sleep", None),
        (lambda: np.linalg.svd(np.eye(2)), "asarray", None),
    ],
)
def test_calls_that_can_wait_for_a_gpu(function, builtin, contact):
    assert site_inside(function, builtin).contact == contact


def test_a_collection_inside_an_import_is_part_of_it(tmp_path, monkeypatch):
    (tmp_path / "collects.py").write_text("import gc; gc.collect(0)")
    monkeypatch.syspath_prepend(tmp_path)
    assert site_inside(lambda: __import__("collects"), "collect").kind == "import"


def test_an_import_is_the_cost_of_its_line(tmp_path, monkeypatch):
    (tmp_path / "slow_to_import.py").write_text("divmod(1, 1)")
    monkeypatch.syspath_prepend(tmp_path)
    site = site_inside(lambda: __import__("slow_to_import"), "divmod")
    assert (site.kind, site.place.file) == ("import", __file__)


def test_a_librarys_dataset_is_blamed_before_the_loop_around_it():
    library = {"np": np}
    source = "class Photos:\n def __len__(self): return 1\n def __getitem__(self, index): return np.full(2, 1.0)"
    exec(compile(source, "/env/site-packages/albums/data.py", "exec"), library)
    site = site_inside(lambda: list(DataLoader(library["Photos"](), batch_size=None, collate_fn=len)), "asarray")
    assert (site.place.file, site.place.line, site.call) == ("/env/site-packages/albums/data.py", 3, "numpy.full")


@pytest.mark.parametrize(
    ("packages", "expected"),
    [
        (["numpy", "PIL", "torchvision", "torchvision", "torch"], 2),
        (["fsspec", "torch", "lightning"], None),
        (["pandas", "datasets", None, "torch"], 2),
    ],
)
def test_the_frame_to_blame(packages, expected):
    files = [f"/env/site-packages/{name}/a.py" if name else "/project/train.py" for name in packages]
    assert users_frame(files) == expected


def test_a_library_is_one_wherever_pip_has_put_it(tmp_path, monkeypatch):
    target = tmp_path / "libs [cpu]"
    (target / "albums-1.0.dist-info").mkdir(parents=True)
    (target / "albums-1.0.dist-info/RECORD").write_text("../../bin/albums,,\nalbums/data.py,,\ncovers.py,,\n")
    monkeypatch.syspath_prepend(target)
    files = ("albums/data.py", "covers.py", "train.py", "albums_of_mine/data.py")
    assert [library_of(str(target / file)) for file in files] == ["albums", "covers", None, None]


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ('wandb.login(key="0123abcd")', 'wandb.login(key="***")'),
        ("rows = fetch(url, api_key = 'abc')", "rows = fetch(url, api_key = '***')"),
        ('batch["labels"] = tokens', 'batch["labels"] = tokens'),
    ],
)
def test_secrets_in_a_line_are_masked(line, shown):
    assert masked_source(line) == shown


def test_a_long_function_leaves_the_garbage_collector_little_to_track():
    """Each tracked object that lasts brings the program's next full collection forward."""
    code = compile("for _ in rows:\n" + "    time.sleep(0)\n" * 1000, "long.py", "exec")
    offset = max(read.offset for read in dis.get_instructions(code) if read.opname in ("CALL", "CALL_METHOD"))
    reader = SiteReader(tuple)
    gc.collect()
    tracked = len(gc.get_objects())
    site = reader.read(Stack([code], [offset], __name__))
    gc.collect()
    assert (site.call, site.place.line, [loop.line for loop in site.loops]) == ("time.sleep", 1001, [1])
    assert len(gc.get_objects()) - tracked < 100
