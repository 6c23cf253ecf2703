"""Reads what an environment's `step` or `reset` has returned. Nothing on a GPU is read, as that would wait for it."""

import math
from typing import Any

import numpy as np
import torch

_BOOLEANS = (bool, np.bool_)
_BOOLEAN_TYPE, _TRUE_BYTE = np.dtype(bool), 1
_ON_THE_HOST = (np.ndarray, int, np.bool_)
_ARRAYS = (np.ndarray, torch.Tensor)
_FLAGS = slice(2, -1)  # `terminated` and `truncated`, or `dones`, between the reward and the info


def episodes_ended(result: Any) -> int | None:
    """None where the result does not say."""
    flags = result[_FLAGS] if isinstance(result, tuple) else ()
    if not flags:
        return None
    first, last = flags[0], flags[-1]
    if type(first) in _BOOLEANS and type(last) in _BOOLEANS:
        return 1 if first or last else 0
    if type(first) is np.ndarray and type(last) is np.ndarray:
        if first.dtype is last.dtype is _BOOLEAN_TYPE and _TRUE_BYTE not in first.tobytes() + last.tobytes():
            return 0  # as after most steps, where numpy's own functions would take five times as long
        return int(np.count_nonzero(np.logical_or(first, last)))
    for flag in (first, last):
        if not isinstance(flag, _ON_THE_HOST) and not getattr(flag, "is_cpu", False):
            return None
    return int(np.count_nonzero(np.logical_or(np.asarray(first), np.asarray(last))))


def is_truncated(result: Any) -> bool:
    """Whether it is a single environment's, and says so. The result must have flags."""
    flags = result[_FLAGS]
    return len(flags) == 2 and type(flags[1]) in _BOOLEANS and bool(flags[1])


def envs_in_result(result: Any) -> int:
    """There is a flag for each environment."""
    flags = result[_FLAGS] if isinstance(result, tuple) else ()
    return len(flags[0]) if flags and isinstance(flags[0], _ARRAYS) and flags[0].ndim else 1


def elements_observed(result: Any) -> int | None:
    """None unless the observation is one array."""
    observation = result[0] if type(result) is tuple and result else result
    return math.prod(observation.shape) if type(observation) in _ARRAYS else None
