"""Hooks on the few calls to torch that every training loop makes."""

import io
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.compiler import is_dynamo_compiling

from lightning_prof._patches import around, between
from lightning_prof._phases import GRAPH_REPLAY
from lightning_prof.hooks.dynamo import outside_dynamo
from lightning_prof.hooks.events import close_all_shortcuts, or_shortcut, phase_hook, send, takes_marks
from lightning_prof.hooks.gradient_mode import BLOCK_HOOKS, GRADIENTS_SET
from lightning_prof.hooks.installer import Hook, bound, hooks_on, registering, wrapping, wrapping_in_subclasses
from lightning_prof.recording.marks import Mark, automatic_phase, this_thread

_Function = Callable[..., Any]
_Arguments = tuple[Any, ...]
_CLOSURE = automatic_phase("gradient/forward")
_CHECKPOINT = automatic_phase("checkpoint")


def sending(event: str, function: _Function) -> _Function:
    """Send the call's first argument before it, and its result and error after it."""
    begins, ended = f"{event}_begins", f"{event}_ended"

    @outside_dynamo
    def before(args: _Arguments, kwargs: dict[str, Any]) -> None:
        send(begins, args[0] if args else kwargs.get("tensors"))

    @outside_dynamo
    def after(token: None, result: Any, error: BaseException | None) -> None:
        send(ended, result, error)

    return around(function, before, after)


def _sending_compilations(function: _Function) -> _Function:
    return between(close_all_shortcuts)(sending("compile", function))


def sending_new_optimizers(initialize: _Function) -> _Function:
    @outside_dynamo
    def after(optimizer: Any, result: None, error: BaseException | None) -> None:
        if error is None:
            send("optimizer_made", optimizer)

    return around(initialize, lambda args, kwargs: args[0], after)


def sending_updates(position: int, step: _Function) -> _Function:
    """For a method that makes an update, and has the optimizer at that position of its arguments."""

    @outside_dynamo
    def before(args: _Arguments, kwargs: dict[str, Any]) -> None:
        send("update_begins", args[position] if len(args) > position else kwargs.get("optimizer"), False)

    @outside_dynamo
    def after(token: None, result: Any, error: BaseException | None) -> None:
        send("update_ended", result, error)

    return around(step, before, after)


def _before_update(optimizer: Any, args: _Arguments, kwargs: dict[str, Any]) -> Any:
    recorder = None if is_dynamo_compiling() else this_thread.recorder
    send_directly = None if recorder is None else recorder.send_directly
    if send_directly is None or len(args) > 1 or kwargs:
        return _send_update_begins(optimizer, args, kwargs)
    send_directly("update_begins", optimizer, False)
    return None


def _after_update(optimizer: Any, args: _Arguments, kwargs: dict[str, Any]) -> None:
    recorder = None if is_dynamo_compiling() else this_thread.recorder
    send_directly = None if recorder is None else recorder.send_directly
    if send_directly is None:
        _send_update_ended()
    else:
        send_directly("update_ended", None, None)


@outside_dynamo
def _send_update_begins(optimizer: Any, args: _Arguments, kwargs: dict[str, Any]) -> Any:
    """A closure, as for LBFGS, runs forward and backward inside the update, so it gets a phase of its own."""
    has_positional_closure = len(args) > 1 and callable(args[1])
    has_named_closure = callable(kwargs.get("closure"))
    send("update_begins", optimizer, has_positional_closure or has_named_closure)
    if has_named_closure and takes_marks():
        return args, {**kwargs, "closure": _CLOSURE(kwargs["closure"])}
    if has_positional_closure and takes_marks():
        return (args[0], _CLOSURE(args[1]), *args[2:]), kwargs
    return None


@outside_dynamo
def _send_update_ended() -> None:
    send("update_ended", None, None)


def _as_checkpoint(save: _Function) -> _Function:
    @outside_dynamo
    def before(args: _Arguments, kwargs: dict[str, Any]) -> Mark | None:
        file = args[1] if len(args) > 1 else kwargs.get("f")
        # Pickling a tensor saves it to a buffer, and that is no checkpoint.
        if issubclass(type(file), io.BytesIO) or not takes_marks():
            return None
        send("saving", args[0] if args else kwargs.get("obj"))
        _CHECKPOINT.__enter__()
        return _CHECKPOINT

    @outside_dynamo
    def after(mark: Mark | None, result: None, error: BaseException | None) -> None:
        if mark is not None:
            mark.__exit__(None, error, None)

    return around(save, before, after)


COMPILATIONS = hooks_on(
    "torch._dynamo:optimize",
    "torch.export:export",
    reports="a call of `torch.compile` or an export, to which the hooks on all modules give way",
    lost="compiling may fail",
)
INFERENCE_HOOKS = (*BLOCK_HOOKS, *bound(COMPILATIONS, wrapping(_sending_compilations)))

LOOP_HOOKS = (
    Hook(
        "torch.utils.data:DataLoader.__iter__",
        wrapping(partial(sending, "iter")),
        "a pass over a loader",
        "epochs and the loader's settings are unknown",
    ),
    Hook(
        "torch.utils.data.dataloader:_BaseDataLoaderIter.__next__",
        wrapping(or_shortcut("fetch", partial(sending, "fetch"))),
        "a fetch, and its batch",
        "loading counts as forward, and samples are not counted",
    ),
    Hook(
        "torch.autograd:backward",
        wrapping(or_shortcut("backward", partial(sending, "backward"))),
        "a backward pass",
        "backward counts as forward",
    ),
    Hook(
        "torch.optim:Optimizer.__init__",
        wrapping(sending_new_optimizers),
        "a new optimizer",
        "an unmodified script is recorded only from its first backward pass",
    ),
    Hook(
        "torch.optim.optimizer:register_optimizer_step_pre_hook",
        registering(_before_update),
        "an update",
        "updates are neither timed nor counted",
    ),
    Hook(
        "torch.optim.optimizer:register_optimizer_step_post_hook",
        registering(_after_update),
        "the end of an update",
        "what follows an update counts as part of it",
    ),
    Hook(
        "torch.amp:GradScaler.step",
        wrapping(partial(sending_updates, 1)),
        "an update that the scaler may skip",
        "a skipped update is not counted",
    ),
    phase_hook("torch.optim.lr_scheduler:LRScheduler.step", "gradient/scheduler", wrapping_in_subclasses),
    Hook(
        "torch.cuda:CUDAGraph.capture_begin",
        wrapping(partial(sending, "capture")),
        "which CUDA graph is captured",
        "the replays of a captured step are not counted",
    ),
    Hook(
        "torch.cuda:CUDAGraph.replay",
        wrapping(partial(sending, "replay")),
        f"a captured step, as the phase `{GRAPH_REPLAY}`",
        "the replays of a captured step are not counted",
    ),
    Hook("torch:save", wrapping(_as_checkpoint), "the phase `checkpoint`", "its time may go to another phase"),
    phase_hook("torch.optim:Optimizer.zero_grad", "gradient/zero_grad"),
    phase_hook("torch.nn.utils:clip_grad_norm_", "gradient/clip"),
    phase_hook("torch.nn.utils:clip_grad_value_", "gradient/clip"),
    phase_hook("torch.nn.utils:get_total_norm", "gradient/clip"),
    phase_hook("torch.nn.utils:clip_grads_with_norm_", "gradient/clip"),
    # These are the parts of `clip_grad_norm_`, for a script that imported it by name before the run.
    phase_hook("torch.nn.utils.clip_grad:_get_total_norm", "gradient/clip"),
    phase_hook("torch.nn.utils.clip_grad:_clip_grads_with_norm_", "gradient/clip"),
    phase_hook("torch.amp:GradScaler.unscale_", "gradient/scaler"),
    phase_hook("torch.amp:GradScaler.update", "gradient/scaler"),
    GRADIENTS_SET,
)

OTHER_PROFILER_STARTS = hooks_on(
    "torch.autograd.profiler:_prepare_profiler",
    "torch.autograd.profiler:_enable_profiler",
    "torch.autograd.profiler_legacy:_enable_profiler_legacy",
    reports="that another torch profiler is about to start, so that ours can end first",
    lost="a second torch profiler may crash the process",
)
RANGE_BEGINS = hooks_on(
    "torch.autograd.profiler:record_function.__enter__",
    reports="a range of the program's, which is kept out of the record",
    lost="a torch profiler that starts inside such a range may crash the process",
)
UPDATE_BEGINS = hooks_on(
    "torch.optim.optimizer:register_optimizer_step_pre_hook",
    reports="which weights an update has",
    lost="gradients that no update takes are not found",
)
CHECKPOINTED_CALL = hooks_on(
    "torch.utils.checkpoint:_get_autocast_kwargs",  # `checkpoint` itself is imported by name, and both forms call this
    reports="a call under activation checkpointing",
    lost="needless checkpointing is not found",
)
LAYER_CALL = hooks_on(
    "torch.nn:Module._call_impl", reports="each layer's call, with `layers=True`", lost="no layer is measured"
)
