"""Says what an estimate traced, what it took from a formula, and what it left out."""

from collections.abc import Iterator

from lightning_prof._units import size
from lightning_prof.preflight.settings import Setup
from lightning_prof.preflight.sizing.memory import FRAGMENTATION, context_bytes
from lightning_prof.preflight.sizing.speed import FASTEST, SLOWEST
from lightning_prof.preflight.tracing.trace import Trace


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def traced(trace: Trace, setup: Setup) -> Iterator[str]:
    stages = "forward, backward and optimizer" if trace.ran_backward else "forward"
    yield f"Two updates in a real Trainer ({stages}), on tensors with shapes and no values."
    if setup.gradient_checkpointing:
        yield "Gradient checkpointing of each repeated block."


def modelled(trace: Trace, setup: Setup, cuda: bool, extrapolated: bool) -> Iterator[str]:
    if cuda:
        yield "CUDA's choice of attention, dropout, autocast and optimizer kernels, imitated on the CPU."
        context = size(context_bytes(setup.devices))
        yield f"The allowance: {context} of CUDA context, and {FRAGMENTATION:.0%} of the memory that each step reuses."
        yield f"Speed: {SLOWEST:.0%} to {FASTEST:.0%} of what each operator's FLOPs and bytes allow."
    if extrapolated:
        yield "Other batch sizes and changes: from two shallow copies, which predicted the whole model to 0.1%."
    if "mkldnn_rnn_layer" in trace.operators:
        yield "What an LSTM keeps for backward, from the sizes of its gates."
    if setup.quantization != "none":
        yield (
            f"{setup.quantization} linear layers, as bitsandbytes 0.50 allocates them, without double quantization or"
            " outlier columns. The head, embeddings and fused experts stay whole."
        )
    if setup.quantization == "4bit":
        yield "This reads about 20% under figures published with version 0.41, which also kept each layer's input."
    if setup.optimizer and setup.optimizer.endswith("8bit"):
        yield "The 8-bit optimizer's state, as bitsandbytes allocates it."
    if setup.devices > 1 and setup.strategy == "fsdp":
        yield "FSDP: full sharding, with each repeated block wrapped as a unit. Without a wrap policy it takes more."
    elif setup.devices > 1:
        yield "DDP: one more copy of the gradients, for its buckets."
    if trace.guessed_lines:
        yield f"Tensor values read at {_some(trace.guessed_lines)} were guessed: a real run may branch otherwise."


def left_out(trace: Trace, setup: Setup, cuda: bool) -> Iterator[str]:
    yield "Data loading, validation, callbacks, torch.compile, and scratch space inside kernels such as convolutions."
    if not cuda:
        yield "The memory of Python and its libraries: only tensors are counted."
    if cuda and trace.is_recurrent:
        yield "cuDNN's recurrent kernels. These layers were traced as the CPU runs them, so their figures are rough."
    if trace.has_lbfgs:
        yield "LBFGS's history and repeated passes, which depend on the loss: up to 2 x history_size weight copies."
    if not trace.ran_backward:
        yield "Backward and the optimizer: the traced steps made no gradients."
    if setup.devices > 1:
        yield "The time that devices spend exchanging tensors."
    if setup.quantization != "none":
        yield "peft's prepare_model_for_kbit_training, which casts the other layers to fp32; quantized kernels' speed."
    if trace.uncounted:
        yield f"The FLOPs of {_some(sorted(trace.uncounted))}, so the speed reads high."
