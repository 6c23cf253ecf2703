"""The environment variables that turn things on and off."""

import os

_WORDS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


def switch(name: str) -> bool | None:
    """On, off, or None when the variable says neither."""
    return _WORDS.get(os.environ.get(name, "").strip().lower())
