"""A watched program runs none of its code for us, keeps what is the process's, and finds wrapped things unchanged."""

import gc
import inspect
import io
import pickle
import signal
import sys
import threading
import time
import warnings
from collections import UserDict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import cloudpickle
import gymnasium
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_prof import ProfilerSuite, Report, phase, profile
from lightning_prof._errors import Guard
from lightning_prof._threads import OwnThread
from lightning_prof.sampler import neighbours
from tests import toys
from tests.callbacks.test_options import AnyBatch
from tests.plain.test_profile import fitted
from tests.processes import python, run_script
from tests.toys import loader, one_warning

pytestmark = [pytest.mark.real_sampler, pytest.mark.usefixtures("clock")]
TRAINING = """
import torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters())
def train(batches=torch.ones(8, 4)):
    for batch in torch.utils.data.DataLoader(batches):
        model(batch).sum().backward()
        optimizer.step()
"""


# None of the user's code is run


def in_a_plain_loop(batches, is_profiled):
    layer = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(layer.parameters())
    with profile() if is_profiled else torch.enable_grad() as run:
        for _ in batches:
            layer(torch.ones(4)).backward()
            optimizer.step()
    return run and run.report


def in_a_trainer(batches, is_profiled):
    module, suite = AnyBatch(), ProfilerSuite()
    toys.trainer(*[suite] * is_profiled, limit_val_batches=0).fit(module, batches)
    return suite.report


@pytest.mark.parametrize("loop", [in_a_plain_loop, in_a_trainer])
@pytest.mark.parametrize("kind", ["mapping", "dict", "user dict", "properties"])
def test_no_method_of_a_dataset_or_a_batch_is_called_for_us(loop, kind):
    calls = []

    def noting(name, result):
        def method(*args):
            calls.append(name)
            return result

        return method

    reading = {"__getitem__": noting("item", 0), "values": noting("values", []), "get": noting("get", None)}
    lazy = {name: property(noting(name, None)) for name in ("shape", "num_graphs", "input_ids")}
    sized = {"__iter__": lambda self: iter(()), "__len__": noting("length of a batch", 0)}
    batch = {
        "mapping": type("Batch", (Mapping,), reading | sized),
        "dict": type("Batch", (dict,), reading),
        "user dict": type("Batch", (UserDict,), reading),
        "properties": type("Batch", (), lazy),
    }[kind]

    class Rows(Dataset):
        __len__, __getitem__ = noting("length", 16), noting("row", 0)

        def __init__(self):
            self.teacher = type("Proxy", (), {"__class__": property(noting("woken", nn.Linear))})()

    def calls_in_a_run(is_profiled):
        calls.clear()
        report = loop(DataLoader(Rows(), 2, collate_fn=lambda rows: batch()), is_profiled)
        assert not is_profiled or (report.steps.count, report.warnings) == (8, [])
        return list(calls)

    assert calls_in_a_run(True) == calls_in_a_run(False)


@pytest.mark.parametrize("is_a_trainer", [False, True])
def test_no_override_in_a_model_a_sampler_or_a_tensor_is_called_for_us(is_a_trainer):
    calls = []

    class Heard(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            calls.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)

    class Sizes:
        def __iter__(self):
            return iter([[0, 1]] * 8)

        @property
        def batch_size(self):
            calls.append("batch_size")

    class Model(AnyBatch):
        def parameters(self):  # it takes no `recurse`
            calls.append("parameters")
            return super().parameters()

    def calls_in_a_run(is_profiled):
        calls.clear()
        module, suite = Model(), ProfilerSuite()
        batches = DataLoader(range(2), batch_sampler=Sizes(), collate_fn=lambda _: torch.ones(2).as_subclass(Heard))
        if is_a_trainer:
            toys.trainer(*[suite] * is_profiled, limit_val_batches=0).fit(module, batches)
            return list(calls), suite.report
        optimizer = module.configure_optimizers()
        with profile() if is_profiled else torch.enable_grad() as run:
            for _ in batches:
                module.layer(torch.ones(4)).sum().backward()
                optimizer.step()
        return list(calls), run and run.report

    (bare, _), (profiled, report) = calls_in_a_run(False), calls_in_a_run(True)
    assert (profiled, report.warnings, report.system.parameters, report.steps.samples_per_step) == (bare, [], 5, 2)


def test_what_a_mapping_holds_is_still_counted():
    class Encoding(UserDict):
        pass

    batches = DataLoader(range(12), 3, collate_fn=lambda rows: Encoding(input_ids=torch.ones(len(rows), 5)))
    steps = in_a_plain_loop(batches, is_profiled=True).steps
    assert steps.samples_per_step == 3


@pytest.mark.parametrize(
    "hold",
    [lambda net: net, lambda net: SimpleNamespace(policy=net), lambda net: SimpleNamespace(parts={"nets": [net]})],
    ids=["variable", "attribute", "nested"],
)
def test_the_model_is_found_with_no_search_of_the_heap(hold, monkeypatch):
    class Net(nn.Sequential):
        pass

    def train(holder, parameters):
        optimizer = torch.optim.SGD(parameters)
        with profile() as run:
            for _ in range(5):
                sum(parameter.sum() for parameter in parameters).backward()
                optimizer.step()
        return run.report

    def start():
        made = [Net(nn.Linear(4, 1))]
        parameters = list(made[0].parameters())
        return train(hold(made.pop()), parameters)

    monkeypatch.setattr(gc, "get_objects", None)
    report = start()
    assert (report.system.module, report.warnings) == ("Net", [])


def test_locals_that_a_helper_has_fetched_for_a_function_stay():
    def callers_locals():
        return sys._getframe(1).f_locals

    def train(rate):
        config = callers_locals()
        fitted()
        return config["rate"]

    assert train(0.1) == 0.1


# The process stays the program's


def test_our_threads_are_not_listed_even_after_they_have_logged():
    before, seen = set(threading.enumerate()), set()
    fitted(after_step=lambda step: seen.update(threading.enumerate()))
    OwnThread("logs", threading.current_thread).join()
    assert seen == before == set(threading.enumerate())


@pytest.mark.skipif(sys.platform != "linux", reason="threads' CPU times come from Linux")
def test_a_look_at_the_threads_does_not_read_all_and_still_finds_the_busy_one(monkeypatch):
    def work():
        while not is_done.is_set():
            time.sleep(0.001)

    is_done, read = threading.Event(), []
    threads = [threading.Thread(target=is_done.wait) for _ in range(200)] + [threading.Thread(target=work)]
    cpu_seconds = neighbours.cpu_seconds
    monkeypatch.setattr(neighbours, "cpu_seconds", lambda thread: read.append(thread) or cpu_seconds(thread))
    for thread in threads:
        thread.start()
    try:
        others = neighbours.Neighbours(threading.get_ident())
        for _ in range(80):
            time.sleep(0.002)
            read.clear()
            awaited = others.awaited()
    finally:
        is_done.set()
        for thread in threads:
            thread.join()
    assert (awaited.native_id, len(read) <= 20) == (threads[-1].native_id, True)


def test_no_signal_gets_a_handler():
    def handlers():
        return {number: signal.getsignal(number) for number in signal.valid_signals()}

    during = []
    fitted(after_step=lambda step: during.append(handlers()))
    assert during[-1] == handlers()


@pytest.mark.slow
def test_sigterm_ends_a_job_in_a_native_call_and_its_last_save_stays():
    script = f"""{TRAINING}
import ctypes, os, subprocess
train()
subprocess.Popen(["sh", "-c", f"sleep 0.3; kill {{os.getpid()}}"])
ctypes.PyDLL(None).system(b"sleep 5; touch survived")
"""
    Path("job.py").write_text(script)
    python("-m", "lightning_prof", "run", "job.py", status=-signal.SIGTERM)
    assert (Report.load("profile").status, Path("survived").exists()) == ("running", False)


@pytest.mark.slow
def test_a_script_that_makes_sigterm_an_exit_has_its_ending_saved():
    ending = "signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))\ntrain()\nsignal.raise_signal(signal.SIGTERM)"
    Path("job.py").write_text(f"import signal, sys{TRAINING}{ending}")
    python("-m", "lightning_prof", "run", "job.py", status=143)
    assert (Report.load("profile").status, Report.load("profile").steps.count) == ("interrupted", 8)


@pytest.mark.slow
def test_ctrl_c_during_a_garbage_collection_is_not_lost():
    source = """
import _thread, gc, signal
import lightning_prof

class Interrupting:
    __del__ = _thread.interrupt_main  # as a signal does, it leaves the handler to the next Python that runs

signal.signal(signal.SIGINT, signal.default_int_handler)
gc.callbacks.clear()
with lightning_prof.profile():
    train()
    gc.collect()
    try:
        cycle = Interrupting()
        cycle.itself = cycle
        del cycle
        gc.collect()
        train()
    except KeyboardInterrupt:
        print("interrupted")
"""
    assert run_script(TRAINING + source).stdout.startswith("interrupted")


@pytest.mark.slow
def test_a_closed_pipe_on_our_thread_does_not_kill_a_script_that_has_the_default_sigpipe():
    script = """
        import os, signal
        from lightning_prof._threads import OwnThread

        def write():
            try:
                os.write(writer, b"sample")
            except BrokenPipeError:
                print("refused")

        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        reader, writer = os.pipe()
        os.close(reader)
        OwnThread("writes", write).join()
    """
    assert run_script(script).stdout == "refused\n"


@pytest.mark.slow
def test_the_script_gets_its_own_modules_and_we_run_none_of_them():
    for name in ("html", "resource", "wrapt", "jinja2", "msgspec"):
        Path(f"{name}.py").write_text(f"print('ran {name}')\nIS_MINE = True")
    Path("job.py").write_text(f"{TRAINING}\ntrain()\nimport wrapt, msgspec\nassert wrapt.IS_MINE and msgspec.IS_MINE")

    def ran(*command):
        return sorted(line for line in python(*command, "job.py", cold=True).stdout.splitlines() if line[:4] == "ran ")

    assert ran("-m", "lightning_prof", "run") == ran()
    report = Report.load("profile")
    assert (report.steps.count, report.warnings, Path("profile/report.html").exists()) == (8, [], True)


# A wrapped thing is still itself


class UnpicklerWithoutUs(pickle.Unpickler):
    def find_class(self, module, name):
        assert not module.startswith("lightning_prof"), f"it needs {module}.{name}"
        return super().find_class(module, name)


def loaded_without_us(pickled):
    return UnpicklerWithoutUs(io.BytesIO(pickled)).load()


@pytest.mark.parametrize(
    "fetch", [lambda: torch.save, lambda: torch.autograd.backward, lambda: torch.nn.utils.clip_grad_norm_]
)
def test_a_wrapped_function_pickles_as_the_original_during_the_run_and_after_it(fetch):
    original = fetch()
    with profile():
        kept = fetch()
        during = pickle.dumps(kept)
    assert (kept is original, kept.__name__) == (False, original.__name__)
    for pickled in (during, pickle.dumps(kept)):
        assert loaded_without_us(pickled) is original


def test_a_class_that_is_pickled_by_value_loads_without_us():
    class Walk(gymnasium.Env):
        def step(self, action):
            return action

    class Constant(torch.optim.lr_scheduler.LRScheduler):
        def step(self):
            return "stepped"

    with profile():
        pickled = cloudpickle.dumps((Walk, Constant))
    walk, constant = loaded_without_us(pickled)
    assert (walk().step(7), constant.step(None)) == (7, "stepped")


def test_a_logger_that_is_pickled_by_its_parts_during_a_fit_loads_without_us():
    pickled = []
    saving = LambdaCallback(on_train_epoch_end=lambda trainer, _: pickled.append(cloudpickle.dumps(trainer.logger)))
    toys.profile(None, saving, logger=CSVLogger("logs"))
    logger = loaded_without_us(pickled[0])
    assert logger.log_metrics.__func__ is CSVLogger.log_metrics


def test_a_wrapped_method_keeps_its_arguments_and_a_coroutine_stays_one():
    class Remote(gymnasium.Env):
        async def step(self, action):
            pass

    with profile():
        arguments = inspect.getfullargspec(torch.optim.lr_scheduler.ReduceLROnPlateau.step).args
        assert (arguments, inspect.iscoroutinefunction(Remote.step)) == (["self", "metrics", "epoch"], True)


def test_a_model_that_is_saved_whole_while_its_calls_are_noted_loads_without_us():
    model = nn.Linear(4, 1)
    with profile(model, count_flops=True) as run:
        for batch in run.steps(loader(1)):
            pickled = pickle.dumps(model)
            model(batch).sum().backward()
    assert loaded_without_us(pickled)(torch.ones(4)).shape == (1,)


def test_a_warning_names_the_line_that_called():
    class Old(gymnasium.Env):
        @phase("marked")
        def step(self, action):
            warnings.warn("this is old", stacklevel=2)

    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    with profile(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.optim.lr_scheduler.StepLR(optimizer, 2).step()
        Old().step(0)
    expected = [
        warning for warning in caught if "old" in str(warning.message) or "lr_scheduler" in str(warning.message)
    ]
    assert [warning.filename for warning in expected] == [__file__, __file__]


# The guard takes only our own errors


class PreemptedError(Exception):
    pass


def raising(*_):
    raise PreemptedError


def raising_once(number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise PreemptedError


def raising_without_its_arguments(number, frame):
    del number, frame
    raise PreemptedError


@pytest.fixture
def on_a_signal():
    before = signal.getsignal(signal.SIGUSR1)
    yield partial(signal.signal, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("handler", [raising, raising_once, raising_without_its_arguments, partial(raising, "named")])
def test_an_error_of_a_signal_handler_passes_the_guard(handler, on_a_signal):
    on_a_signal(handler)
    with pytest.raises(PreemptedError):
        Guard().call("counting", lambda: signal.raise_signal(signal.SIGUSR1))
    with one_warning("counting failed"):
        Guard().call("counting", lambda: [][0])


def test_a_loop_that_catches_such_an_error_is_still_followed(on_a_signal):
    def count(batch):
        if len(fetched) == 4:
            signal.raise_signal(signal.SIGUSR1)
        return len(batch)

    on_a_signal(raising_once)
    fetched, caught, model = [], [], nn.Linear(4, 1)
    with profile(model, batch_size_fn=count) as run:
        batches = iter(loader(10))
        for _ in range(10):
            try:
                fetched.append(batch := next(batches))
                model(batch).sum().backward()
            except PreemptedError as error:
                caught.append(error)
    assert (len(caught), run.report.steps.count, run.report.warnings) == (1, 9, [])
