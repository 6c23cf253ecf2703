"""How many ordinary lines the masking of secrets changes, and whether its time is linear in a text's length."""

import time
from importlib.util import find_spec
from pathlib import Path

from lightning_prof._secrets import masked, masked_source, masked_text

LIBRARIES = ("torch", "lightning", "transformers")
STARTS = ("", "https://a:", "password=")
SHORT, LONG = 8000, 128_000
# Each is repeated to make a text at which some pattern keeps starting a match.
REPEATED = [
    *" a-./\"'\\(#@:=<",
    *("A0", "a.", "aB3/", "eyJ", "-eyJ", "=eyJ", "sk-", "hf_", ".SG.", "a://b", "a://:", "://@", "https://a/"),
    *("key=", "key=a.", "key='a", "token=(", "token=[", "token='", "token=\\'", 'token="""', "token='<'", "token=a[ "),
    *("password={", "password=a&", "login(", "login('", "login ", "<a>", "key ", "--key ", "Bearer ", "Cookie: a "),
    *("a, ", "a, b = '", "a:a@", "@/", "'A', ", "-----BEGIN " + "PRIVATE KEY"),
]


def changed_lines():
    total = changed = 0
    for library in LIBRARIES:
        for file in Path(find_spec(library).origin).parent.rglob("*.py"):
            lines = [line.strip()[:2000] for line in file.read_text(errors="replace").splitlines() if line.strip()]
            shown = masked({"source": lines})["source"]
            total += len(lines)
            changed += sum(line != masked_line for line, masked_line in zip(lines, shown, strict=True))
    print(f"{changed:,} of {total:,} lines of {', '.join(LIBRARIES)} are changed.")


def seconds_a_character(start, unit, length):
    text = start + unit * (length // len(unit))
    began = time.process_time()
    masked_text(text)
    masked_source(text)
    return (time.process_time() - began) / length


def growth():
    ratios = {}
    for start in STARTS:
        for unit in REPEATED:
            ratios[start + unit] = seconds_a_character(start, unit, LONG) / seconds_a_character(start, unit, SHORT)
    worst = max(ratios, key=ratios.get)
    print(
        f"With {LONG // SHORT} times the text, a character costs at most {ratios[worst]:.1f} times as much: {worst!r}"
    )


if __name__ == "__main__":
    growth()
    changed_lines()
