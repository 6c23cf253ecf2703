"""The Lightning `Profiler` that stands in `trainer.profiler` for one run, and enters a context for each action."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from lightning.pytorch.profilers import Profiler
from torch.compiler import is_dynamo_compiling

Context = AbstractContextManager[Any]


class ActionProfiler(Profiler):
    """Takes the place of Lightning's profiler that does nothing."""

    def __init__(self, driver: Any, replaced: Any, classify: Callable[[str], Context]) -> None:
        self._take_attributes_of(replaced)
        self.driver = driver
        self.replaced = replaced
        self.contexts: dict[str, Context] = {}  # `classify` fills it with the answers that will not change
        self._classify = classify

    def _take_attributes_of(self, replaced: Any) -> None:
        super().__init__(replaced.dirpath, replaced.filename)

    def profile(self, action_name: str) -> Context:  # type: ignore[override]
        if is_dynamo_compiling():
            return self.replaced.profile(action_name)  # type: ignore[no-any-return]
        return self.contexts.get(action_name) or self._classify(action_name)

    def start(self, action_name: str) -> None:
        if not is_dynamo_compiling():
            (self.contexts.get(action_name) or self._classify(action_name)).__enter__()

    def stop(self, action_name: str) -> None:
        if not is_dynamo_compiling():
            (self.contexts.get(action_name) or self._classify(action_name)).__exit__(*sys.exc_info())

    def setup(self, *args: Any, **kwargs: Any) -> None:
        self.replaced.setup(*args, **kwargs)

    def summary(self) -> str:
        return str(self.replaced.summary())

    def describe(self) -> None:
        self.replaced.describe()

    def teardown(self, stage: str | None) -> None:
        self.replaced.teardown(stage)

    def __del__(self) -> None:
        pass  # the base class would tear the replaced profiler down

    def __reduce__(self) -> tuple[Any, ...]:
        return next, (iter([self.replaced]),)  # a Trainer pickled for a loader's worker leaves this one behind


class DelegatingProfiler(ActionProfiler):
    """Passes all on to the user's own profiler too. It is a class apart, as `__getattr__` slows every lookup."""

    def _take_attributes_of(self, replaced: Any) -> None:
        pass  # they are read from it as they change

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("replaced"), name)

    def profile(self, action_name: str) -> Context:  # type: ignore[override]
        context = super().profile(action_name)
        return context if is_dynamo_compiling() else self._both(action_name, context)

    def start(self, action_name: str) -> None:
        self.replaced.start(action_name)
        super().start(action_name)

    def stop(self, action_name: str) -> None:
        super().stop(action_name)
        self.replaced.stop(action_name)

    @contextmanager
    def _both(self, action_name: str, context: Context) -> Iterator[Any]:
        with self.replaced.profile(action_name) as value, context:
            yield value
