"""Prints without ending a script whose output has been closed, as by `python train.py | head`."""

import os
from contextlib import suppress
from typing import TextIO


def say(text: str, stream: TextIO | None) -> None:
    if stream is None or getattr(stream, "closed", False):
        return
    try:
        print(text, file=stream, flush=True)
    except OSError:
        # What is left in the buffer would fail again as Python exits, and change the exit status.
        with suppress(OSError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
