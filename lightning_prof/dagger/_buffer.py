"""The aggregated data set: a ring of preallocated arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lightning_prof._errors import InputError
from lightning_prof.dagger._arrays import map_leaves, stack

Windows = dict[str, Any]  # the fields of a Batch, as arrays


def cut_windows(observations: Sequence[Any], labels: Sequence[Any], taken: Sequence[Any], seq_len: int) -> Windows:
    """One window for each step that has a label.

    A window ends with the first label that was not the action taken: later ones answer states that the oracle's own
    plan would not have reached.
    """
    labelled = [step for step, label in enumerate(labels) if label is not None]
    known = np.asarray([labels[step] for step in labelled])
    actions = np.zeros((len(labels) + 1, *known.shape[1:]), known.dtype)  # the last row is the padding
    actions[labelled] = known
    lengths = np.zeros(len(labels) + 1, np.int64)
    for step in reversed(labelled):
        followed = labels[step] is taken[step] or np.array_equal(labels[step], taken[step])
        lengths[step] = 1 + (lengths[step + 1] if followed else 0)
    starts, offsets = np.asarray(labelled)[:, None], np.arange(seq_len)
    valid = offsets < lengths[starts]
    return {
        "observations": stack([observations[step] for step in labelled]),
        "actions": actions[np.where(valid, starts + offsets, -1)],
        "valid": valid,
    }


class WindowBuffer:
    """Holds the latest `capacity` windows. The first ones added give the arrays their shapes."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._arrays: Windows = {}
        self._size = 0
        self._next = 0

    def __len__(self) -> int:
        return self._size

    def add(self, windows: Windows) -> None:
        if not self._arrays:
            self._arrays = map_leaves(lambda new: np.zeros((self.capacity, *new.shape[1:]), new.dtype), windows)
        count = min(len(windows["valid"]), self.capacity)
        rows = (self._next + np.arange(count)) % self.capacity

        def written(stored: Any, new: Any) -> Any:
            if stored.shape[1:] != new.shape[1:]:
                raise InputError(
                    f"the buffer holds arrays of shape {stored.shape[1:]}, but an episode gave {new.shape[1:]}. "
                    "All levels must have the same observation and action spaces."
                )
            # The first episode may have held only whole numbers, such as an oracle's `0` for a continuous action.
            stored = stored.astype(np.promote_types(stored.dtype, new.dtype), copy=False)
            stored[rows] = new[-count:]
            return stored

        self._arrays = map_leaves(written, self._arrays, windows)
        self._next = (self._next + count) % self.capacity
        self._size = min(self._size + count, self.capacity)

    def sample(self, batch_size: int, rng: np.random.Generator) -> Windows:
        return self._by_age(rng.integers(self._size, size=batch_size))

    def _by_age(self, ages: Any) -> Windows:
        """0 is the oldest window, so that nothing depends on where in the ring it happens to lie."""
        rows = (self._next - self._size + ages) % self.capacity
        return dict(map_leaves(lambda stored: stored[rows], self._arrays))

    def state_dict(self) -> dict[str, Any]:
        return dict(map_leaves(torch.from_numpy, self._by_age(np.arange(self._size))))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._arrays, self._size, self._next = {}, 0, 0
        if state:
            self.add(map_leaves(lambda tensor: tensor.cpu().numpy(), state))
