"""Tells a string that a machine drew at random from one that a person wrote."""

import re

MASK = "***"
Span = tuple[int, int]  # the start and the end of a secret in a text

_RUN = re.compile(r"[A-Za-z0-9]+")
_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")  # "BertForQA2" has Bert, For, QA and 2
_VOWEL = re.compile(r"[aeiouy]", re.IGNORECASE)
_UNPRONOUNCEABLE = re.compile(r"[^aeiouy]{5}|q[^u]|[jvz][^aeiouy]", re.IGNORECASE)
_LONGEST_WORD = 20
# Kernels and models are named after sizes and types, as in "128x128x64" and "bf16".
_SIZES_AND_TYPES = re.compile(r"(?<![0-9])[0-9]{1,4}(?:x[0-9]{1,4})+|(?:[bt]?f|fp|[sui]|[Ss]m)(?:16|32|64|80|90)")
_CLASS_NAME = re.compile(r"(?:[A-Z][a-z]{2,}){3}")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_PATH = re.compile(r"(?:~|\.{1,2})?/[a-z_.][a-z0-9_.-]*(?:/|$)|/Users/|[A-Z]:\\")


def word_share(text: str) -> float:
    """The share of the letters and digits that are in words. It is near 1 for a name, and near 0.25 for a key."""
    in_words = total = 0
    for piece in _PIECE.findall(text):
        total += len(piece)
        if 3 <= len(piece) <= _LONGEST_WORD and _VOWEL.search(piece) and not _UNPRONOUNCEABLE.search(piece):
            in_words += len(piece)
    return in_words / total if total else 1.0


def is_random(text: str) -> bool:
    """Whether its form alone says that it was drawn at random: it has few words, and changes case or kind often."""
    rest = _SIZES_AND_TYPES.sub("_", text)
    if len(rest) < 0.7 * len(text) or _CLASS_NAME.match(text):
        return False
    pieces = _PIECE.findall(rest)
    numbers = sum(piece.isdigit() for piece in pieces)
    if numbers >= 4 or len(pieces) >= 0.4 * len(rest):  # then a few words may have come about by chance
        return word_share(rest) < 0.65
    return len(pieces) >= len(rest) / 4 and word_share(rest) < 0.5


def could_be_a_key(value: str) -> bool:
    """A milder test than `is_random`, for a value whose name is already a reason for doubt."""
    if is_path(value):
        return False
    if _UUID.search(value):
        return True
    for run in _RUN.findall(_SIZES_AND_TYPES.sub("_", value)):
        mixes_letters_and_digits = not run.isalpha() and not run.isdigit()
        if len(run) >= 8 and mixes_letters_and_digits and word_share(run) <= 0.5:
            return True
        if len(run) >= 16 and word_share(run) < (0.5 if run.isalpha() else 0.7):
            return True
    return len(value) >= 20 and is_random(value)


def could_be_a_password(value: str) -> bool:
    """Whether it is made as people make passwords: of letters, with capitals and digits or with signs among them."""
    if len(value) < 6 or " " in value or is_path(value) or not any(map(str.islower, value)):
        return False
    has_capitals_and_digits = any(map(str.isupper, value)) and any(map(str.isdigit, value))
    return has_capitals_and_digits or any(sign in value for sign in "!@#$%^&*?")


def is_path(value: str) -> bool:
    """Whether it begins as a file's path does. A key in base64 may begin with a slash too, but not with a folder."""
    return bool(_PATH.match(value))
