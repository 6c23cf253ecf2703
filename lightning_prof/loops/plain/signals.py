"""Lets a plain loop save its report when a scheduler ends the job."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Terminated(SystemExit):
    """Stands for SIGTERM in the report. It is never raised."""


@contextmanager
def calling_on_sigterm(last_words: Callable[[BaseException], None]) -> Iterator[None]:
    """The process then dies of the signal, as it would have. A script's own handler is left alone."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    process = os.getpid()

    def handler(number: int, frame: object) -> None:
        if signal.getsignal(number) is not handler:
            return  # a later handler, such as Lightning's, has called this one, and decides what follows
        signal.signal(number, signal.SIG_DFL)
        try:
            if os.getpid() == process:  # and not a forked worker
                last_words(Terminated("the process was sent SIGTERM"))
        finally:
            signal.raise_signal(number)

    signal.signal(signal.SIGTERM, handler)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
