"""Moves an earlier run's files to `previous/N/`.

The ranks of a plain loop do not wait for each other, so they may do this in any order, or at the same time.
"""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from lightning_prof._errors import InputError
from lightning_prof._storage import Folder
from lightning_prof.analysis.loading import saved_ranks
from lightning_prof.hardware import host
from lightning_prof.report.reading import parse_brief
from lightning_prof.report.schema import report_stem


def archive(folder: Folder, stage: str, choose: Callable[[set[str]], set[str]]) -> None:
    """Move those of the stage's files that `choose` returns."""
    pattern = re.compile(rf"{report_stem(stage)}((-rank\d+)?\.json|\.html|-files|-inner)")
    # Rank 0's reports move last. So while a subfolder lacks them, another rank is still filling it.
    last = {f"{report_stem(stage)}.json", f"{report_stem(stage, 0)}.json"}
    number = max((int(name) for name in folder.names("previous") if name.isdecimal()), default=0)
    moved = set(folder.names(f"previous/{number}"))
    names = choose(set(filter(pattern.fullmatch, folder.names())))
    if not number or moved & (names | last) or not all(map(pattern.fullmatch, moved)):
        number += 1
    for name in sorted(names, key=last.__contains__):
        # Another rank may have moved it meanwhile, and even have saved its new report there.
        with suppress(FileNotFoundError):
            if not folder.is_file(target := f"previous/{number}/{name}"):
                folder.move(name, target)


def saved_by_other_ranks(folder: Folder, stage: str, own_rank: int) -> set[str]:
    """The reports that belong to this run, because their ranks were quicker to start it."""
    names: set[str] = set()
    for rank, source in saved_ranks(folder, stage, folder.location).items() if folder.is_local else ():
        name = f"{report_stem(stage, rank)}.json"
        with suppress(OSError, InputError):  # a damaged file is an earlier run's
            is_new = time.time() - Path(folder.locate(name)).stat().st_mtime < host.process_age_s()
            if rank != own_rank and is_new and source(parse_brief).status == "running":
                names.add(name)
    return names
