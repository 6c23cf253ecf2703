"""`--mark`: files a function or method that is named on the command line under a phase."""

import ast
import gc
import inspect
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import CellType, FrameType, ModuleType
from typing import Any

from lightning_prof._errors import Guard, InputError, did_you_mean
from lightning_prof._patches import Patches

MAIN = "__main__"
_compiled_in: set[str] = set()  # a forked rank inherits these marks, and a rank that is started anew does not


def checked_name(name: str, script: Path, script_module: str) -> str:
    """`name` as `NamedMarks` takes it. The script's own names are read from its text, as an import would run it."""
    local = name.removeprefix(f"{MAIN}.").removeprefix(f"{script_module}.")
    defined = [function for function, _ in _definitions(ast.parse(script.read_bytes(), script).body)]
    if local in defined:
        return f"{MAIN}.{local}"
    if (
        local != name
        or "." not in name
        or any(function.startswith(f"{name.partition('.')[0]}.") for function in defined)
    ):
        hint = did_you_mean(local, defined) or " Give its full name, as in package.module.Class.method."
        raise InputError(f"--mark {name}: the script defines no function {local!r}.{hint}")
    _locate(name)
    return name


def _definitions(body: list[Any], prefix: str = "") -> Iterator[tuple[str, ast.FunctionDef]]:
    for node in body:
        if isinstance(node, ast.FunctionDef):
            yield prefix + node.name, node
        elif isinstance(node, ast.ClassDef):
            yield from _definitions(node.body, f"{prefix}{node.name}.")
        elif isinstance(node, ast.If | ast.With | ast.Try):
            yield from _definitions([*node.body, *getattr(node, "orelse", ())], prefix)


def decorate_own_functions(marks: Mapping[str, str], tree: ast.Module) -> None:
    """Change the script's tree, as if `@phase` stood right above each of its own functions that `marks` names."""
    for name, node in _definitions(tree.body):
        label = marks.get(f"{MAIN}.{name}")
        if label is None:
            continue
        decorator = ast.parse(f"__import__('lightning_prof').phase({label!r})", mode="eval").body
        for part in ast.walk(decorator):
            ast.copy_location(part, node)
        node.decorator_list.append(decorator)
        _compiled_in.add(f"{MAIN}.{name}")


def _locate(name: str) -> tuple[Any, str]:
    """The module or class that holds the function, and the function's name in it."""
    parts = name.split(".")
    parent: Any = None
    found: Any = None
    for index, part in enumerate(parts):
        parent, path = found, ".".join(parts[: index + 1])
        is_package = index == 0 or (isinstance(parent, ModuleType) and hasattr(parent, "__path__"))
        if index and hasattr(parent, part):
            found = getattr(parent, part)
        elif is_package and part.isidentifier() and find_spec(path) is not None:
            found = import_module(path)
        else:
            modules = (
                [module.name for module in pkgutil.iter_modules(getattr(parent, "__path__", None))]
                if is_package
                else []
            )
            owner = f"{path.rpartition('.')[0]} has no {part!r}" if index else f"there is no module {part!r}"
            hint = did_you_mean(part, [*modules, *(dir(parent) if index else ())]) or " Correct the name."
            raise InputError(f"--mark {name}: {owner}.{hint}")
    if not inspect.isfunction(getattr(found, "__func__", found)) or not isinstance(parent, type | ModuleType):
        methods = [method for method, _ in inspect.getmembers(found, inspect.isfunction) if not method.startswith("_")][
            :8
        ]
        hint = f" Name one of its own: {', '.join(methods)}." if methods else ""
        raise InputError(f"--mark {name}: that is not a function or method that is written in Python.{hint}")
    return parent, parts[-1]


class NamedMarks:
    def __init__(self, marks: Mapping[str, str]) -> None:
        self._waiting = dict(marks)
        self._patches = Patches()

    def undo(self) -> None:
        self._patches.undo()
        _compiled_in.clear()

    def apply(self) -> None:
        """Wrap those that exist by now. In a rank that Python started, the script's own come to exist as it runs."""
        for name in self._waiting.keys() - _compiled_in:
            if name.startswith(f"{MAIN}."):
                *owners, function = name.split(".")[1:]
                parent: Any = sys.modules[MAIN]
                for owner in owners:
                    parent = getattr(parent, owner, None)
            else:
                parent, function = _locate(name)
            if hasattr(parent, function):
                from lightning_prof.recording.marks import phase  # it imports torch, which the script must do first

                self._wrap(parent, function, phase(self._waiting.pop(name)))

    def _wrap(self, parent: Any, name: str, mark: Any) -> None:
        original = getattr(parent, name)
        # `from module import function` has given other modules a name of their own for it.
        modules = [module for module in list(sys.modules.values()) if isinstance(module, ModuleType)]
        aliases = {module for module in modules if vars(module).get(name) is original}
        if parent is sys.modules[MAIN] and _is_held_elsewhere(original, aliases):
            Guard().warn(name, f"--mark {name} is not applied on this rank, as the script has already passed it on.")
            return
        owners = aliases if isinstance(parent, ModuleType) else {parent}
        for owner in owners:
            self._patches.wrap_definition(owner, name, mark)
        if (
            parent is sys.modules[MAIN]
        ):  # in a spawned process, the script's functions have globals apart from its module
            original.__globals__[name] = getattr(parent, name)


def _is_held_elsewhere(function: object, modules: set[ModuleType]) -> bool:
    """A function that has lost its name to a wrapper can no longer be pickled, as a loader's `collate_fn` is."""
    if not inspect.isfunction(function):
        return True
    namespaces = {id(vars(module)) for module in modules} | {id(function.__globals__)}
    for holder in gc.get_referrers(function):
        if not isinstance(holder, FrameType | CellType) and id(holder) not in namespaces:
            return True
    return False
