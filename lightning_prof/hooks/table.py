"""Every hook, by when it is attached. The manual's list is made from this."""

from types import ModuleType

from lightning_prof.hooks import commands, lightning, trackers
from lightning_prof.hooks.distributed import COLLECTIVE_HOOKS
from lightning_prof.hooks.environments import ENVIRONMENT_HOOKS
from lightning_prof.hooks.fastai import FASTAI_HOOKS
from lightning_prof.hooks.huggingface import (
    GENERATION,
    REPORTING_CALLBACKS,
    SAVING_HOOKS,
    TRL_STAGE_BEGINS,
    TRL_STAGE_ENDS,
)
from lightning_prof.hooks.installer import Hook
from lightning_prof.hooks.python import NEW_FIGURE, PROCESS_WAITS, THREAD_WAITS, WORKER_HOOKS
from lightning_prof.hooks.tianshou import TIANSHOU_HOOKS
from lightning_prof.hooks.torch import (
    CHECKPOINTED_CALL,
    INFERENCE_HOOKS,
    LAYER_CALL,
    LOOP_HOOKS,
    OTHER_PROFILER_STARTS,
    RANGE_BEGINS,
    UPDATE_BEGINS,
)


def _all_in(module: ModuleType) -> tuple[Hook, ...]:
    groups = [value for value in vars(module).values() if isinstance(value, tuple)]
    return tuple(hook for group in groups for hook in group if isinstance(hook, Hook))


PLAIN_LOOP_HOOKS = (*LOOP_HOOKS, *FASTAI_HOOKS, *TIANSHOU_HOOKS, *SAVING_HOOKS, *INFERENCE_HOOKS)
# Each of these is attached to a library, for the whole process, by the adapter or the collector that needs it.
PROCESS_HOOKS = {
    "in a loop with no Trainer": (*LOOP_HOOKS, *FASTAI_HOOKS, *TIANSHOU_HOOKS, *SAVING_HOOKS, *REPORTING_CALLBACKS),
    "in every loop": (*INFERENCE_HOOKS, *CHECKPOINTED_CALL, *GENERATION, *TRL_STAGE_BEGINS, *TRL_STAGE_ENDS),
    "unless `detect_envs` is off": (*ENVIRONMENT_HOOKS, *THREAD_WAITS, *PROCESS_WAITS),
    "with several ranks": COLLECTIVE_HOOKS,
    "unless `sample_stacks` is off": WORKER_HOOKS,
    "by `MemoryAudit`": NEW_FIGURE,
    "while one of the profiler's parts uses torch's profiler": (*OTHER_PROFILER_STARTS, *LAYER_CALL),
    "in the step whose operators are recorded": RANGE_BEGINS,
    "from that step until all its weights have been updated": UPDATE_BEGINS,
}
OBJECT_HOOKS = (*_all_in(lightning), *_all_in(trackers))
COMMAND_HOOKS = _all_in(commands)
