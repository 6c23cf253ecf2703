"""Makes a Report of a file's content, or says where the content does not fit."""

import dataclasses
import json
import re
from types import MappingProxyType
from typing import Any

import msgspec

from lightning_prof._errors import InputError
from lightning_prof._secrets import masked_text
from lightning_prof.report import limits
from lightning_prof.report.diagnostic import drop_null_diagnostics
from lightning_prof.report.schema import SCHEMA, Report

_LARGEST = 1e30  # above any real figure, and small enough to multiply and square safely
_TYPE_WORDS = {
    "str": "text",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "array": "a list",
    "list": "a list",
    "object": "an object",
    "mappingproxy": "an object",
    "NoneType": "null",
    "_AbsurdNumber": f"NaN, infinite, or {_LARGEST:g} or more in size",
}

_BULKY = ("ranks", "captures", "iterations", "blocks", "lines", "samples", "gpu")
_LARGEST_BRIEF = 2**19  # bytes; with more than this outside its bulky keys, a report gets all the checks


class _BriefDecoder:
    """Decodes all of a report's keys but those that are left out."""

    def __init__(self, *left_out: str) -> None:
        fields = [field for field in dataclasses.fields(Report) if field.name not in left_out]
        unparsed = msgspec.defstruct("_Unparsed", [(field.name, msgspec.Raw, msgspec.UNSET) for field in fields])
        typed = msgspec.defstruct("_Brief", [(field.name, field.type, msgspec.UNSET) for field in fields])
        self._unparsed, self._typed = msgspec.json.Decoder(unparsed), msgspec.json.Decoder(typed)

    def decode(self, content: bytes) -> dict[str, Any] | None:
        """The fields by name, or None if anything about them is unusual."""
        try:
            if len(content) > _LARGEST_BRIEF:  # the kept keys are measured before any object is made of them
                content = msgspec.json.encode(self._unparsed.decode(content))
            if len(content) > _LARGEST_BRIEF:
                return None
            brief = self._typed.decode(content)
            msgspec.msgpack.encode(brief)  # the quickest way to find a whole number of more than 64 bits
        except (ValueError, RecursionError, OverflowError):
            return None
        return msgspec.structs.asdict(brief)


_BRIEF, _BRIEF_WITH_FINDINGS = _BriefDecoder(*_BULKY, "findings"), _BriefDecoder(*_BULKY)


class _AbsurdNumber:
    """Fits no field, so msgspec refuses it with the field's name, and passes over it under an unknown key."""


def _number(text: str) -> int | float | _AbsurdNumber:
    """Whole numbers become ints, because msgspec takes 3 for a float but not 3.0 for an int."""
    value = float(text)
    if not abs(value) < _LARGEST:
        return _AbsurdNumber()
    if text.lstrip("-").isdigit():
        return int(text)
    return int(value) if value.is_integer() else value


def _in_words(error: msgspec.ValidationError) -> str:
    problem, _, field = str(error).removesuffix("`").rpartition(" - at `$.")
    mismatch = re.fullmatch(r"Expected `(\w+).*`, got `(\w+)`", problem)
    if mismatch:
        if mismatch[2] in limits.EXCESSES:
            return f"{field} {limits.EXCESSES[mismatch[2]]}, which is the limit"
        expected, found = (_TYPE_WORDS.get(name, name) for name in mismatch.groups())
        return f"{field} should be {expected}, but is {found}"
    return f"{field} does not fit ({masked_text(problem, limit=80)})"


def parse_report(content: bytes, shown: str) -> Report:
    """Unknown keys are passed over and absent ones take their defaults, so that fields can be added.

    Raises:
        InputError: If `content` is not a report. The message calls it `shown`.
    """
    check_limits = limits.ObjectHook()

    def read_object(members: dict[str, Any]) -> object:
        drop_null_diagnostics(members)
        return check_limits(members)

    try:
        limits.check_values(content)
        # Unlike msgspec's parser, this one finds the encoding, skips a byte-order mark and keeps lone surrogates.
        data = json.loads(
            content, parse_int=_number, parse_float=_number, parse_constant=_number, object_hook=read_object
        )
    except limits.LimitError as error:
        raise InputError(f"{shown} {error}, which is the limit for a report. Give a report.json.") from None
    except RecursionError:
        raise InputError(
            f"{shown} is nested too deeply to be a report, past Python's recursion limit. Give a report.json."
        ) from None
    except ValueError as error:
        raise InputError(f"{shown} is not whole, valid JSON ({error}). Copy the report.json again.") from None
    if not isinstance(data, MappingProxyType) or type(data.get("schema")) is not int or data["schema"] < 1:
        raise InputError(f"{shown} is not a lightning_prof report: it has no schema number. Give a report.json.")
    if data["schema"] > SCHEMA:
        raise InputError(
            f"{shown} has schema {data['schema']}, and this version reads up to {SCHEMA}. Upgrade lightning-prof."
        )
    missing = [key for key in ("status", "wall_s", "steps", "phases") if key not in data]
    if missing:
        raise InputError(f"{shown} is not a whole lightning_prof report: it has no {missing[0]!r}. Give a report.json.")
    try:
        report = msgspec.convert(data, Report)
        if report.system.world_size <= limits.MAX_RANKS:
            return report
        problem = f"system.world_size is over {limits.MAX_RANKS:,}, which is the limit"
    except msgspec.ValidationError as error:
        problem = _in_words(error)
    except UnicodeEncodeError as error:  # msgspec cannot say where a misplaced lone surrogate stands
        problem = f"the text {masked_text(error.object, limit=40)!a} stands where it does not belong"
    raise InputError(f"{shown} is damaged: {problem}. Copy the report.json again.")


def parse_brief(content: bytes, shown: str, with_findings: bool = False) -> Report:
    """Leaves out the bulky keys and the slow checks, so that thousands of reports can be sifted."""
    fields = (_BRIEF_WITH_FINDINGS if with_findings else _BRIEF).decode(content)
    if fields is None:
        return parse_report(content, shown)  # it is more lenient, and says what is wrong
    if fields["schema"] != SCHEMA or msgspec.UNSET in (fields["status"], fields["steps"], fields["phases"]):
        return parse_report(content, shown)
    return Report(**{name: value for name, value in fields.items() if value is not msgspec.UNSET})
