"""What kind of operator each one is, worked out once: a trace asks tens of thousands of times."""

from functools import cache
from typing import Any, NamedTuple

import torch

aten = torch.ops.aten

_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "_local_scalar_dense", "sym_", "is_")


class Traits(NamedTuple):
    name: str
    is_view: bool
    reshapes_in_place: bool
    returns_a_value: bool  # a Python number, read from a tensor
    has_dynamic_shape: bool
    written: tuple[tuple[int, str], ...]  # the position and name of each argument that it writes to
    only_overwrites_lists: bool
    launches_kernel: bool
    reads_inputs: bool
    causal_position: int | None


@cache
def traits(operator: Any) -> Traits:
    name, schema = operator.name().removeprefix("aten::"), operator._schema
    arguments = list(enumerate(schema.arguments))
    return Traits(
        name=name,
        is_view=operator.is_view and operator is not aten.lift_fresh.default,
        reshapes_in_place=torch.Tag.inplace_view in operator.tags,
        returns_a_value=torch.Tag.data_dependent_output in operator.tags,
        has_dynamic_shape=torch.Tag.dynamic_output_shape in operator.tags,
        written=tuple((at, each.name) for at, each in arguments if each.alias_info and each.alias_info.is_write),
        only_overwrites_lists=not schema.returns and name.startswith(("_foreach_", "_fused_")),
        launches_kernel=not operator.is_view and not name.startswith(_NO_KERNEL),
        reads_inputs=not name.endswith(("_like", "new_zeros", "fill_.Scalar", "zero_")),
        causal_position=next((at for at, each in arguments if each.name == "is_causal"), None),
    )
