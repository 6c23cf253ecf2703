"""Names a line of code, and reads its text."""

import linecache
import sys
from traceback import walk_stack

from lightning_prof._origins import users_frame
from lightning_prof._secrets import masked_source
from lightning_prof.report.lines import Place

_LONGEST_SOURCE = 160


def place_at(file: str, line: int, function: str) -> Place:
    return Place(_cell_name(file) or file, line, function)


def _cell_name(file: str) -> str | None:
    """IPython names a cell after a temporary file. Its tracebacks say `Cell In[3]`, which a reader can find."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    words = getattr(getattr(shell, "compile", None), "format_code_name", lambda _: None)(file)
    if words is None or file not in linecache.cache:
        return None
    linecache.cache[name := " ".join(words)] = linecache.cache[file]
    return name


def calling_place(home: tuple[str, ...], outside: str | None = None) -> Place | None:
    """The user's line that this thread is at. Files in a folder named `outside` are passed over."""
    stack = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in walk_stack(sys._getframe())]
    stack = [entry for entry in stack if outside not in entry[0].replace("\\", "/").split("/")]
    index = users_frame([file for file, _, _ in stack], home)
    return None if index is None else place_at(*stack[index])


def source_of(place: Place) -> str | None:
    return masked_source(linecache.getline(place.file, place.line).strip(), limit=_LONGEST_SOURCE) or None
