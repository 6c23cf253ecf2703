"""Ends a program's training after a few seconds, and measures its steps with no help from lightning_prof."""

import time

import torch
from torch.profiler import ProfilerActivity

WARMUP_STEPS = 8
TRACED_STEPS = 6


class Timer:
    """Counts the steps after warm-up, until the time is up."""

    def __init__(self, seconds):
        self.seconds = seconds
        self.steps = -WARMUP_STEPS
        self.began = self.step_s = None

    def step_done(self):
        self.steps += 1
        if self.steps == 0:
            torch.accelerator.synchronize()
            self.began = time.perf_counter()
        if self.steps <= 0 or time.perf_counter() - self.began < self.seconds:
            return False
        torch.accelerator.synchronize()
        self.step_s = (time.perf_counter() - self.began) / self.steps
        return True


class Tracer(Timer):
    """Times the steps, and then traces a few more. A trace slows the launches, but not the kernels."""

    def __init__(self, seconds):
        super().__init__(seconds)
        self.profiler = torch.profiler.profile(activities=[ProfilerActivity.CUDA])
        self.traced_steps = 0
        self.busy_s = None

    def step_done(self):
        if self.step_s is None:
            if super().step_done():
                self.profiler.start()
            return False
        self.traced_steps += 1
        if self.traced_steps < TRACED_STEPS:
            return False
        self.profiler.stop()
        self.busy_s = busy_seconds(self.profiler) / TRACED_STEPS
        return True


def busy_seconds(profiler):
    """The time in which any kernel or copy was running."""
    spans = []
    for event in profiler.profiler.kineto_results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA and not event.is_user_annotation():
            spans.append((event.start_ns(), event.end_ns()))
    busy_ns = covered_until = 0
    for start, end in sorted(spans):
        busy_ns += max(end - max(start, covered_until), 0)
        covered_until = max(covered_until, end)
    return busy_ns / 1e9


timer = Timer(seconds=3)


def step_done():
    """A program calls this after each step, and stops once it returns True."""
    return timer.step_done()
