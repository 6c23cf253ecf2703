"""An instance whose `__dict__` has been asked for is slower from then on, so the profiler must do without it."""

import gc
import sys
from dataclasses import dataclass
from functools import cached_property

import gymnasium
import pytest
import torch

from lightning_prof import profile
from lightning_prof._attributes import AttributeReader
from lightning_prof.collectors.memory.objects import ObjectReader

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="older Pythons give every instance a dict")


def has_its_dict(instance, name):
    return any(type(value) is dict and name in value for value in gc.get_referents(instance))


class Body:
    unit = "m"
    shared = [0] * 10

    def __init__(self):
        self.position, self.speed, self.trail = 0.0, 0.0, []
        self.same_trail = self.trail

    def move(self):
        self.moves = 1

    @property
    def energy(self):
        raise AssertionError("a property was run")

    @cached_property
    def mass(self):
        return [self.energy] if self.speed else [1]

    def __getattr__(self, name):
        raise AssertionError(f"__getattr__ was asked for {name}")


class Heir(Body):
    def __init__(self):
        super().__init__()
        self.unit, self.__secret = "km", [1]


@dataclass
class Record:
    rows: list
    label: str = "x"


@dataclass(frozen=True)
class State:
    rows: tuple


class Decorated:
    @torch.no_grad()
    def __init__(self):
        self.rows = [1]


def moved():
    body = Body()
    body.move()
    return body


def test_the_attributes_are_those_of_the_dict_in_its_order():
    reader, instances = AttributeReader(), [Body(), moved(), Body(), Heir(), State((1,)), Decorated(), Record([1])]
    found = [reader.read(instance) for instance in instances]
    assert not any(has_its_dict(instance, "trail") or has_its_dict(instance, "rows") for instance in instances)
    assert found == [vars(instance) for instance in instances]
    assert list(found[-1]) == ["rows", "label"]


@pytest.mark.parametrize("value", [[1, 2], 7, 0.0])
def test_an_attribute_from_outside_the_class_is_never_left_out(value):
    reader, odd = AttributeReader(), Record([1])
    odd.stranger = value
    assert reader.read(odd) is None
    assert reader.read(Record([2])) == {"rows": [2], "label": "x"}


def test_what_only_a_dict_can_say_is_left_to_it():
    class Rows(list):
        def __init__(self):
            self.name = "rows"

    cached = Body()
    assert cached.mass == [1]
    assert [AttributeReader().read(value) for value in (Rows(), cached, torch.ones(1), sys)] == [None] * 4


@pytest.mark.parametrize(("module", "is_read"), [("numba.core.registry", False), ("numbers_of_mine", True)])
def test_a_compiled_function_is_not_followed_into_its_compiler(module, is_read):
    dispatcher = type("CPUDispatcher", (Record,), {"__module__": module})([1])
    assert ("rows" in ObjectReader(()).references(dispatcher)[0]) == is_read


class Table(torch.utils.data.Dataset):
    def __init__(self):
        self.rows, self.origin = torch.ones(40, 4), Body()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class World(gymnasium.Env):
    def __init__(self):
        self.observation_space, self.action_space = gymnasium.spaces.Discrete(2), gymnasium.spaces.Discrete(2)
        self.bodies = [Body() for _ in range(100)]

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 1.0, False, False, {}


@pytest.mark.parametrize("is_given_the_model", [True, False])
def test_a_run_leaves_the_programs_objects_as_quick_as_they_were(is_given_the_model):
    env, table, model = gymnasium.wrappers.TimeLimit(World(), 1000), Table(), torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with profile(*([model, optimizer] if is_given_the_model else [])) as profiled:
        env.reset()
        for batch in torch.utils.data.DataLoader(table, batch_size=2):
            env.step(0)
            model(batch).sum().backward()
            optimizer.step()
    assert profiled.report.counts["env_steps"].total == 20
    assert not has_its_dict(env, "env")
    assert not has_its_dict(env.env, "bodies")
    assert not has_its_dict(table, "rows")
    assert not any(has_its_dict(body, "trail") for body in (table.origin, *env.env.bodies))
