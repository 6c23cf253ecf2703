"""The installer, on a made-up library; and every real hook, found and made to fail."""

import sys
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

import pytest
import torch

from lightning_prof._errors import Guard
from lightning_prof.hooks.installer import Hook, installed, wrapping, wrapping_in_subclasses
from lightning_prof.hooks.table import COMMAND_HOOKS, PLAIN_LOOP_HOOKS, PROCESS_HOOKS
from tests.plain.test_profile import noisy_training, torch_state
from tests.toys import one_warning, profiler_warnings

ALL_HOOKS = [hook for hooks in (*PROCESS_HOOKS.values(), COMMAND_HOOKS) for hook in hooks]
LIBRARY = """
def load():
    return "loaded"

class Base:
    def step(self):
        return "base"

    def reset(self):
        return "reset"

class Child(Base):
    def step(self):
        return "child"
"""


@pytest.fixture
def name(request, monkeypatch, tmp_path):
    """That of a library which nothing has imported yet."""
    name = f"library_of_{request.node.name}"
    Path(f"{name}.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    yield name
    sys.modules.pop(name, None)


def shouting(function):
    return lambda *args: function(*args).upper()


def hook(target, attach=None):
    return Hook(target, attach or wrapping(shouting), "a shout", "all is quiet")


def test_a_hook_waits_for_the_import_and_lasts_until_its_last_user_has_gone(name):
    hooks = [hook(f"{name}:load")]
    with installed(hooks, Guard()):
        assert name not in sys.modules
        library = import_module(name)
        with installed(hooks, Guard()):
            assert library.load() == "LOADED"
        assert library.load() == "LOADED"
    assert library.load() == "loaded"


def test_two_hooks_on_one_target_may_end_in_either_order(name):
    library = import_module(name)
    original = library.load
    doubling = wrapping(lambda function: lambda: function() * 2)
    with ExitStack() as first, ExitStack() as second:
        first.enter_context(installed([hook(f"{name}:load")], Guard()))
        second.enter_context(installed([hook(f"{name}:load", doubling)], Guard()))
        assert library.load() == original().upper() * 2
        first.close()
        assert library.load() == original() * 2
    assert library.load is original


def test_an_import_after_the_run_is_left_alone(name):
    with installed([hook(f"{name}:load")], Guard()):
        pass
    assert import_module(name).load() == "loaded"


def test_subclasses_are_wrapped_as_they_come_and_all_is_put_back(name):
    library = import_module(name)
    before = dict(vars(library.Base))
    hooks = [hook(f"{name}:Base.{method}", wrapping_in_subclasses(shouting)) for method in ("step", "reset")]
    with installed(hooks, Guard()):
        late = type("Late", (library.Child,), {"step": lambda self: "late", "reset": lambda self: "anew"})
        assert [library.Base().step(), library.Child().step(), late().step()] == ["BASE", "CHILD", "LATE"]
        assert late().reset() == "ANEW"
    assert (dict(vars(library.Base)), late().step(), late().reset()) == (before, "late", "anew")


def test_a_missing_name_warns_each_run_once_and_spares_the_other_hooks(name):
    library = import_module(name)
    hooks = [hook(f"{name}:Gone.step"), hook(f"{name}:load")]
    with profiler_warnings() as messages, installed(hooks, Guard()), installed(hooks, Guard()):
        assert library.load() == "LOADED"
    assert len(messages) == 2
    assert f"{name}.Gone.step could not be watched, so all is quiet. AttributeError" in messages[0]


def test_a_hook_that_fails_halfway_is_rolled_back(name):
    def attach(patches, owner, attribute):
        patches.wrap_function(owner, attribute, shouting)
        raise RuntimeError("a planted fault")

    library = import_module(name)
    with one_warning("a planted fault"), installed([hook(f"{name}:load", attach)], Guard()):
        assert library.load() == "loaded"


def library_of(real_hook):
    """fastai and Tianshou need many other packages, so they are installed only for the field benchmark."""
    library = real_hook.module.partition(".")[0]
    if library in ("fastai", "tianshou"):
        pytest.importorskip(library)
    return import_module(real_hook.module)


@pytest.mark.slow
@pytest.mark.parametrize("real_hook", ALL_HOOKS, ids=lambda real_hook: real_hook.name)
def test_each_target_exists(real_hook):
    owner, attribute = real_hook.locate(library_of(real_hook))
    assert callable(getattr(owner, attribute))


@pytest.mark.slow
@pytest.mark.parametrize("real_hook", PLAIN_LOOP_HOOKS, ids=lambda real_hook: real_hook.name)
def test_training_is_the_same_without_any_one_hook(real_hook, monkeypatch):
    def locate(each, module, locate=Hook.locate):
        if each is real_hook:
            raise AttributeError("a planted fault")
        return locate(each, module)

    library_of(real_hook)
    bare, _ = noisy_training(False)
    before = torch_state()
    monkeypatch.setattr(Hook, "locate", locate)
    with one_warning(real_hook.lost):
        profiled, report = noisy_training(True)
    assert (torch.equal(bare, profiled), torch_state(), report.status) == (True, before, "finished")
    assert report.steps.count == 20
