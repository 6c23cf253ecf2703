"""Counts the figures that pyplot keeps open, and learns which line opens them. It never imports matplotlib."""

import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning_prof._errors import Guard
from lightning_prof.collectors.memory.footprints import Footprint, Walk
from lightning_prof.collectors.memory.objects import namespace_of
from lightning_prof.hooks.installer import bound, installed, wrapping
from lightning_prof.hooks.python import NEW_FIGURE
from lightning_prof.report.lines import Place
from lightning_prof.sampler.places import calling_place

_FIGURES_READ = 2  # the latest stand for all, since each is thousands of objects


def _managers() -> dict[Any, Any]:
    registry = namespace_of(sys.modules.get("matplotlib._pylab_helpers")).get("Gcf")
    return dict(registry.figs) if registry is not None else {}


def _pixel_bytes(canvas: Any) -> int:
    """A figure has pixels once it has been drawn or saved."""
    renderer = vars(canvas).get("renderer")
    return int(4 * getattr(renderer, "width", 0) * getattr(renderer, "height", 0))


class OpenFigures:
    def __init__(self, user_paths: Callable[[], tuple[str, ...]]) -> None:
        self._user_paths = user_paths
        self._hooks: ExitStack | None = None
        self._opened_at: dict[Any, Place] = {}  # by the figure's number

    def measure(self, walk: Walk) -> Footprint:
        canvases = [manager.canvas for manager in _managers().values()]
        owner = Footprint(bytes=sum(map(_pixel_bytes, canvases)), items=len(canvases))
        sample = canvases[-_FIGURES_READ:]
        for canvas in sample:
            owner.include(walk.measure(canvas.figure), times=len(canvases) / len(sample))
        return owner

    def watch(self) -> None:
        """Once a figure is seen to be open, note the line that opens each new one."""
        if self._hooks is None and _managers():
            self._hooks = ExitStack()
            self._hooks.enter_context(installed(bound(NEW_FIGURE, wrapping(self._noting_place)), Guard()))

    def _noting_place(self, open_figure: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            place = calling_place(self._user_paths(), outside="matplotlib")
            if args and place is not None:
                self._opened_at[args[0]] = place
            return open_figure(*args, **kwargs)

        return wrapped

    def place(self) -> Place | None:
        """The line that opened most of the figures that are still open."""
        lines = Counter(self._opened_at[number] for number in _managers() if number in self._opened_at)
        return next((line for line, count in lines.items() if 2 * count > lines.total()), None)

    def stop_watching(self) -> None:
        if self._hooks is not None:
            self._hooks.close()
