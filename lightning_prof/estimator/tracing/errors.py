"""Words the message for a step that cannot be traced."""

import traceback

from lightning_prof._origins import users_frame
from lightning_prof._secrets import masked_source, masked_text
from lightning_prof._units import printable


class OperatorError(Exception):
    """An operator that could not run without values."""


def place_and_cause(error: Exception) -> str:
    """The end of a sentence: where in the user's code, and why."""
    frames = traceback.extract_tb(error.__traceback__)[::-1]
    place = ""
    if (index := users_frame([frame.filename for frame in frames])) is not None:
        file, line, _, source = frames[index]
        place = f" at {file}:{line}" + (f" (`{masked_source(source)}`)" if source else "")
    cause = masked_text(str(error).strip(), limit=300).partition("\n")[0].rstrip(".")
    if not isinstance(error, OperatorError):
        cause = f"{type(error).__name__}: {cause}"
    return printable(f"{place}: {cause}")
