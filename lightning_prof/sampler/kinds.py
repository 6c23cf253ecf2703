"""Tells what kind of work a stack is doing, and above all whether that is the model's own arithmetic."""

import re
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

from lightning_prof._origins import FOUNDATIONS, LIGHTNING
from lightning_prof.sampler.bytecode import Function

# `layer` is a layer, a matrix product, backward or the optimizer, and `tensor` is any other operation on tensors.
Kind = Literal["layer", "tensor", "python", "garbage", "import", "compile", "anomaly", "collective", "worker"]
# What a call may do to a GPU: wait for it, copy to it, or either or neither, since it has no name to tell by.
Contact = Literal["sync", "copy", "unknown"]
# Under activation checkpointing, or in code that was given to `torch.compile`: in one of its graphs, or outside them.
Region = Literal["checkpointed", "graph", "uncompiled"]

_RUNS_A_SEGMENT = ("checkpoint", "recompute_fn", "backward")
# Dynamo's wrapper, by its qualified name or, before Python 3.11, by its own.
ENTERS_COMPILED_CODE = ("_TorchDynamoContext.__call__.<locals>", "compile_wrapper")
_RUNS_A_GRAPH = re.compile(
    r"^<eval_with_key>|torch/fx/graph_module|torch/_inductor/(output_code|codecache|cudagraph_trees)"
)
_SYNCS = ("item", "cpu", "tolist", "synchronize", "float", "int", "bool", "__format__", "__repr__", "__contains__")
_COPIES = ("to", "cuda", "copy_", "type_as", "tensor", "as_tensor")
# Each is searched for in `path:function`. Dynamo's guards are not here, since they also run at each compiled call.
_KIND_OF_FRAME: dict[Kind, str] = {
    "compile": r"torch/_dynamo/(convert_frame\.py:_compile$|symbolic_convert|output_graph)|torch/_inductor/compile_fx",
    "import": r"^<frozen importlib",
    "anomaly": r"torch/fx/traceback",
    "collective": r"torch/distributed/(distributed_c10d|c10d_logger|rendezvous)",
}
_NOT_ARITHMETIC = re.compile(
    r"torchmetrics/|/copy\.py|logger_connector/"
    r"|torch/(serialization|storage|_tensor_str|hub|cuda/memory|onnx/|utils/(tensorboard|data)/)"
)
_MODEL = re.compile(
    r"torch/(autograd/|optim/|amp/|nn/(utils|parallel)/|_dynamo/|_inductor/|_functorch/|_ops\.py|cuda/graphs)"
)
# A backward pass calls these for a Function of the user's, or to compute a layer again.
_BACKWARDS_OWN = re.compile(r"torch.(autograd.function|utils.checkpoint|_functorch|_dynamo|distributed)")
_PRODUCTS = re.compile(r"@|(.*\.)?(matmul|\w*mm_?|einsum|tensordot|\w*linear|conv\w*\dd|\w*attention\w*)")
_CONVERSIONS = ("tensor", "as_tensor", "from_numpy", "Tensor", "FloatTensor", "LongTensor", "item", "tolist", "numpy")


@lru_cache(4096)
def kind_of_frame(file: str, function: str) -> Kind | None:
    """The kind of all that happens below a frame, if the frame decides that."""
    path = file.replace("\\", "/")
    for kind, pattern in _KIND_OF_FRAME.items():
        if re.search(pattern, f"{path}:{function}"):
            return kind
    return None


def runs_in_a_gradient_hook(callers: Sequence[Function]) -> bool:
    """Whether a backward pass has called the first of these functions, and not as a part of the model's arithmetic."""
    for position, function in enumerate(callers):
        if function.name == "_engine_run_backward":
            return position > 0 and not any(_BACKWARDS_OWN.search(inner.file) for inner in callers[:position])
    return False


def region_of(functions: Sequence[Function]) -> Region | None:
    """The innermost region around a stack, whose `functions` come innermost first."""
    is_in_a_graph = False
    for function in functions:
        if function.name == "_engine_run_backward":
            return None
        if function.library != "torch":
            continue
        path = function.file.replace("\\", "/")
        if path.endswith("utils/checkpoint.py") and function.name in _RUNS_A_SEGMENT:
            return "checkpointed"
        if path.endswith("_dynamo/eval_frame.py") and function.qualified_name.startswith(ENTERS_COMPILED_CODE):
            return "graph" if is_in_a_graph else "uncompiled"
        is_in_a_graph |= _RUNS_A_GRAPH.search(path) is not None
    return None


def contact_of_call(below: Sequence[Function], native_call: str | None) -> Contact | None:
    """What a line's call may do to a GPU. Whether it does wait is seen from the thread's state.

    The arguments are those of `kind_of_call`.
    """
    names = [function.name for function in below if function.library == "torch"]
    if native_call is not None and native_call not in (".float", ".int", ".bool"):  # these only change a type
        names.append(native_call.rpartition(".")[2])
    if any(name in _SYNCS for name in names):
        return "sync"
    if any(name in _COPIES for name in names):
        return "copy"
    # Lightning reads logged values, and only a call of a known sync has a name in its frames.
    if native_call is None and (not below or below[-1].library in LIGHTNING):
        return "unknown"
    if any(function.library == "torchmetrics" for function in below):  # its checks read the values
        return "unknown"
    return None


def may_call_a_sync(function: Function) -> bool:
    """Its names say so at once, while its bytecode takes milliseconds to read."""
    return any(name in _SYNCS for name in function.code.co_names)


def kind_of_call(below: Sequence[Function], native_call: str | None, module: str) -> Kind:
    """The kind of work that a line's call does.

    `below` holds the frames under the line, outermost first. The other two arguments are the innermost frame's.
    """
    if not below:
        return _kind_of_native_call(native_call)
    paths = [function.file.replace("\\", "/") for function in below]
    if below[-1].name == "_conv_forward":  # a perceptual loss is a network, even where torchmetrics runs it
        return "layer"
    if any(map(_NOT_ARITHMETIC.search, paths)):
        return "python"
    if any(function.name == "_call_impl" for function in below) or any(map(_MODEL.search, paths)):
        return "layer"
    innermost = below[-1]
    if innermost.library == "torch":
        if paths[-1].endswith("nn/modules/module.py"):  # a module's bookkeeping
            return "python"
        if innermost.name == "__iter__":  # a Python loop over a tensor begins by making an object of each row
            return "python"
        return "layer" if _PRODUCTS.fullmatch(innermost.name) else "tensor"
    # An operator in a library such as SciPy is NumPy's, and in one such as kornia it is torch's.
    uses_torch = innermost.library == "einops" or "torch" in getattr(sys.modules.get(module), "__dict__", ())
    if uses_torch and innermost.library not in FOUNDATIONS:
        return _kind_of_native_call(native_call)
    return "python"


def _kind_of_native_call(call: str | None) -> Kind:
    if call is None:
        return "python"
    module, _, name = call.rpartition(".")
    if name in _CONVERSIONS:
        return "python"
    if module and module.partition(".")[0] != "torch":
        return "python"
    if _PRODUCTS.fullmatch(call):
        return "layer"
    if module:  # one of torch's
        return "tensor"
    if not name.isidentifier():  # an operator or an unknown function is given the benefit of the doubt
        return "tensor"
    tensor_class = getattr(sys.modules.get("torch"), "Tensor", None)
    if call.startswith(".") and hasattr(tensor_class, name):
        return "tensor"
    return "python"
