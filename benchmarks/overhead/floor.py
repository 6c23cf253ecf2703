"""Runs a script under the least that any profiler in Python must do to give exact counts and phases.

It appends a clock reading around each of a step's calls and each of an environment's, and counts the episodes. With
`--stacks` a thread also wakes 50 times a second to read the stack. With `--counts-only` it times no phase: it reads the
clock once for each update, and counts the environment's steps and episodes. Nothing is analysed or saved.
"""

import argparse
import functools
import runpy
import sys
import threading
import time
from contextlib import nullcontext

import numpy as np
import torch

STACK_EVERY_S = 0.02
ACTIONS = ("train_dataloader_next", "training_step", "backward", "optimizer_step", "optimizer_zero_grad")
readings = []


def timed(function):
    @functools.wraps(function)
    def wrapped(*args, **kwargs):
        readings.append(time.perf_counter())
        result = function(*args, **kwargs)
        readings.append(time.perf_counter())
        return result

    return wrapped


def counted(step):
    @functools.wraps(step)
    def wrapped(*args, **kwargs):
        result = step(*args, **kwargs)
        readings.append(episodes_ended(*result[2:4]))
        return result

    return wrapped


def timed_and_counted(step):
    @functools.wraps(step)
    def wrapped(*args, **kwargs):
        readings.append(time.perf_counter())
        result = step(*args, **kwargs)
        readings.append(time.perf_counter())
        readings.append(episodes_ended(*result[2:4]))
        return result

    return wrapped


def episodes_ended(terminated, truncated):
    if isinstance(terminated, np.ndarray):
        return terminated.tobytes().count(1) + truncated.tobytes().count(1)  # several times as fast as numpy's own
    return terminated or truncated


def note_update(optimizer, args, kwargs):
    readings.append(time.perf_counter())


class Clock:
    def __enter__(self):
        readings.append(time.perf_counter())

    def __exit__(self, *error):
        readings.append(time.perf_counter())


def watch_trainer():
    from lightning.pytorch.profilers import PassThroughProfiler

    @functools.cache
    def context_of(action):
        return Clock() if action.endswith(ACTIONS) else nullcontext()

    PassThroughProfiler.profile = staticmethod(context_of)


def watch_plain_loop():
    iterator = torch.utils.data.dataloader._BaseDataLoaderIter
    iterator.__next__ = timed(iterator.__next__)
    torch.autograd.backward = timed(torch.autograd.backward)
    torch.optim.Optimizer.zero_grad = timed(torch.optim.Optimizer.zero_grad)
    torch.nn.utils.clip_grad_norm_ = timed(torch.nn.utils.clip_grad_norm_)
    sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook(note_update)
    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(note_update)


def watch_environments(wrap):
    """Only the innermost class of a single environment is wrapped, and only the vector of several."""
    import gymnasium
    from gymnasium.envs.classic_control import CartPoleEnv

    vector_init, single_step = gymnasium.vector.SyncVectorEnv.__init__, CartPoleEnv.step

    def init(*args, **kwargs):
        CartPoleEnv.step = single_step
        vector_init(*args, **kwargs)

    CartPoleEnv.step = wrap(single_step)
    gymnasium.vector.SyncVectorEnv.__init__ = init
    gymnasium.vector.SyncVectorEnv.step = wrap(gymnasium.vector.SyncVectorEnv.step)


def read_stacks(thread):
    while True:
        time.sleep(STACK_EVERY_S)
        frame = sys._current_frames().get(thread)
        while frame is not None:
            readings.append(frame.f_lasti)
            frame = frame.f_back


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stacks", action="store_true")
    parser.add_argument("--counts-only", action="store_true")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script and its arguments")
    arguments = parser.parse_args()
    sys.argv = arguments.command
    if arguments.stacks:
        threading.Thread(target=read_stacks, args=[threading.get_ident()], daemon=True).start()
    if arguments.counts_only:
        sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(note_update)
        watch_environments(counted)
    elif sys.argv[0] == "trainer.py":
        watch_trainer()
    else:
        watch_plain_loop()
        watch_environments(timed_and_counted)
    sys.path.insert(0, ".")
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
