"""Finds and reads saved reports."""

import json
import os
import re
from typing import NamedTuple

from lightning_prof._errors import InputError
from lightning_prof._phases import STAGE_PHASE
from lightning_prof._storage import Folder
from lightning_prof.analysis.merge import merge_ranks
from lightning_prof.report.decode import MismatchError, decode
from lightning_prof.report.schema import SCHEMA, Report, report_stem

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


def parse_report(content: bytes, shown: str) -> Report:
    try:
        data = json.loads(content)  # given bytes, it finds the encoding and skips a byte-order mark
    except RecursionError:
        raise InputError(f"{shown} is nested too deeply to be a report. Give a report.json.") from None
    except ValueError as error:
        raise InputError(f"{shown} is not whole, valid JSON ({error}). Copy the report.json again.") from None
    if not isinstance(data, dict) or type(data.get("schema")) is not int or data["schema"] < 1:
        raise InputError(f"{shown} is not a lightning_prof report: it has no schema number. Give a report.json.")
    if data["schema"] > SCHEMA:
        raise InputError(
            f"{shown} has schema {data['schema']}, and this version reads up to {SCHEMA}. Upgrade lightning-prof."
        )
    if missing := [key for key in ("status", "wall_s", "steps", "phases") if key not in data]:
        raise InputError(f"{shown} is not a whole lightning_prof report: it has no {missing[0]!r}. Give a report.json.")
    try:
        return decode(Report, data)
    except MismatchError as error:
        raise InputError(f"{shown} is damaged: {error}. Copy the report.json again.") from None
