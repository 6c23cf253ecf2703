"""Finds saved reports, and merges those that several ranks left."""

import os
import re
from functools import partial
from typing import NamedTuple

from lightning_prof._errors import InputError
from lightning_prof._phases import STAGE_PHASE
from lightning_prof._storage import Folder
from lightning_prof.analysis.ranks.merge import Parser, Source, merge_ranks
from lightning_prof.report.reading import parse_report
from lightning_prof.report.schema import Report, report_stem

MAX_REPORT_BYTES = 32 * 2**20


class Found(NamedTuple):
    report: Report
    folder: str
    source: str  # the file, or the folder of the ranks' files


def find_report(path: "str | os.PathLike[str]") -> Found:
    location = re.sub(r"(report[\w-]*)\.html$", r"\1.json", os.fspath(path))  # a page stands for the report beside it
    try:
        folder = Folder(location)
        if folder.is_folder():
            return _load_folder(folder, location)
        if not folder.is_file("") and not os.path.exists(folder.location):
            raise InputError(f"{location} does not exist. Give a report.json, or the folder that holds one.")
        return Found(saved_report(folder, "", location), os.path.dirname(folder.location), folder.location)
    except InputError:
        raise
    except (OSError, ValueError, ImportError) as error:  # fsspec raises the last two for an unknown protocol
        raise InputError(f"{location} cannot be read: {error}") from None


def _load_folder(folder: Folder, location: str) -> Found:
    for stage in STAGE_PHASE:
        found = report_of_stage(folder, stage, location)
        if found is not None:
            return found
    if folder.is_folder("profile"):
        return _load_folder(Folder(folder.locate("profile")), os.path.join(location, "profile"))
    if folder.is_folder("previous"):
        raise InputError(
            f"{location} holds no report.json: its latest run has not begun to train, or was killed before it did. "
            f"The earlier runs are under {os.path.join(location, 'previous')}."
        )
    raise InputError(f"{location} holds no report.json. Give the folder that the run printed, or the file itself.")


def report_of_stage(folder: Folder, stage: str, location: str, parse: Parser = parse_report) -> Found | None:
    """One stage's report, merged from its ranks' files if need be. `location` is what messages call the folder."""
    name = f"{report_stem(stage)}.json"
    whole = None
    if folder.is_file(name):
        whole = Found(saved_report(folder, name, os.path.join(location, name), parse), location, folder.locate(name))
        is_final = whole.report.all_ranks is not None and whole.report.status == "finished"
        if is_final or whole.report.system.world_size == 1:
            return whole
    # The ranks' own files can be newer, since no rank waits for the others to save.
    sources = saved_ranks(folder, stage, location)
    ranks_in_whole = whole.report.all_ranks.count if whole and whole.report.all_ranks else 1
    if len(sources) < ranks_in_whole:
        return whole
    return Found(merge_ranks(list(sources.values())), location, folder.location)


def saved_ranks(folder: Folder, stage: str, location: str) -> dict[int, Source]:
    """A reader for each rank's file, in the order of the ranks."""
    sources: dict[int, Source] = {}
    for name in folder.names():
        match = re.fullmatch(rf"{report_stem(stage)}-rank(\d+)\.json", name)
        if match:
            sources[int(match[1])] = partial(saved_report, folder, name, os.path.join(location, name))
    return {rank: sources[rank] for rank in sorted(sources)}


def saved_report(folder: Folder, name: str, shown: str, parse: Parser = parse_report) -> Report:
    path = folder.locate(name)
    if folder.is_local and os.path.exists(path) and not os.path.isfile(path):  # a pipe's read may never end
        raise InputError(f"{shown} is not a regular file. Put the report itself in its place.")
    content = folder.read(name, MAX_REPORT_BYTES + 1)
    if len(content) > MAX_REPORT_BYTES:
        raise InputError(f"{shown} is over {MAX_REPORT_BYTES // 2**20} MiB, which no report is. Give a report.json.")
    return parse(content, shown)
