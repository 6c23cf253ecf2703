"""Marks each call of a model's modules in a trace, and makes the report's layers from it."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any
from urllib.parse import quote

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_leaves

from lightning_prof._errors import Guard
from lightning_prof._inert import weights_of
from lightning_prof.analysis.traces.names import LAYER
from lightning_prof.hooks.installer import bound, installed, wrapping
from lightning_prof.hooks.torch import LAYER_CALL
from lightning_prof.recording.autograd_thread import is_in_backward
from lightning_prof.report.captures import Layer
from lightning_prof.tensors.storages import StorageTally

_JOB = "TraceCapture(layers=True)"


class LayerMarks:
    """Wraps the call of `nn.Module` itself, for the length of one window.

    Forward hooks would change the run: they turn off a transformer layer's fused path, follow a model into its copies
    and checkpoints, and are compiled into a graph. Backward needs no mark, since the trace links it to forward.
    """

    def __init__(self, guard: Guard, is_in_step: Callable[[], bool]) -> None:
        # Dynamo notes torch's own method when it is imported, so that must come before the wrapping.
        from torch._dynamo.callback import callback_handler

        self._compiler = callback_handler
        self._guard, self._is_in_step = guard, is_in_step
        self._hooks = ExitStack()
        self._modules: dict[str, nn.Module] = {}
        self._names: dict[int, str] = {}
        self._outputs = StorageTally()
        self._output_bytes: Counter[str] = Counter()

    def follow(self, models: Sequence[nn.Module]) -> None:
        """A script's model may be known only after its first update, so this can be called again."""
        if models and not self._modules:
            self._modules = dict((models[0] if len(models) == 1 else nn.ModuleList(models)).named_modules())
            self._names = {id(module): name for name, module in self._modules.items()}

    def start(self) -> None:
        self._wrap()
        # The compiler never sees the wrapper, so what it compiles is the same inside the window and after it.
        self._compiler.register_start_callback(self._unwrap)
        self._compiler.register_end_callback(self._wrap)

    def stop(self) -> None:
        self._unwrap()
        self._names = {}
        with suppress(ValueError):  # `torch.compiler.reset` has removed them
            self._compiler.remove_start_callback(self._unwrap)
            self._compiler.remove_end_callback(self._wrap)

    def _unwrap(self, *_: object) -> None:
        self._hooks.close()

    def _wrap(self, *_: object) -> None:
        self._hooks.enter_context(installed(bound(LAYER_CALL, wrapping(self._marked)), self._guard))

    def _marked(self, call: Callable[..., Any]) -> Callable[..., Any]:
        from torch._dynamo.eval_frame import skip_code

        enter, leave = torch.compiler.disable(self._enter), torch.compiler.disable(self._leave)

        def marked(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            mark = None if is_dynamo_compiling() else enter(module)
            if mark is None:
                return call(module, *args, **kwargs)
            output = None
            try:
                output = call(module, *args, **kwargs)
                return output
            finally:
                leave(mark, (args, kwargs), output)

        skip_code(marked.__code__)  # it can run between two graphs, where Dynamo would compile it
        return marked

    def _enter(self, module: nn.Module) -> tuple[str, Any] | None:
        name = self._names.get(id(module))
        if name is None or not self._is_in_step():
            return None
        # Unlike `record_function`, this is no operator, so a dispatch mode or `torch.jit.trace` does not meet it.
        return name, torch._C._autograd._record_function_with_args_enter(_range_name(name))

    def _leave(self, mark: tuple[str, Any], inputs: object, output: object) -> None:
        name, handle = mark
        torch._C._autograd._record_function_with_args_exit(handle)
        if not is_in_backward():  # a checkpoint's second forward pass makes nothing new
            self._guard.call(_JOB, self._count_output, name, inputs, output)

    def _count_output(self, name: str, inputs: object, output: object) -> None:
        """A tensor counts for the first module that returns it, and not at all if it shares an input's memory."""
        before = self._outputs.current
        self._outputs.follow_results(None, _tensors(inputs), _tensors(output))
        self._output_bytes[name] += max(self._outputs.current - before, 0)

    def layers(self, own_costs: dict[str, Layer], steps: int) -> list[Layer]:
        """The modules that were called and those that hold them, each with its mean for a step."""
        totals: dict[str, Layer] = {}
        for name, output_bytes in self._output_bytes.items():
            own = own_costs.get(_range_name(name), Layer(name))
            parts = name.split(".") if name else []
            for holder in (".".join(parts[:depth]) for depth in range(len(parts) + 1)):
                layer = totals.setdefault(holder, Layer(holder))
                layer.forward_s += own.forward_s / steps
                layer.backward_s += own.backward_s / steps
                layer.flops += own.flops
                layer.activation_bytes += output_bytes
        for name, layer in totals.items():
            module = self._modules[name]
            layer.type, layer.flops = type(module).__name__, layer.flops / steps
            layer.parameters = sum(weight.numel() for weight in weights_of(module) if not nn.parameter.is_lazy(weight))
            layer.activation_bytes //= steps
        return [totals[name] for name in self._modules if name in totals]


def _range_name(name: str) -> str:
    return LAYER + quote(name)  # torch writes a name into its JSON unescaped


def _tensors(values: object) -> list[Tensor]:
    """Those inside `vmap` or `grad` have no storage to count."""
    tensors = (value for value in tree_leaves(values) if isinstance(value, Tensor))
    return [tensor for tensor in tensors if not torch._C._functorch.is_functorch_wrapped_tensor(tensor)]
