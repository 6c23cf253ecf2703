"""What `estimate` returns."""

import dataclasses
import html
import io
from typing import Any

from rich.console import Console, Group

from lightning_prof.estimator.display.panels import panels
from lightning_prof.estimator.figures import Figures
from lightning_prof.render.console.screen import WIDTH


class Estimate(Figures):
    """The memory and speed of one training step. docs/estimate.md describes each field; print it for a summary."""

    def to_dict(self) -> dict[str, Any]:
        """What `lightning-prof estimate --json` prints."""
        return {"schema": 1, **dataclasses.asdict(self)}

    def __rich__(self) -> Group:
        return Group(*panels(self))

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": str(self), "text/html": f'<pre style="line-height:1.2">{html.escape(str(self))}</pre>'}

    def __str__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=WIDTH, color_system=None, force_jupyter=False).print(self)
        return text.getvalue().rstrip()
