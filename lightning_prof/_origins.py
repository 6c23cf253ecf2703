"""Whose code a file is and whose class an object is, told without importing any library."""

import os
import re
import sys
import sysconfig
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from glob import escape, glob
from operator import attrgetter
from pathlib import Path

PROFILER = "lightning_prof"
PYTHON = "python"
LIGHTNING = ("lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning")
# A line of these is never a cause: the code that called it is.
UNDER_A_DATASET = (PROFILER, PYTHON, *LIGHTNING, "numpy", "pandas", "torch")
FOUNDATIONS = (*UNDER_A_DATASET, "fsspec", "rich", "torchmetrics", "tqdm", "typing_extensions", "yaml")  # Lightning's

_OUR_FOLDER = os.path.join(os.path.dirname(__file__), "")
_PROFILED_PARTS = tuple(_OUR_FOLDER + name + os.sep for name in ("dagger", "workloads"))
# An installed command's script only starts its library.
_STANDARD_LIBRARY = (*(os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "scripts")), "<frozen")
_IN_SITE_PACKAGES = re.compile(r".*(?:site|dist)-packages[/\\]([^/\\.]+)")
_PACKAGE_NAME = re.compile(r"^\w+", re.MULTILINE)
# Lightning is often run from a checkout or a folder on the path.
_LIGHTNING = re.compile(r"[/\\](lightning[/\\](pytorch|fabric)|pytorch_lightning|lightning_fabric)[/\\]")
_GENERATED_BY_TORCH = re.compile(r"^<eval_with_key>|torchinductor_|[/\\]\w\w[/\\]c\w{51}\.py$")
_ANY_STANDARD_LIBRARY = re.compile(r"^<frozen|/lib(64)?/python\d[\d.]*t?/|\\Lib\\")
_TORCH_CHECKOUT = re.compile(r"(^|[/\\]pytorch[/\\])torch[/\\]|[/\\]torch[/\\](_\w+|autograd|nn|optim)([/\\]|\.py$)")
_ANY_PROFILER = re.compile(r"[/\\]lightning_prof[/\\](_\w+\.py$|(hooks|loops|collectors|recording|tensors)[/\\])")
_name_of = attrgetter("__name__")


@lru_cache(16384)  # room for every module of a large program, as they are asked about in turn
def library_of(file: str) -> str | None:
    """The library that `file` belongs to, by its import name; None for the user's own code."""
    if file.startswith(_OUR_FOLDER):
        return f"{PROFILER}.workloads" if file.startswith(_PROFILED_PARTS) else PROFILER
    package = _installed_package(file)
    if package:
        return os.path.basename(package)
    if _LIGHTNING.search(file):
        return "lightning"
    if _GENERATED_BY_TORCH.search(file):
        return "torch"
    return PYTHON if file.startswith(_STANDARD_LIBRARY) else None


def library_by_path(file: str) -> str | None:
    """As `library_of`, for a file of another machine, of which only the path is known."""
    match = _IN_SITE_PACKAGES.match(file)
    if match:
        return match[1]
    if _ANY_PROFILER.search(file):
        return PROFILER
    if _LIGHTNING.search(file):
        return "lightning"
    if _GENERATED_BY_TORCH.search(file) or _TORCH_CHECKOUT.search(file):
        return "torch"
    return PYTHON if _ANY_STANDARD_LIBRARY.search(file) else None


def _installed_package(file: str) -> str | None:
    """The path of the package that holds `file`: in site-packages, or wherever `pip install --target` has put it."""
    match = _IN_SITE_PACKAGES.match(file)
    if match:
        return match[0]
    for folder in (os.path.join(entry, "") for entry in list(sys.path)):
        name = _PACKAGE_NAME.match(file.removeprefix(folder)) if file.startswith(folder) else None
        if name and name[0] in _installed_in(folder):
            return folder + name[0]
    return None


@lru_cache(256)
def _installed_in(folder: str) -> frozenset[str]:
    """The import names that an installer has recorded there. An editable install records none of its sources."""
    records = glob(os.path.join(escape(folder), "*.dist-info", "RECORD"))
    return frozenset(name for record in records for name in _PACKAGE_NAME.findall(Path(record).read_text("latin-1")))


def is_users_file(file: str, user_paths: tuple[str, ...]) -> bool:
    return library_of(file) is None or file.startswith(user_paths)


def users_frame(
    files: Sequence[str], user_paths: tuple[str, ...] = (), passed_over: Collection[str] = FOUNDATIONS
) -> int | None:
    """The index of the frame to blame, in a stack whose `files` are given innermost first.

    It is the innermost frame of the user's own code, which includes `user_paths`. A stack with none gives the
    innermost frame of the first library that it enters, apart from those `passed_over`.
    """
    libraries = [None if file.startswith(user_paths) else library_of(file) for file in files]
    if None in libraries:
        return libraries.index(None)
    entered = next((library for library in reversed(libraries) if library not in passed_over), None)
    return None if entered is None else libraries.index(entered)


def home_of(instance: object) -> tuple[str, ...]:
    """The folder of the package that defines its class: the user's code, even where it is installed."""
    module = sys.modules.get(type(instance).__module__)
    file = getattr(module, "__file__", None)
    if file is None or library_of(file) in FOUNDATIONS:
        return ()
    return (os.path.join(os.path.dirname(file), "") if getattr(module, "__package__", None) else file,)


def folders_of_libraries(files: Iterable[str]) -> tuple[str, ...]:
    """The folders of the installed libraries that `files` belong to, other than the `FOUNDATIONS`."""
    packages = filter(None, map(_installed_package, files))
    return tuple({package + os.sep for package in packages if os.path.basename(package) not in FOUNDATIONS})


def is_a(instance: object, class_name: str) -> bool:
    """`isinstance` by name, which holds in both of Lightning's namespaces."""
    return class_name in map(_name_of, type(instance).__mro__)
