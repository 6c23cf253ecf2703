"""Every hook, by when it is attached. The manual's list is made from this."""

from lightning_prof.hooks.distributed import COLLECTIVE_HOOKS
from lightning_prof.hooks.environments import ENVIRONMENT_HOOKS
from lightning_prof.hooks.huggingface import SAVING_HOOKS
from lightning_prof.hooks.python import WORKER_HOOKS
from lightning_prof.hooks.torch import LOOP_HOOKS

HOOKS = {
    "in a loop with no Trainer": (*LOOP_HOOKS, *SAVING_HOOKS),
    "unless `detect_envs` is off": ENVIRONMENT_HOOKS,
    "with several ranks": COLLECTIVE_HOOKS,
    "unless `sample_stacks` is off": WORKER_HOOKS,
}
