"""Ways to damage a JSON file, and the check that a command takes the damage well."""

import contextlib
import io
import json
import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from lightning_prof.cli.main import main

# Values as they are written in a file, since json.dumps cannot write them all.
NUMBERS = [
    *("0", "-1", "1", "0.5", "1e-320", "1e6", "1e12", "-1e12", "3.9e15", "-3.9e15", "1e29", "-1e29", "1e308"),
    *(str(2**63 - 1), str(2**64), "1e999999", "-1e999999", "1e" + "9" * 30, "9" * 390, "9" * 5000),
    *("NaN", "Infinity", "-Infinity"),
]
TEXTS = [
    *('""', '"text"', '"gradient"', '"gradient/data"', '"/"', '"nan"', '"1e999999"', r'"\ud800"', r'"\u0000\n["'),
    *(json.dumps("a/b.c " * 3000), json.dumps("x" * 200_000), json.dumps(f"a.py({'9' * 5000}): f")),
]
OTHERS = ["null", "true", "[]", "{}", "[0]", '{"": {}}', "[0, [1], 999999]", "[" * 3000 + "]" * 3000]
PIECES = [b'"', b"\\", b",", b":", b"[", b"]", b"{", b"}", b"\x00", b"\xff", b"-", b"e", b"9" * 25, b"e9999", b"[" * 99]

_PLACEHOLDER = "the damaged value"
_positions = st.randoms(use_true_random=True)  # seeded by hypothesis, whose own choices would favour a file's start


def seeded(examples):
    """The same examples on every run. DAMAGE_FACTOR=50 tries 50 times as many."""
    return settings(
        max_examples=examples * int(os.environ.get("DAMAGE_FACTOR", 1)),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@st.composite
def byte_damage(draw, content):
    """`content` with a few bytes replaced, a part repeated or removed, or its end cut off."""
    rng = draw(_positions)
    for _ in range(draw(st.integers(1, 3))):
        start = rng.randrange(len(content) + 1)
        end = start + rng.choice([0, 1, 1, 8, 300])
        change = rng.choice(["piece", "noise", "digit", "digit", "repeat", "cut"])
        if change == "piece":
            content = content[:start] + rng.choice(PIECES) + content[end:]
        elif change == "noise":
            content = content[:start] + rng.randbytes(rng.randrange(3)) + content[end:]
        elif change == "digit":  # it often leaves valid JSON
            content = content[:start] + content[start:].replace(b"1", rng.choice([b"9" * 12, b"7", b"1e9"]), 1)
        elif change == "repeat":
            content = content[:end] + content[start:]
        else:
            content = content[:start]
    return content


def _places(holder):
    """Each value at any depth, as its holder and its key."""
    keys = holder if isinstance(holder, dict) else range(len(holder))
    for key in keys:
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])


@st.composite
def structure_damage(draw, content):
    """`content` with a few values removed, repeated or replaced, most often by one of their own type."""
    rng, data = draw(_positions), json.loads(content)
    places = list(_places(data))
    written = []
    for holder, key in rng.sample(places, draw(st.integers(1, 4))):
        value, change = holder[key], rng.random()
        if isinstance(holder, dict) and change < 0.1:
            del holder[key]
        elif isinstance(value, list) and change < 0.6:
            holder[key] = value * rng.choice([2, 20])
        else:
            alike = {int: NUMBERS, float: NUMBERS, str: TEXTS}.get(type(value), OTHERS)
            holder[key] = f"{_PLACEHOLDER} {len(written)}"
            written.append(rng.choice(alike if change < 0.85 else NUMBERS + TEXTS + OTHERS))
    text = json.dumps(data)
    for number, value in enumerate(written):
        text = text.replace(f'"{_PLACEHOLDER} {number}"', value)
    return text.encode()


def outcome(*command):
    """Run a command, which must give a result or one short message. Returns its exit status and its stderr."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(command)
    message = err.getvalue()
    if status == 2:
        assert out.getvalue() == ""
        assert message.startswith("lightning-prof: ")
        assert message.count("\n") == 1
        assert len(message) < 500
        assert ". " in message, "a second sentence gives the fix"
    else:
        assert status in ((0, 1, 3) if command[0] == "compare" else (0,))
        assert out.getvalue()
    return status, message
