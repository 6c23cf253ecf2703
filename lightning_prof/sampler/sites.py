"""Works out what a stack means: the line to blame, what that line calls, and the kind of work."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import compress, count
from pathlib import PurePath
from types import CodeType
from typing import NamedTuple

from lightning_prof._origins import FOUNDATIONS, LIGHTNING, PROFILER, PYTHON, UNDER_A_DATASET, users_frame
from lightning_prof.report.lines import Place
from lightning_prof.sampler.bytecode import Function
from lightning_prof.sampler.kinds import (
    Contact,
    Kind,
    contact_of_call,
    is_garbage_collection,
    kind_of_call,
    kind_of_file,
)
from lightning_prof.sampler.stacks import Stack

_INSTANT = (".append", ".add")  # these follow a search, and cannot have held the GIL for long themselves
_SEARCH = "operator.contains"
_MAX_REMEMBERED = 4096
_MAX_FRAMES = 40
_FETCHES = ("_next_data", "fetch", "_fetched")  # a DataLoader's, its workers', and that of `Profile.steps`
_PLUMBING = ("_call_impl", "_wrapped_call_impl", "__enter__", "__exit__")


class Site(NamedTuple):
    kind: Kind = "python"
    place: Place | None = None
    call: str | None = None
    loops: tuple[Place, ...] = ()  # those of the user's that the line runs in, innermost first
    in_forward: bool = False
    frames: tuple[Place, ...] = ()  # for the flame graph, outermost first
    contact: Contact | None = None


class _Frame(NamedTuple):
    function: Function
    offset: int

    @property
    def place(self) -> Place:
        return self.function.place(self.offset)


class SiteReader:
    def __init__(self, home: Callable[[], tuple[str, ...]]) -> None:
        """`home` gives the paths of installed code that counts as the user's."""
        self._home = home
        self._functions: dict[int, Function] = {}  # by id, since code is slow to hash
        self._sites: dict[object, Site] = {}
        self._kind_of_file = lru_cache(_MAX_REMEMBERED)(kind_of_file)

    def _function(self, code: CodeType) -> Function:
        if id(code) not in self._functions:
            self._functions[id(code)] = Function(code)
        return self._functions[id(code)]

    def read(self, stack: Stack) -> Site:
        home = self._home()
        key = (home, stack.is_late, *map(id, stack.codes), *stack.offsets)
        if key not in self._sites:
            if max(len(self._sites), len(self._functions)) >= _MAX_REMEMBERED:
                self._sites, self._functions = {}, {}
            frames = list(map(_Frame, map(self._function, stack.codes), stack.offsets))
            self._sites[key] = self._site(stack, frames, home) if frames else Site()
        return self._sites[key]

    def _site(self, stack: Stack, frames: list[_Frame], home: tuple[str, ...]) -> Site:
        innermost = frames[0].function
        frames, native_call = _at_work(stack, frames)
        kinds = [self._kind_of_file(function.file) for function, _ in frames]
        # What a module does as it is imported, or the compiler as it compiles, is the cost of the line that began it.
        inner = max((index for index, kind in enumerate(kinds) if kind is not None), default=0)
        index = _blamed(frames[inner:], home)
        index = None if index is None else inner + index
        below = [frame.function for frame in frames[:index]][::-1]
        kind = kinds[inner] or kind_of_call(below, native_call, stack.module)
        call = _name_of_call(below) if below else _readable(native_call)
        # A collection that an import sets off happens once, as the import does.
        if is_garbage_collection(innermost, native_call) and kind != "import":
            kind, call = "garbage", _collection_asked_for(frames, index) or "the garbage collector"
        elif stack.waits_for_worker:
            kind = "worker"
        shown = tuple(_shown(frames[inner:][::-1], home))
        shown = (*shown[: _MAX_FRAMES // 2], *shown[_MAX_FRAMES // 2 :][-_MAX_FRAMES // 2 :])
        if call is not None and (not below or kind == "garbage"):
            shown = (*shown, Place("", 0, call))
        contact = contact_of_call(below, native_call)
        if index is None:
            return Site(kind, call=call, frames=shown, contact=contact)
        users = [frame for frame in frames[index:] if frame.function.library == frames[index].function.library]
        loops = tuple(dict.fromkeys(loop for function, offset in users for loop in function.loops_around(offset)))
        in_forward = any(frame.function.name == "forward" for frame in users)
        return Site(kind, frames[index].place, call, loops, in_forward, shown, contact)


def _at_work(stack: Stack, frames: list[_Frame]) -> tuple[list[_Frame], str | None]:
    """The frames as they were when the sample fell due, and the built-in that the innermost was calling.

    A thread is seen where it next lets go of the GIL, which can be just after the place where its time went.
    """
    function, offset = frames[0]
    if is_garbage_collection(function, None):
        return frames, None
    is_entering = function.is_entered_at(offset) and len(frames) > 1
    if is_entering:
        frames = frames[1:]
        function, offset = frames[0]
    if function.library in UNDER_A_DATASET:
        return frames, None
    call = None if is_entering else function.native_call(offset, stack.module)
    lets_go = is_entering or call in _INSTANT or kind_of_call([], call, stack.module) == "tensor"
    has_just_arrived = function.is_end_of_loop(offset) or (stack.is_late and lets_go)
    if has_just_arrived and (search := function.search_before(offset)) is not None:
        return [_Frame(function, search), *frames[1:]], _SEARCH
    return frames, call


def places_of(stack: Stack) -> list[Place]:
    return [Function(code).place(offset) for code, offset in zip(stack.codes, stack.offsets, strict=True)]


def _blamed(frames: Sequence[_Frame], home: tuple[str, ...]) -> int | None:
    """Inside a fetch, a line of a library's dataset says more than the user's `for` line around it."""
    files = [frame.function.file for frame in frames]
    fetches = (function.name in _FETCHES and function.library in FOUNDATIONS for function, _ in frames)
    fetch = next(compress(count(), fetches), 0)
    inside = users_frame(files[:fetch], home, UNDER_A_DATASET)
    return users_frame(files, home) if inside is None else inside


def _collection_asked_for(frames: Sequence[_Frame], index: int | None) -> str | None:
    if index is None:
        return None
    function, offset = frames[index]
    return "gc.collect" if (function.native_call(offset, "") or "").endswith("collect") else None


def _readable(native_call: str | None) -> str | None:
    """An operator or an unknown function has no name that would tell the reader anything."""
    return native_call if native_call and native_call.rpartition(".")[2].isidentifier() else None


def _is_plumbing(function: Function) -> bool:
    """Such frames only pass a call on. Decorators' wrappers are among them."""
    is_wrapper = function.name in _PLUMBING or "<locals>" in function.qualified_name
    is_loader = function.library == "torch" and function.file.endswith(("dataloader.py", "fetch.py"))
    return function.library == PROFILER or is_wrapper or is_loader


def _name_of_call(below: Sequence[Function]) -> str | None:
    called = next((function for function in below if not _is_plumbing(function)), None)
    return None if called is None else _public_name(called)


def _public_name(function: Function) -> str:
    """Such as `copy.deepcopy` or `torchmetrics.MetricCollection.forward`."""
    library = function.library
    if library == PYTHON:
        path = PurePath(function.file.strip("<>").removeprefix("frozen "))
        library = path.stem if path.parent.name.lower().startswith(("python", "lib")) else path.parent.name or path.stem
    return f"{library}.{function.qualified_name}"


def _shown(frames: Sequence[_Frame], home: tuple[str, ...]) -> Iterator[Place]:
    """Each line of the user's, the call that enters each library, and the innermost function."""
    previous: str | None = None
    kept = [one for one in frames if _is_users(one.function, home) or not _is_plumbing(one.function)]
    # A script or a notebook's cell is run by code that is of no interest.
    scripts = [
        index for index, one in enumerate(kept) if (one.function.library, one.function.name) == (None, "<module>")
    ]
    kept = kept[max(scripts, default=0) :]
    first = next((index for index, one in enumerate(kept) if one.function.library not in (PYTHON, *LIGHTNING)), None)
    if first is None:
        yield Place("", 0, "Lightning" if any(one.function.library in LIGHTNING for one in kept) else "Python")
        return
    for frame in kept[first:]:
        function = frame.function
        if _is_users(function, home):
            yield frame.place
        elif function.library != previous or frame is kept[-1]:
            yield Place(function.file, function.code.co_firstlineno, _public_name(function))
        previous = function.library


def _is_users(function: Function, home: tuple[str, ...]) -> bool:
    return function.library is None or function.file.startswith(home)
