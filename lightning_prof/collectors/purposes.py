"""Tells evaluation from collection by the names of the functions that a call runs in."""

import re
import sys
from collections.abc import Iterable
from functools import lru_cache
from traceback import walk_stack
from types import CodeType

from lightning_prof._origins import FOUNDATIONS, library_of
from lightning_prof.sampler.stacks import read_stack

# The first pattern that fits a function's name, as words with spaces between them, gives the phase.
_PHASE_BY_NAME = {
    r"\b(train\w*|fit|learn)\b": None,
    r"\b(eval|validat|test)\w*|^(val|valid)\b|^estimate loss$": "validation",  # the last is nanoGPT's
    r"\b(rollouts?|collect\w*|play\w*|selfplay|episodes?|trajector\w*)\b": "rollout",
}
_MOST_STACKS = 64


@lru_cache(4096)
def phase_by_name(function: str) -> str | None:
    """`validation`, `rollout`, or None for a name that says neither."""
    words = " ".join(re.findall(r"[A-Z]?[a-z]+", function)).lower()
    for pattern, path in _PHASE_BY_NAME.items():
        if re.search(pattern, words):
            return path
    return None


def _phase_of(code: CodeType) -> str | None:
    """An object that is called goes by the name of its class, as an `Evaluator` does."""
    if code.co_name == "__call__":
        return phase_by_name(getattr(code, "co_qualname", "").removesuffix(".__call__").rpartition(".")[2])
    return phase_by_name(code.co_name)


def _own_codes(codes: Iterable[CodeType]) -> list[CodeType]:
    """Of a stack, innermost first, those inside the script or the training step that are not of torch and the like."""
    own = []
    for code in codes:
        if library_of(code.co_filename) not in FOUNDATIONS:
            if code.co_name in ("<module>", "training_step"):
                break
            own.append(code)
    return own


def _stack() -> list[CodeType]:
    """This thread's, innermost first. `walk_stack` would work out each frame's line."""
    codes = []
    frame = sys._getframe().f_back
    while frame is not None:
        codes.append(frame.f_code)
        frame = frame.f_back
    return codes


class Purposes:
    """Reads the training thread's stack. A function that also holds the training, as `main` does, is no evidence."""

    def __init__(self) -> None:
        self._around_training: list[CodeType] = []  # outermost first
        # By the ids of a stack's codes, which are slow to hash. The codes are kept, so that no others get those ids.
        self._answers: dict[tuple[int, ...], tuple[bool, list[CodeType]]] = {}

    def note_training(self) -> None:
        """Call this where the functions on the stack are known to hold the training."""
        self._around_training = _own_codes(_stack())[::-1]
        self._answers.clear()

    def is_evaluation(self) -> bool:
        """Whether this call runs in any function that is named as an evaluation."""
        stack = _stack()
        key = tuple(map(id, stack))
        answer = self._answers.get(key)
        if answer is None:
            if len(self._answers) >= _MOST_STACKS:
                self._answers.clear()
            answer = self._answers[key] = self._has_an_evaluation(_own_codes(stack)), stack
        return answer[0]

    def waits_in_an_evaluation(self, thread: int) -> bool:
        """Whether the training thread waits for others in such a function, as for a pool that plays its episodes."""
        stack = read_stack(thread)
        return stack.waits_for_thread and self._has_an_evaluation(_own_codes(stack.codes))

    def _has_an_evaluation(self, codes: list[CodeType]) -> bool:
        return any(_phase_of(code) == "validation" for code in self._beside_the_training(codes))

    def _beside_the_training(self, codes: list[CodeType]) -> list[CodeType]:
        """Outermost first, from where the stack parts from the training's.

        A function may be on both stacks further in, as a decorator's wrapper is.
        """
        codes = codes[::-1]
        shared = 0
        for code, training in zip(codes, self._around_training, strict=False):
            if code is not training:
                break
            shared += 1
        return codes[shared:]

    def phase_of_model_calls(self) -> str:
        """The phase for repeated calls of a model that no update follows, one of which is being made."""
        codes = self._beside_the_training(_own_codes(_stack()))
        for code in codes:  # `evaluate` may call `play`, and `collect` may call a policy's `evaluate`
            path = _phase_of(code)
            if path is not None:
                return path
        modules = {frame.f_code: frame.f_globals.get("__name__") for frame, _ in walk_stack(sys._getframe(1))}
        for code in codes:
            name = _name_for_a_mark(code, modules[code])
            if name is not None:
                return f"inference/{name}"
        return "inference"


def _name_for_a_mark(code: CodeType, module: str | None) -> str | None:
    """The function's name as `--mark` takes it; None for one that it cannot reach, such as a lambda."""
    name = getattr(code, "co_qualname", code.co_name)
    if "<" in name:
        return None
    return name if module in ("__main__", "__mp_main__") else f"{module}.{name}"
