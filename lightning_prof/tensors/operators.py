"""What kind of operator each one is, worked out once: a trace asks tens of thousands of times."""

from functools import cache
from typing import Any

import torch

from lightning_prof.tensors.storages import tensors_in

_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "_local_scalar_dense", "sym_", "is_")


class Traits:
    """What an operator's schema, tags and name say of it."""

    def __init__(self, operator: Any) -> None:
        self.name: str = operator.name().removeprefix("aten::")
        self.is_view = operator.is_view and operator is not torch.ops.aten.lift_fresh.default
        self.reshapes_in_place = torch.Tag.inplace_view in operator.tags
        self.returns_a_value = torch.Tag.data_dependent_output in operator.tags  # a Python number, read from a tensor
        self.has_dynamic_shape = torch.Tag.dynamic_output_shape in operator.tags
        self.only_overwrites_lists = not operator._schema.returns and self.name.startswith(("_foreach_", "_fused_"))
        self.launches_kernel = not operator.is_view and not self.name.startswith(_NO_KERNEL)
        self.reads_inputs = not self.name.endswith(("_like", "new_zeros", "fill_.Scalar", "zero_"))
        self.writes_to: list[tuple[int, str]] = []  # the position and name of each such argument
        self.causal_position: int | None = None
        for position, argument in enumerate(operator._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                self.writes_to.append((position, argument.name))
            if argument.name == "is_causal":
                self.causal_position = position

    def written(self, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
        """The tensors that one call writes to."""
        values = []
        for position, name in self.writes_to:
            values.append(args[position] if position < len(args) else kwargs.get(name))
        return tensors_in(values)


traits = cache(Traits)
