"""A tool that works once, on the run's first batch."""

from collections.abc import Callable
from typing import Any

from lightning_prof._patches import Patches
from lightning_prof.callbacks.rehearsal import STEP_METHOD
from lightning_prof.callbacks.session import Session
from lightning_prof.callbacks.tool import NEVER, Tool
from lightning_prof.tensors.copies import copy_batch


class FirstBatchTool(Tool):
    """Copies the batch before the real step, which may change it, and uses it after, when lazy layers have shapes."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._patches = Patches()
        self._batch: Any = None
        self._done = False

    def use(self, batch: Any) -> None:
        raise NotImplementedError

    def start(self) -> None:
        if not self.session.probe.steps_fetch_their_own_batches():
            self._patches.wrap(self.session.trainer.strategy, STEP_METHOD[self.session.stage], self._keeping_batch)

    def _keeping_batch(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(strategy: object, batch: Any, *args: Any, **kwargs: Any) -> Any:
            if self._batch is None and not self._done:
                self._done = not self.session.guard.call(self.job, self._keep, batch)
            return step(strategy, batch, *args, **kwargs)

        return wrapped

    def _keep(self, batch: Any) -> None:
        self._batch = copy_batch(batch)

    def batch_done(self, batch: Any) -> None:
        if self._done or batch is None:
            return
        kept = batch if self._batch is None else self._batch
        self._done, self._batch = True, None
        self.sleep_until(NEVER)
        with self.session.own_work():
            self.use(kept)

    def stop(self, error: BaseException | None) -> None:
        self._patches.undo()
        self._batch = None
