"""A program's own account of its training, by a clock that shares nothing with the profiler.

A program says which of its library's functions are rollout, gradient or validation, counts its batches, and calls
`finish`. The runner puts this file among the installed packages, so that the profiler does not take it for the user's.
"""

import functools
import hashlib
import json
import sys
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

PARTS = ("rollout", "gradient", "validation", "other")

_seconds = Counter()
_counts = Counter()
_open_parts = []
_last_reading = 0.0


def remedy(name):
    """Whether the program was started with this remedy."""
    return name in sys.argv[1:]


@contextmanager
def part(name):
    """Time a block. The innermost part has the time, except that all that happens in a validation is validation."""
    if name not in PARTS:
        raise ValueError(f"{name!r} is not one of {', '.join(PARTS)}.")
    _read_clock()
    _open_parts.append("validation" if "validation" in _open_parts else name)
    try:
        yield
    finally:
        _read_clock()
        _open_parts.pop()


def time_calls(owner, attribute, name):
    """Make each call of a function, or of a class's or an object's method, a `part`."""
    function = getattr(owner, attribute)

    @functools.wraps(function)
    def timed(*args, **kwargs):
        with part(name):
            return function(*args, **kwargs)

    setattr(owner, attribute, timed)


def count_calls(owner, attribute, samples):
    """Count each call as a training step. `samples` takes the call's arguments, and returns the batch's size."""
    function = getattr(owner, attribute)

    @functools.wraps(function)
    def counted(*args, **kwargs):
        count_step(samples(*args, **kwargs))
        return function(*args, **kwargs)

    setattr(owner, attribute, counted)


def count_step(samples):
    """Count one training batch."""
    _counts["steps"] += 1
    _counts["samples"] += int(samples)


def finish(*modules):
    """Save the account as truth.json, with a hash of the trained weights."""
    weights = hashlib.sha256()
    for module in modules:
        for parameter in module.parameters():
            weights.update(parameter.detach().double().numpy().tobytes())
    seconds = {name: _seconds[name] for name in PARTS}
    account = {"seconds": seconds, "steps": _counts["steps"], "samples": _counts["samples"]}
    Path("truth.json").write_text(json.dumps({**account, "weights": weights.hexdigest()}))


def _read_clock():
    global _last_reading
    now = time.perf_counter()
    if _open_parts:
        _seconds[_open_parts[-1]] += now - _last_reading
    _last_reading = now
