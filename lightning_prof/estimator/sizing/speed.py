"""A range for the speed of training, from each traced operator's FLOPs and bytes."""

import torch

from lightning_prof.estimator.figures import Range
from lightning_prof.estimator.settings import Setup
from lightning_prof.estimator.tracing.operator_log import Kernel
from lightning_prof.estimator.tracing.trace import Trace
from lightning_prof.hardware.device import products_use_tf32
from lightning_prof.hardware.gpus import Gpu

# The share of the roofline that eager training reaches. The same for every model and GPU.
SLOWEST, FASTEST = 0.4, 0.79
_LAUNCH_S = 10e-6  # the host's time to launch one operator, which bounds small models


class NoSpeedError(Exception):
    """The GPU table lacks a figure that the speed needs. The message says which."""


def _peak(kernel: Kernel, gpu: Gpu, precision: str, tf32: bool) -> float:
    """The FLOP/s that the GPU can reach in this kernel."""
    if kernel.dtype == torch.float32:
        # Convolutions use TF32 unless told not to; other products only when told to.
        name = "tf32" if (tf32 or kernel.is_convolution) and gpu.peaks.get("tf32") else "fp32"
    elif kernel.dtype == torch.bfloat16 and precision != "16-mixed":
        name = "bf16"
    elif kernel.dtype in (torch.float16, torch.bfloat16):
        name = "fp16"
    else:
        name = str(kernel.dtype).removeprefix("torch.")
    peak = gpu.peaks.get(name)
    if not peak:
        raise NoSpeedError(f"the table has no {name} peak for {gpu.name}")
    if kernel.is_awkward and name != "fp32":
        return peak / 2
    return peak


def samples_per_second(trace: Trace, setup: Setup, gpu: Gpu) -> Range:
    if gpu.bandwidth_bytes_per_s is None:
        raise NoSpeedError(f"the table has no peak or bandwidth for {gpu.name}")
    updates_per_step = 1 / setup.accumulate_grad_batches
    optimizer_share = updates_per_step
    if setup.strategy == "fsdp":  # each device updates only its own shard
        optimizer_share /= setup.devices
    tf32 = products_use_tf32()
    device_s = 0.0
    for kernel in trace.kernels:
        compute_s = kernel.flops / _peak(kernel, gpu, setup.precision, tf32) if kernel.flops else 0.0
        share = optimizer_share if kernel.in_optimizer else 1
        device_s += share * max(compute_s, kernel.moved_bytes / gpu.bandwidth_bytes_per_s)
    launches = sum(updates_per_step if kernel.in_optimizer else 1 for kernel in trace.kernels)
    roofline_s = max(device_s, max(launches, 1) * _LAUNCH_S)
    return Range(setup.batch_size / (roofline_s / SLOWEST), setup.batch_size / (roofline_s / FASTEST))
