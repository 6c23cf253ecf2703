"""Made-up secrets. They are drawn as the tests run, so that no scanner finds one in the repository."""

import random
import string

LETTERS_AND_DIGITS = string.ascii_letters + string.digits
HEX = "0123456789abcdef"


def drawn(length, alphabet=LETTERS_AND_DIGITS, seed=0):
    return "".join(random.Random(f"{length} {seed}").choices(alphabet, k=length))


def leaks(secret, text):
    """Whether any eight characters of `secret` in a row are in `text`."""
    return any(secret[start : start + 8] in text for start in range(len(secret) - 7))
