"""A program's own record of its progress. It shares nothing with the profiler."""

import gc
import json
import os
import sys
import time
from pathlib import Path

_readings = []


def start():
    """Wait for the other program, so that both train at the same time."""
    gc.collect()  # or else it would be luck whether the imports have made a full collection due in the first seconds
    Path("ready").write_text(str(os.getpid()))
    while not Path("../go").exists():
        time.sleep(0.002)
    _readings.append(time.time())


def is_over():
    """Call this after each equal piece of work, and stop once it returns True."""
    _readings.append(time.time())
    if _readings[-1] - _readings[0] < float(sys.argv[1]):
        return False
    Path("pace.json").write_text(json.dumps(_readings))
    return True
