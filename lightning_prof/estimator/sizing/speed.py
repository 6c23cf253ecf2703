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
    """Says which figure the table lacks."""


def _peak(kernel: Kernel, gpu: Gpu, precision: str, tf32: bool) -> float:
    if kernel.dtype == torch.float32:
        # Convolutions use TF32 unless told not to; other products only when told to.
        name = "tf32" if (tf32 or kernel.is_convolution) and gpu.peaks.get("tf32") else "fp32"
    elif kernel.dtype == torch.bfloat16 and precision != "16-mixed":
        name = "bf16"
    else:
        name = "fp16" if kernel.dtype in (torch.float16, torch.bfloat16) else str(kernel.dtype).removeprefix("torch.")
    if peak := gpu.peaks.get(name):
        return peak / 2 if kernel.is_awkward and name != "fp32" else peak
    raise NoSpeedError(f"the table has no {name} peak for {gpu.name}")


def samples_per_second(trace: Trace, setup: Setup, gpu: Gpu) -> Range:
    if gpu.bandwidth_bytes_per_s is None:
        raise NoSpeedError(f"the table has no peak or bandwidth for {gpu.name}")
    updates = 1 / setup.accumulate_grad_batches / (setup.devices if setup.strategy == "fsdp" else 1)
    tf32 = products_use_tf32()
    device_s = 0.0
    for kernel in trace.kernels:
        compute_s = kernel.flops / _peak(kernel, gpu, setup.precision, tf32) if kernel.flops else 0.0
        share = updates if kernel.in_optimizer else 1
        device_s += share * max(compute_s, kernel.moved_bytes / gpu.bandwidth_bytes_per_s)
    launches = sum(1 / setup.accumulate_grad_batches if kernel.in_optimizer else 1 for kernel in trace.kernels)
    roofline_s = max(device_s, max(launches, 1) * _LAUNCH_S)
    return Range(setup.batch_size / (roofline_s / SLOWEST), setup.batch_size / (roofline_s / FASTEST))
