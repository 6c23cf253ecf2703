"""Keeps an estimate from leaving anything changed in the process."""

import logging
import os
import random
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from lightning_utilities.core.rank_zero import rank_zero_only

from lightning_prof.tensors.randomness import random_state_kept


def _restore_environment(saved: dict[str, str]) -> None:
    for name in os.environ.keys() - saved.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in saved.items() if os.environ.get(name) != value})


@contextmanager
def variables_set(**variables: str) -> Iterator[None]:
    """After the block, the whole environment is as it was."""
    saved = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        _restore_environment(saved)


@contextmanager
def isolated() -> Iterator[None]:
    """Random states start from a fixed seed, so that an estimate repeats. Warnings and logs of the run are dropped."""
    with (
        random_state_kept(),
        warnings.catch_warnings(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.compiler.set_stance("force_eager"),
        ExitStack() as stack,
    ):
        stack.callback(_restore_environment, dict(os.environ))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(setattr, rank_zero_only, "rank", getattr(rank_zero_only, "rank", 0))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        warnings.simplefilter("ignore")
        if not torch.empty(0).is_cpu:  # the caller may still be inside `torch.device("meta")`
            stack.enter_context(torch.device("cpu"))
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        yield
