"""The wrappers that stand between a program's line and the function that it calls.

A warning names the line that called its function, which would be a wrapper's. Python passes over the frames of any file
whose name holds both "importlib" and "_bootstrap", and that is why this file has its name.

The wrappers use no global name, so that they can take another module's globals, or be pickled by value.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

Function = Callable[..., Any]
Before = Callable[[tuple[Any, ...], dict[str, Any]], Any]
After = Callable[[Any, Any, BaseException | None], object]


def inside(function: Function, context: Callable[[], AbstractContextManager[Any] | None]) -> Function:
    """Call `function` inside what `context` returns, if that is not None."""
    no_context = nullcontext  # the only context that Dynamo keeps across a graph break

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with context() or no_context():
            return function(*args, **kwargs)

    return wrapped


def around(function: Function, before: Before, after: After) -> Function:
    """`before` gets the arguments. `after` gets what `before` returned, the result and the error.

    A signal handler can raise anywhere. `after` then gets its error, even if `before` has not returned or `after` has
    been called already.
    """

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        token = None
        try:
            token = before(args, kwargs)
            result = function(*args, **kwargs)
            after(token, result, None)
        except BaseException as error:
            after(token, None, error)
            raise
        return result

    return wrapped


def with_shortcut(function: Function, watched: Function, name: str, thread: Any, is_compiling: Function) -> Function:
    """Call `watched`, which is `function` with its hook, unless the thread's recorder has a cheaper way.

    The open phase may ignore the hook of this `name`, or the recorder may have a `Shortcut` for it. As in `around`, a
    signal handler can raise anywhere.
    """

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        recorder = None if is_compiling() else thread.recorder
        if recorder is None or not args:
            return watched(*args, **kwargs)
        recorder.hooked_calls += 1
        if name in recorder.frame.ignores:
            return function(*args, **kwargs)
        shortcut = recorder.shortcuts.get(name)
        if shortcut is None:
            return watched(*args, **kwargs)
        before, after = shortcut
        try:
            if before is not None and before(args[0]):
                after = None
            result = function(*args, **kwargs)
            if after is not None:
                after(result, None)
        except BaseException as error:
            if after is not None:
                after(None, error)
            raise
        return result

    return wrapped
