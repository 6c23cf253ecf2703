"""Sends a run's phases as NVTX ranges, once, however many windows ask for them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from lightning_prof.callbacks.tool import Tool
from lightning_prof.recording.marks import ranges_only, this_thread
from lightning_prof.recording.nvtx_ranges import NvtxRanges, nvtx_everywhere

if TYPE_CHECKING:
    from lightning_prof.callbacks.session import Session


class PhaseRanges(Tool):
    job = NvtxRanges.job

    def __init__(self, session: "Session") -> None:
        super().__init__(session)
        self._requests = int(nvtx_everywhere())
        self._ranges: NvtxRanges | None = None
        self._follows_set_up = False

    @contextmanager
    def sending(self) -> Iterator[None]:
        self._requests += 1
        self._follow_requests()
        if not self.session.recording and this_thread.recorder is None:  # the user's phases during set-up
            this_thread.recorder, self._follows_set_up = ranges_only(), True
        try:
            yield
        finally:
            self.end_set_up()
            self._requests -= 1
            self._follow_requests()

    def end_set_up(self) -> None:
        if self._follows_set_up:
            this_thread.recorder, self._follows_set_up = None, False

    def start(self) -> None:
        self._follow_requests()

    def stop(self, error: BaseException | None) -> None:
        self._follow_requests()

    def _follow_requests(self) -> None:
        session, recorder = self.session, self.session.recorder
        wanted = self._requests > 0 and session.recording
        if wanted and self._ranges is None:
            self._ranges = NvtxRanges(lambda: session.steps_done if session.span.step is None else session.span.step)
            for node in recorder.open_phases():
                self._ranges.entered(node)
            recorder.listen(self._ranges)
        elif not wanted and self._ranges is not None:
            recorder.unlisten(self._ranges)
            self._ranges.close()
            self._ranges = None
