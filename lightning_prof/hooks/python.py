"""Hooks on Python's own library."""

from lightning_prof.hooks.installer import Hook, wrapping
from lightning_prof.sampler.workers import starting_with_a_sampler

WORKER_HOOKS = (
    Hook(
        "multiprocessing.process:BaseProcess.start",
        wrapping(starting_with_a_sampler),
        "a new loader worker, which gets a thread that samples it",
        "no line in a loader's worker is named",
    ),
)
