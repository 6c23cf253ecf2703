"""Gives every trial the same random numbers."""

import random
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from lightning_prof.hooks import commands as hooks
from lightning_prof.hooks.installer import bound, calling, install_for_good, on_import


def seed_on_import() -> None:
    """A script that sets a seed of its own does so later, and wins."""
    random.seed(0)
    on_import("numpy.random", lambda module: module.seed(0))
    on_import("torch", lambda torch: torch.manual_seed(0))


def pin_loaders() -> None:
    """Make what a loader draws independent of which process draws it, and of when.

    Workers have their own seeds, and start a sampler earlier than the main process would. If two loaders train the same
    once that is taken away, it was their only difference.
    """
    install_for_good(bound(hooks.LOADER_PASS, calling(_start_pass)))
    install_for_good(bound(hooks.LOADER_INDICES, calling(_draw_indices)))
    install_for_good(bound(hooks.LOADER_FETCH, calling(_fetch)))


@contextmanager
def _seeded(key: object, generator: Any = None) -> Iterator[None]:
    import numpy as np
    import torch

    from lightning_prof.tensors.randomness import random_state_kept

    seed = zlib.crc32(repr(key).encode())
    with random_state_kept():
        random.seed(seed)
        np.random.seed(seed)
        for source in filter(None, (torch.default_generator, generator)):
            source.manual_seed(seed)
        yield


def _start_pass(iterate: Callable[[Any], Any], loader: Any) -> Any:
    with _seeded("start"):
        return iterate(loader)


def _draw_indices(draw: Callable[[Any], Any], iterator: Any) -> Any:
    state = vars(iterator)
    if state.get("pinned_pass") is not iterator._sampler_iter:  # persistent workers keep one iterator for every pass
        state.update(pinned_pass=iterator._sampler_iter, draws=count())
    sampler = getattr(iterator._index_sampler, "sampler", iterator._index_sampler)
    with _seeded(next(state["draws"]), getattr(sampler, "generator", None)):
        return draw(iterator)


def _fetch(fetch: Callable[[Any, Any], Any], fetcher: Any, indices: Any) -> Any:
    is_stream = hasattr(fetcher, "dataset_iter")
    with _seeded(next(vars(fetcher).setdefault("fetches", count())) if is_stream else indices):
        return fetch(fetcher, indices)
