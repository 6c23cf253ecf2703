"""A hook on where Tianshou's updates begin. That on its collector is with the environments'.

Its off-policy trainer checks the whole replay buffer after each collection, which may be one step long. In any other
loop, what follows so short a rollout is taken for the update's own work.
"""

from functools import partial

from lightning_prof._patches import between
from lightning_prof.hooks.dynamo import outside_dynamo
from lightning_prof.hooks.events import send
from lightning_prof.hooks.installer import Hook, wrapping

TIANSHOU_HOOKS = (
    Hook(
        "tianshou.algorithm.algorithm_base:Algorithm._update",
        wrapping(between(outside_dynamo(partial(send, "drawing_a_batch")))),
        "that an update's batch is about to be drawn",
        "the trainer's work between two updates counts as forward",
    ),
)
