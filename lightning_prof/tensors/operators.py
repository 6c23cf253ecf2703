"""What kind of operator each one is, worked out once: a trace asks tens of thousands of times."""

from functools import cache
from typing import Any

import torch

from lightning_prof.tensors.storages import tensors_in

_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "_local_scalar_dense", "sym_", "is_")


class Traits:
    def __init__(self, operator: Any) -> None:
        arguments = list(enumerate(operator._schema.arguments))
        self.name: str = operator.name().removeprefix("aten::")
        self.is_view = operator.is_view and operator is not torch.ops.aten.lift_fresh.default
        self.reshapes_in_place = torch.Tag.inplace_view in operator.tags
        self.returns_a_value = torch.Tag.data_dependent_output in operator.tags  # a Python number, read from a tensor
        self.has_dynamic_shape = torch.Tag.dynamic_output_shape in operator.tags
        self.writes_to = [(at, each.name) for at, each in arguments if each.alias_info and each.alias_info.is_write]
        self.only_overwrites_lists = not operator._schema.returns and self.name.startswith(("_foreach_", "_fused_"))
        self.launches_kernel = not operator.is_view and not self.name.startswith(_NO_KERNEL)
        self.reads_inputs = not self.name.endswith(("_like", "new_zeros", "fill_.Scalar", "zero_"))
        self.causal_position = next((at for at, each in arguments if each.name == "is_causal"), None)

    def written(self, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
        """The tensors that one call writes to."""
        return tensors_in(args[at] if at < len(args) else kwargs.get(name) for at, name in self.writes_to)


traits = cache(Traits)
