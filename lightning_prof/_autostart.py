"""Lightning calls `callbacks` for every Trainer, through an entry point. While it is off, it imports nothing."""

import os
from typing import Any

from lightning_prof._switches import switch

RUN_OPTIONS = "LIGHTNING_PROF_RUN_OPTIONS"  # how `lightning-prof run` reaches the other ranks; not for users
trainers_seen = 0


def callbacks() -> list[Any]:
    global trainers_seen
    trainers_seen += 1
    if not switch("LIGHTNING_PROF"):
        return []
    import json

    import lightning_prof

    options = json.loads(os.environ.get(RUN_OPTIONS, "{}"))
    added = [lightning_prof.ProfilerSuite(dirpath=options.get("dirpath"))]
    added += [getattr(lightning_prof, name)(**options["window"]) for name in options.get("captures", ())]
    for callback in added:
        callback._is_automatic = True
    return added
