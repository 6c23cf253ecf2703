"""The facts that only advice needs. They are saved among the report's `internal` keys, and so can change freely."""

from dataclasses import dataclass, fields
from typing import Any

from lightning_prof.report.lines import Place
from lightning_prof.report.schema import Report

_PREFIX = "clues."


@dataclass
class Clues:
    """Each default means that nothing is known."""

    effective_samples: float = 0.0  # as many evenly spaced ones would say as much of the steady time
    element_loops: str = ""  # the loops that go over single elements, each as a line of `FILE:LINE`

    # A call in the dataset that gives the same result for every sample
    repeated_call: str = ""
    repeated_file: str = ""
    repeated_line: int = 0
    repeated_function: str = ""
    repeated_share: float = 0.0  # of the time that the training's batches took

    validation_batch_size: int = 0
    validation_on_training_data: float = 0.0  # the share of its batches that came from the training loader

    # The tensors and arrays of the largest checkpoint that was looked at
    checkpoint_bytes: int = 0
    frozen_bytes: int = 0
    largest_entry: str = ""  # among those that hold neither weights nor an optimizer's state
    largest_entry_bytes: int = 0

    # Padding. Each share is of the batches' positions
    padding_past_the_longest: float = 0.0
    padding_when_grouped: float = 0.0  # what would be left, of the positions then
    fixed_width: int = 0  # where every batch has the same
    mean_length: float = 0.0
    collator: str = ""  # unless it only stacks
    dataset_pads: bool = False
    padding_setting: str = ""
    padding_file: str = ""  # of the user's collator, or of a dataset that pads
    padding_line: int = 0
    padding_function: str = ""
    spread_of_tokens: float = 0.0  # the standard deviation of a batch's tokens, over their mean

    # The layer with the most forward and backward hooks
    hooked_layer: str = ""
    most_hooks: int = 0

    # Activation checkpointing
    segments: int = 0  # in a step
    segment_library: str = ""  # that calls `checkpoint`, unless the user does
    segment_file: str = ""
    segment_line: int = 0
    segment_function: str = ""
    checkpointed_s: float = 0.0  # the host's time in their first forward pass
    recomputed_s: float = 0.0  # and in their second
    recomputed_bytes: int = 0  # an upper bound on their activations, from the record of the operators

    # The host's time in code that was given to torch.compile
    in_graphs_s: float = 0.0
    uncompiled_s: float = 0.0

    needless_all_reduces: float = 0.0  # the share of the steps in which DDP shares gradients that no update follows
    all_reduce_s: float = 0.0  # what one adds to its backward pass

    precision: str = ""  # that the model computes in, which is not always the Trainer's setting
    emulated_types: str = ""  # the 16-bit types that the processor has no instructions for
    fp32_mode: str = ""  # on a GPU: `fp32`, `tf32`, or `tf32 in convolutions`

    # The environment that collects
    env_class: str = ""
    env_library: str = ""
    envs: int = 0  # that one call steps
    worker_cpu_s: float = 0.0  # that child processes use for each such call

    @classmethod
    def of(cls, report: Report) -> "Clues":
        clues = cls()
        for field in fields(cls):
            value = report.internal.get(_PREFIX + field.name)
            if type(value) is int and type(field.default) is float:  # a whole number is read back as an int
                value = float(value)
            if type(value) is type(field.default):
                setattr(clues, field.name, value)
        return clues

    def as_section(self) -> dict[str, Any]:
        """Those that are known, as a collector's section of the report."""
        known = [field.name for field in fields(self) if getattr(self, field.name) != field.default]
        return {"internal": {_PREFIX + name: getattr(self, name) for name in known}}

    def is_element_loop(self, loop: Place) -> bool:
        return f"{loop.file}:{loop.line}" in self.element_loops.splitlines()

    @property
    def repeated_place(self) -> Place:
        return Place(self.repeated_file, self.repeated_line, self.repeated_function)

    @property
    def padding_place(self) -> Place | None:
        return Place(self.padding_file, self.padding_line, self.padding_function) if self.padding_file else None

    @property
    def segment_place(self) -> Place | None:
        return Place(self.segment_file, self.segment_line, self.segment_function) if self.segment_file else None


def effective_samples(report: Report) -> float:
    """The sample size for a line's interval. Late samples stand for more time, and start-up's say nothing of steps."""
    if report.samples is None:
        return 0.0
    samples = Clues.of(report).effective_samples
    return samples if 0 < samples < report.samples.count else report.samples.count
