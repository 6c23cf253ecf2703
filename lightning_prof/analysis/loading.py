"""Finds saved reports, and merges those that several ranks left."""

import os
import re
from typing import NamedTuple

from lightning_prof._errors import InputError
from lightning_prof._phases import STAGE_PHASE
from lightning_prof._storage import Folder
from lightning_prof.analysis.merge import merge_ranks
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
        if not folder.is_file(""):
            raise InputError(f"{location} does not exist. Give a report.json, or the folder that holds one.")
        return Found(_read(folder, "", location), os.path.dirname(folder.location), folder.location)
    except InputError:
        raise
    except (OSError, ValueError, ImportError) as error:  # fsspec raises the last two for an unknown protocol
        raise InputError(f"{location} cannot be read: {error}") from None


def _load_folder(folder: Folder, location: str) -> Found:
    names = folder.names()
    for stage in STAGE_PHASE:
        if (name := f"{report_stem(stage)}.json") in names:
            return Found(_read(folder, name, os.path.join(location, name)), location, folder.locate(name))
        if of_ranks := [name for name in names if re.fullmatch(rf"{report_stem(stage)}-rank\d+\.json", name)]:
            reports = [_read(folder, name, os.path.join(location, name)) for name in of_ranks]
            return Found(merge_ranks(reports), location, folder.location)
    if folder.is_folder("profile"):
        return _load_folder(Folder(folder.locate("profile")), os.path.join(location, "profile"))
    raise InputError(f"{location} holds no report.json. Give the folder that the run printed, or the file itself.")


def _read(folder: Folder, name: str, shown: str) -> Report:
    content = folder.read(name, MAX_REPORT_BYTES + 1)
    if len(content) > MAX_REPORT_BYTES:
        raise InputError(f"{shown} is over {MAX_REPORT_BYTES // 2**20} MiB, which no report is. Give a report.json.")
    return parse_report(content, shown)
