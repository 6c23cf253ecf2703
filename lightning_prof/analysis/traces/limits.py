"""The limits on a trace, and the watch that holds a file to them while it is read."""

import re

import numpy as np

from lightning_prof.analysis.traces.spans import Array

MAX_DEPTH = 64
MAX_KEY_BYTES = 1024
MAX_DIGITS = 400  # ijson crashes the process on a number that is too long for `int`
MAX_BYTES_WITHOUT_EVENT = 4 * 2**20
MAX_GZIP_RATIO = 200
GZIP_RATIO_FROM_BYTES = 8 * 2**20  # less than this is read quickly, however well it was compressed
MAX_NAMES = 200_000
MAX_NAME_LENGTH = 2**14  # a longer name is cut
MAX_NAME_CHARACTERS = 16_000_000  # in all different names together
MAX_OPERATORS_WITH_SHAPES = 300_000  # each becomes a Python object. A longer trace is read without its shapes
MAX_LANES = 10_000
MAX_MICROSECONDS = 4 * 10**15  # the difference of any two times fits in 64 bits, as nanoseconds

EXPORT_AGAIN = "Export the trace again."

_DEPTH_CHANGE = np.zeros(256, np.int64)
_DEPTH_CHANGE[list(b"[{")] = 1
_DEPTH_CHANGE[list(b"]}")] = -1
_LONG_NUMBER = bytes([True]) * (MAX_DIGITS + 1)  # in a mask of digits


class LimitError(Exception):
    """A trace is past a limit. The message says which, and reads on from the file's name."""


class Watch:
    """Measures a file on its way to the parser, so that the parser never holds more than one event of modest size.

    ijson keeps the whole path to each open value, so its cost grows with both the depth and the length of the keys.
    """

    def __init__(self) -> None:
        self.bytes_without_event = 0  # the reader sets it to 0 at each event
        self._stored_bytes = 0
        self._stored_bytes_without_text = 0
        self._text_bytes = 0
        self._depth = 0
        self._is_in_string = False
        self._is_in_escape = False
        self._last_quotes = np.zeros(2, np.int64)  # their positions, counted from the start of the next chunk
        self._last_digits = b""  # a number may begin in one chunk and end in the next

    def see_stored(self, size: int) -> None:
        """Count bytes of the file as it is stored. A gzip file can go on and on, and unpack to nothing."""
        self._stored_bytes += size
        self._stored_bytes_without_text += size
        _check_progress(self._stored_bytes_without_text)

    def see_text(self, chunk: bytes) -> None:
        """Check the next chunk of JSON."""
        _check_progress(self.bytes_without_event)
        self._check_structure(self._without_escapes(chunk))
        self.bytes_without_event += len(chunk)
        self._text_bytes += len(chunk)
        self._stored_bytes_without_text = 0
        if self._text_bytes > max(GZIP_RATIO_FROM_BYTES, MAX_GZIP_RATIO * self._stored_bytes):
            raise LimitError(
                f"unpacks to more than {MAX_GZIP_RATIO} times its size, which is the limit. "
                "If it is a real trace, unpack it with gunzip first."
            )

    def _without_escapes(self, chunk: bytes) -> bytes:
        """Text of the same length, in which each quote begins or ends a string."""
        if self._is_in_escape:
            chunk = b"_" + chunk[1:]
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._is_in_escape = chunk.endswith(b"\\")
        return chunk

    def _check_structure(self, chunk: bytes) -> None:
        codes = np.frombuffer(chunk, np.uint8)
        quotes = np.flatnonzero(codes == ord('"'))
        self._check_depth(codes, quotes)
        self._check_keys(chunk, quotes)
        self._check_numbers(codes, quotes)
        if len(quotes) % 2:
            self._is_in_string = not self._is_in_string

    def _check_depth(self, codes: Array, quotes: Array) -> None:
        brackets = np.flatnonzero((codes == ord("[")) | (codes == ord("]")) | (codes == ord("{")) | (codes == ord("}")))
        brackets = brackets[self._is_outside_strings(np.searchsorted(quotes, brackets))]
        changes = _DEPTH_CHANGE[codes[brackets]]
        if self._depth + changes.cumsum().max(initial=0) > MAX_DEPTH:
            raise LimitError(f"is nested more than {MAX_DEPTH} deep, which is the limit. {EXPORT_AGAIN}")
        self._depth += int(changes.sum())

    def _check_keys(self, chunk: bytes, quotes: Array) -> None:
        """A string is a key if a colon follows it before the next quote."""
        positions = np.concatenate([self._last_quotes, quotes, [len(chunk)]])
        self._last_quotes = positions[-3:-1] - len(chunk)
        far_apart = np.flatnonzero(positions[1:-1] - positions[:-2] > MAX_KEY_BYTES + 1)
        for index in far_apart[self._is_outside_strings(far_apart)].tolist():
            if chunk.find(b":", max(positions[index + 1], 0), positions[index + 2]) >= 0:
                raise LimitError(f"has a key of more than {MAX_KEY_BYTES:,} bytes, which is the limit. {EXPORT_AGAIN}")

    def _check_numbers(self, codes: Array, quotes: Array) -> None:
        is_digit = (codes >= ord("0")) & (codes <= ord("9"))
        mask = self._last_digits + is_digit.tobytes()
        self._last_digits = mask[-MAX_DIGITS:]
        if _LONG_NUMBER not in mask:
            return
        carried = len(mask) - len(codes)
        ends = [match.end() - carried for match in re.finditer(_LONG_NUMBER, mask)]
        if self._is_outside_strings(np.searchsorted(quotes, ends)).any():
            raise LimitError(f"has a number of more than {MAX_DIGITS} digits, which is the limit. {EXPORT_AGAIN}")

    def _is_outside_strings(self, quotes_before: Array) -> Array:
        is_outside: Array = (quotes_before & 1) == self._is_in_string
        return is_outside


def _check_progress(size: int) -> None:
    if size > MAX_BYTES_WITHOUT_EVENT:
        raise LimitError(
            f"goes on for more than {MAX_BYTES_WITHOUT_EVENT // 2**20} MiB without a whole event, which is the limit. "
            "Give a torch.profiler trace, exported without large metadata."
        )
