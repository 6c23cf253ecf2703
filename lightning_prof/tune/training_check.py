"""Decides whether what a change does to training stands against recommending it."""

from collections.abc import Sequence
from functools import cached_property

from lightning_prof.report.system import DatasetFacts
from lightning_prof.tune.messages import Measurement
from lightning_prof.tune.result import Outcome, Tried
from lightning_prof.tune.sameness import Sameness, is_finite
from lightning_prof.tune.settings import NUMERIC, is_of_a_loader
from lightning_prof.tune.trials import OutOfTimeError, TrialError, Trials

_BY_CHANCE = {
    True: "That is only because workers draw other random numbers, for augmentations or shuffling: with those held "
    "fixed, training is the same.",
    None: "Whether random numbers explain that could not be checked.",
    False: None,
}


class TrainingCheck:
    """It writes `same_weights` and the `reason` into `tried`."""

    def __init__(self, trials: Trials, probe: Measurement, tried: Tried) -> None:
        self._trials, self._tried = trials, tried
        facts = probe.report.settings
        self._dataset = facts.val_dataset if tried.setting.startswith("val_") else facts.dataset

    def compare(self, references: Sequence[Measurement], runs: Sequence[Measurement]) -> Sameness:
        sameness = Sameness.between(references, runs)
        self._tried.same_weights, self._tried.reason = sameness.weights, sameness.reason
        return sameness

    def objection(self, references: Sequence[Measurement], runs: Sequence[Measurement]) -> Outcome | None:
        sameness, setting = self.compare(references, runs), self._tried.setting
        if is_finite(references[0]) and not all(map(is_finite, runs)):
            self._tried.reason = "The weights become NaN or infinite."
            return "changes_training"
        if is_of_a_loader(setting):
            return self._objection_to_a_loader(sameness)
        if setting == "torch_threads" and sameness.differs and sameness.batches is not False:
            self._add_reason("With other threads, sums are added in another order and round differently.")
            return None
        return "changes_training" if sameness.differs and setting not in NUMERIC else None

    def _objection_to_a_loader(self, sameness: Sameness) -> Outcome | None:
        danger = _danger_of_workers(self._dataset)
        if sameness.differs:
            self._add_reason(_BY_CHANCE[self._is_by_chance])
            if self._is_by_chance:
                return "other_random_numbers"
        elif not (danger and sameness.weights is None and sameness.batches is None):
            return None
        self._add_reason(danger)
        return "changes_training"

    @cached_property
    def _is_by_chance(self) -> bool | None:
        tried = self._tried
        both = (tried.on_top_of, tried.on_top_of | tried.together_with | {tried.setting: tried.value})
        try:
            base, new = (self._trials.run(settings, pins_randomness=True) for settings in both)
        except (TrialError, OutOfTimeError):
            return None
        sameness = Sameness.between([base], [new])
        return bool(sameness.weights if tried.same_weights is False else sameness.batches)

    def _add_reason(self, sentence: str | None) -> None:
        self._tried.reason = " ".join(filter(None, (self._tried.reason, sentence)))


def _danger_of_workers(dataset: DatasetFacts | None) -> str | None:
    if dataset is not None and dataset.changing:
        return f"The dataset reads {dataset.changing[0]}, which changes during the run, and each worker has a copy."
    if dataset is not None and dataset.is_unsplit_stream:
        return "Each worker has a copy of this IterableDataset, and repeats its samples."
    return None
