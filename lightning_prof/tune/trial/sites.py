"""Finds the lines of the user's code at which edits belong."""

import linecache
import os
import sys
import traceback
from itertools import takewhile
from pathlib import Path

from lightning_prof._origins import FOUNDATIONS, library_of, users_frame
from lightning_prof._secrets import masked_source
from lightning_prof.report.lines import Place
from lightning_prof.sandbox.messages import receive, send
from lightning_prof.tune.messages import EditSite

SITE_OF_A_LOADER = "_lightning_prof_site"  # an attribute, so that it follows the loader to a spawned rank


def calling_site() -> EditSite | None:
    frames = list(traceback.walk_stack(sys._getframe()))
    files = [frame.f_code.co_filename for frame, _ in frames]
    index = users_frame(files)
    if index is None:
        return None
    frame, line = frames[index]
    library = next((name for name in map(library_of, files[:index]) if name not in FOUNDATIONS), None)
    source = masked_source(linecache.getline(files[index], line).strip())
    return EditSite(Place(os.path.abspath(files[index]), line, frame.f_code.co_name), source, library)


def calling_library() -> str | None:
    """Whose code made the call that is being wrapped."""
    libraries = (library_of(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(library for library in libraries if library != "lightning_prof")


def site_of_a_new_loader() -> EditSite | None:
    """To add a sampler for its ranks, a library makes the user's loader anew. The copy has the original's site."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    for frame in takewhile(lambda frame: library_of(frame.f_code.co_filename) is not None, frames):
        original = frame.f_locals.get("dataloader")  # Lightning and Accelerate both call it so
        site = getattr(original, SITE_OF_A_LOADER, None)
        if isinstance(site, EditSite):
            return site
    return calling_site()


class Sites:
    """They are kept in files, because a Trainer may be made in one process and train in another."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._noted: set[str] = set()

    def note(self, name: str, site: EditSite | None = None) -> None:
        """By default the site is the caller's. The first for each name counts."""
        if name in self._noted:
            return
        site = site or calling_site()
        if site is None:
            return
        self._noted.add(name)
        path = self._folder / f"{name}.site"
        if not path.exists():
            send(path, site)

    def read(self) -> dict[str, EditSite]:
        return {path.stem: receive(path) for path in self._folder.glob("*.site")}
