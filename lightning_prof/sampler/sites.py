"""Works out what a stack means: the line to blame, what that line calls, and the kind of work."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from lightning_prof._origins import (
    FOUNDATIONS,
    LIGHTNING,
    PROFILER,
    PYTHON,
    UNDER_A_DATASET,
    is_users_file,
    users_frame,
)
from lightning_prof.report.lines import Place
from lightning_prof.sampler.bytecode import Function, function_of
from lightning_prof.sampler.kinds import (
    Contact,
    Kind,
    Region,
    contact_of_call,
    kind_of_call,
    kind_of_frame,
    may_call_a_sync,
    region_of,
    runs_in_a_gradient_hook,
)
from lightning_prof.sampler.stacks import Stack

_INSTANT = (".append", ".add")  # these follow a search, and cannot have held the GIL for long themselves
_SEARCH = "operator.contains"
_MAX_REMEMBERED = 4096
_MAX_FRAMES = 40
_FETCHES = ("_next_data", "fetch", "_fetched")  # a DataLoader's, its workers', and that of `Profile.steps`
_PLUMBING = ("_call_impl", "_wrapped_call_impl", "__enter__", "__exit__")


class Site(NamedTuple):
    """What one stack means."""

    kind: Kind = "python"
    place: Place | None = None
    call: str | None = None
    loops: tuple[Place, ...] = ()  # those of the user's that the line runs in, innermost first
    in_forward: bool = False
    frames: tuple[Place, ...] = ()  # for the flame graph, outermost first
    contact: Contact | None = None
    fetching: Place | None = None  # the user's outermost line inside a fetch, such as that of `__getitem__`
    region: Region | None = None

    def __hash__(self) -> int:
        """To hash each of the frames would be most of the work of a save."""
        return hash((self.kind, self.place, self.call, len(self.frames)))


class _Frame(NamedTuple):
    function: Function
    offset: int

    @property
    def place(self) -> Place:
        return self.function.place(self.offset)


class SiteReader:
    """Turns stacks into sites, and remembers those that it has seen."""

    def __init__(self, user_paths: Callable[[], tuple[str, ...]]) -> None:
        """`user_paths` gives the paths of installed code that counts as the user's."""
        self._user_paths = user_paths
        # By the ids of a stack's code objects, since code is slow to hash. The stack is kept so that they stay alive.
        self._sites: dict[object, tuple[Site, Stack]] = {}

    def read(self, stack: Stack) -> Site:
        user_paths = self._user_paths()
        key = (user_paths, stack.is_late, stack.is_collecting, *map(id, stack.codes), *stack.offsets)
        if key not in self._sites:
            if len(self._sites) >= _MAX_REMEMBERED:
                self._sites = {}
            frames = []
            for code, offset in zip(stack.codes, stack.offsets, strict=False):
                frames.append(_Frame(function_of(code), offset))
            self._sites[key] = self._site(stack, frames, user_paths) if frames else Site(), stack
        return self._sites[key][0]

    def _site(self, stack: Stack, frames: list[_Frame], user_paths: tuple[str, ...]) -> Site:
        """The site of `frames`, which come innermost first."""
        inner, decided_kind = _deciding_frame(frames)
        is_setting_up = decided_kind in ("import", "compile")  # its bytecode is long, and would tell nothing
        native_call = None
        if not is_setting_up:
            frames, native_call = _at_work(stack, frames)
            inner, decided_kind = _deciding_frame(frames)
        index = _blamed(frames[inner:], user_paths)
        if index is not None:
            index += inner
        below = [frame.function for frame in reversed(frames[:index])]

        kind = decided_kind or kind_of_call(below, native_call, stack.module)
        if (
            kind == "tensor"
            and index is not None
            and runs_in_a_gradient_hook([frame.function for frame in frames[index:]])
        ):
            kind = "python"
        call = _name_of_call(below) if below else _readable(native_call)
        # A collection that an import sets off happens once, as the import does.
        if (stack.is_collecting or native_call == "gc.collect") and kind != "import":
            kind = "garbage"
            call = _name_of_collection(frames, index)
        elif stack.waits_for_worker:
            kind = "worker"

        shown = list(_shown(frames[inner:][::-1], user_paths))
        if len(shown) > _MAX_FRAMES:
            del shown[_MAX_FRAMES // 2 : -_MAX_FRAMES // 2]
        if call is not None and (not below or kind == "garbage"):
            shown.append(Place("", 0, call))
        contact = None
        if not is_setting_up:
            contact = contact_of_call(below, native_call or _call_in_a_library(stack, frames[0]))
        region = None if decided_kind else region_of([frame.function for frame in frames])
        if index is None:
            return Site(kind, call=call, frames=tuple(shown), contact=contact, region=region)
        blamed = frames[index]
        users = [frame for frame in frames[index:] if frame.function.library == blamed.function.library]
        in_forward = any(frame.function.name == "forward" for frame in users)
        in_fetch = _inside_a_fetch(frames)
        own = [frame.place for frame in in_fetch if frame.function.library is None]
        if index < len(in_fetch):  # the loop over the batches is no loop of this line's
            users = [frame for frame in users if frame in in_fetch]
        fetching = own[-1] if own else None
        return Site(kind, blamed.place, call, _loops_around(users), in_forward, tuple(shown), contact, fetching, region)


def _deciding_frame(frames: Sequence[_Frame]) -> tuple[int, Kind | None]:
    """The outermost frame that decides the kind of all that is below it, and that kind.

    What a module does as it is imported, or the compiler as it compiles, is the cost of the line that began it.
    """
    for position in reversed(range(len(frames))):
        kind = kind_of_frame(frames[position].function.file, frames[position].function.name)
        if kind is not None:
            return position, kind
    return 0, None


def _call_in_a_library(stack: Stack, frame: _Frame) -> str | None:
    """The method that torch's or Lightning's own code is calling, such as the `.item` in a GradScaler."""
    if frame.function.library not in ("torch", *LIGHTNING) or not may_call_a_sync(frame.function):
        return None
    call = frame.function.native_call(frame.offset, stack.module)
    return call if contact_of_call([], call) == "sync" else None


def _inside_a_fetch(frames: Sequence[_Frame]) -> Sequence[_Frame]:
    """Those that a fetch has called, which are none outside one."""
    for position, (function, _) in enumerate(frames):
        if function.name in _FETCHES and function.library in FOUNDATIONS:
            return frames[:position]
    return []


def _loops_around(frames: Sequence[_Frame]) -> tuple[Place, ...]:
    loops = []
    for function, offset in frames:
        loops += function.loops_around(offset)
    return tuple(dict.fromkeys(loops))


def _at_work(stack: Stack, frames: list[_Frame]) -> tuple[list[_Frame], str | None]:
    """The frames as they were when the sample fell due, and the built-in that the innermost was calling.

    A thread is seen where it next lets go of the GIL, which can be just after the place where its time went.
    """
    function, offset = frames[0]
    is_entering = function.is_entered_at(offset) and len(frames) > 1
    if is_entering:
        frames = frames[1:]
        function, offset = frames[0]
    if stack.is_collecting or function.library in UNDER_A_DATASET:
        return frames, None
    call = None if is_entering else function.native_call(offset, stack.module)
    lets_go = is_entering or call in _INSTANT or kind_of_call([], call, stack.module) == "tensor"
    has_just_arrived = function.is_end_of_loop(offset) or (stack.is_late and lets_go)
    if has_just_arrived:
        search = function.search_before(offset)
        if search is not None:
            return [_Frame(function, search), *frames[1:]], _SEARCH
    return frames, call


def places_of(stack: Stack) -> list[Place]:
    return [function_of(code).place(offset) for code, offset in zip(stack.codes, stack.offsets, strict=True)]


def _blamed(frames: Sequence[_Frame], user_paths: tuple[str, ...]) -> int | None:
    """The index of the frame whose line is blamed."""
    files = [frame.function.file for frame in frames]
    # Inside a fetch, a line of a library's dataset says more than the user's `for` line around it.
    inside = users_frame(files[: len(_inside_a_fetch(frames))], user_paths, UNDER_A_DATASET)
    return users_frame(files, user_paths) if inside is None else inside


def _name_of_collection(frames: Sequence[_Frame], blamed: int | None) -> str:
    """Tells a collection that the blamed line asked for from an automatic one."""
    if blamed is not None:
        function, offset = frames[blamed]
        call = function.native_call(offset, "")
        if call is not None and call.endswith("collect"):
            return "gc.collect"
    return "the garbage collector"


def _readable(native_call: str | None) -> str | None:
    """The call's name; None for an operator or an unknown function, whose name would tell the reader nothing."""
    if native_call and native_call.rpartition(".")[2].isidentifier():
        return native_call
    return None


def _is_plumbing(function: Function) -> bool:
    """Whether the function only passes a call on, as a decorator's wrapper does."""
    is_wrapper = function.name in _PLUMBING or "<locals>" in function.qualified_name
    is_loader = function.library == "torch" and function.file.endswith(("dataloader.py", "fetch.py"))
    return function.library == PROFILER or is_wrapper or is_loader


def _name_of_call(below: Sequence[Function]) -> str | None:
    for function in below:
        if not _is_plumbing(function):
            return _public_name(function)
    return None


def _public_name(function: Function) -> str:
    """The name that a reader knows it by, such as `copy.deepcopy` or `torchmetrics.MetricCollection.forward`."""
    library = function.library
    if library == PYTHON:
        path = PurePath(function.file.strip("<>").removeprefix("frozen "))
        folder = path.parent.name
        is_in_package = folder != "" and not folder.lower().startswith(("python", "lib"))
        library = folder if is_in_package else path.stem
    return f"{library}.{function.qualified_name}"


def _shown(frames: Sequence[_Frame], user_paths: tuple[str, ...]) -> Iterator[Place]:
    """The flame graph's frames: each line of the user's, the call that enters each library, and the innermost."""
    kept: list[_Frame] = []
    for frame in frames:
        function = frame.function
        if is_users_file(function.file, user_paths) or not _is_plumbing(function):
            if function.library is None and function.name == "<module>":
                kept.clear()  # a script or a notebook's cell is run by code that is of no interest
            kept.append(frame)
    first = 0
    while first < len(kept) and kept[first].function.library in (PYTHON, *LIGHTNING):
        first += 1
    if first == len(kept):
        is_lightnings = any(frame.function.library in LIGHTNING for frame in kept)
        yield Place("", 0, "Lightning" if is_lightnings else "Python")
        return
    previous: str | None = None
    for frame in kept[first:]:
        function = frame.function
        if is_users_file(function.file, user_paths):
            yield frame.place
        elif function.library != previous or frame is kept[-1]:
            yield Place(function.file, function.code.co_firstlineno, _public_name(function))
        previous = function.library
