"""Finds secrets by the name that stands before them: in assignments, dicts, headers, flags, calls and sentences.

The surer the name, the less the value has to look like a secret. Every search takes linear time: no stretch of the text
is read as the value of more than a few names.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from enum import Enum
from functools import lru_cache

from lightning_prof._secrets.values import MASK, Span, could_be_a_key, could_be_a_password, is_path, word_share


class _Kind(Enum):
    """What a name says of its value."""

    ORDINARY = "is no secret"
    DOUBTFUL = "is a secret if it could be a key, as under `key` or `signature`"
    PASSWORD = "is a secret if it could be a password or a key, as under `pw`"
    TOKEN = "is a secret unless it looks like a language model's token"
    SECRET = "is a secret, as under `password` or `api_key`"


# These are matched against a name in snake case.
_ABOUT_A_SECRET = re.compile(r"_(file|path|dir|name|py|env|var|type|length|len|size|dim|prompt|error|exception)$")
_SECRET_NAME = re.compile(
    r"(^|_)(secrets?|credentials?|creds|authorization)(_|$)|(password|passwd|passphrase)s?(_|$)"
    r"|(^|_)(auth|cookies?|pwd|(db|user|admin|smtp|ftp|proxy|redis|mysql)_(pass|pw))$"
    r"|(^|_)(api|access|secret|private|license|account|auth|ssh|signing|encryption|master|subscription|app|client"
    r"|wandb|openai|anthropic|hf|aws|comet)_?keys?$"
    r"|(^|_)(api|access|auth|oauth|bearer|refresh|session|security|private|hf|hub|github|gh|slack|bot|sas)_?token$"
)
_TOKEN_NAME = re.compile(r"(^|_)token$")
_VOCABULARY_NAME = re.compile(
    r"(^|_)(pad|padding|eos|bos|unk|sep|cls|class|mask|start|end|stop|special|next|last|first|new|prev|current|per|n|num"
    r"|image|img|video|audio|vision|prefix|suffix|delimiter|blank|[be]o[a-z])_token$"
)
_DOUBTFUL_NAME = re.compile(
    r"(^|_)(keys?|tokens?|key_id|sig|signature|pat|jwt|bearer|session|session_?id|sid|webhook)(_?[0-9]+)?$"
)
_SHORT_FOR_PASSWORD = re.compile(r"(^|_)(pw|pass)(_?[0-9]+)?$")
_LOGIN_NAME = re.compile(r"(^|_)(log_?in|sign_?in|authenticate)$")
_QUERY_NAME = re.compile(r"^(key|code|sig|jwt|sid|session_?id)$|signature$|key_?id$", re.IGNORECASE)
_HEADER_NAME = re.compile(r"authorization$|cookie$", re.IGNORECASE)

_NAME = r"(?<![\w.-])(?P<name>[\w.-]{1,100})"
_QUOTE = r"""\\{0,3}["']"""  # escaped where one repr is inside another
_ASSIGNMENT = re.compile(
    rf"{_NAME}(?:{_QUOTE}\]?)?(?:: ?(?:str|bytes|Optional\[str\]|str \| None)(?= ?=))?"
    r"(?P<sign>[ \t]{0,20}(?:[=!:]=|=>|=|:(?!:|//))[ \t]{0,20})"
)
_FLAG = re.compile(
    rf"(?<![\w.-])(?!(?<=`)-\w)(?P<name>--?[\w.-]{{1,100}})(?P<sign>[ \t]{{1,20}}|{_QUOTE}, ?(?:default=)?)(?!-)"
)
_PAIR = re.compile(rf"""["'](?P<name>[A-Za-z][\w-]{{1,100}})(?P<sign>{_QUOTE}, ?(?:default=)?)(?=b?{_QUOTE})""")
_UNPACKING = re.compile(rf"(?<![\w.])(?P<names>(?:[\w.]{{1,50}}, ){{1,5}}[\w.]{{1,50}}) = \(?(?P<values>{_QUOTE}.*)")
_CALL = re.compile(r"(?<!\w)(\w{1,100})\(")
_STRING = re.compile(
    r"""[bfru]{0,2}(?:(?P<escaped>\\{1,3}["']|"{3}|'{3})(?P<raw>.*?)(?:(?P=escaped)|$)"""
    r"""|(?P<quote>["'`])(?P<plain>(?:\\.|(?!(?P=quote)).)*)(?P=quote)?)""",
    re.MULTILINE,
)
_STRING_OR_COMMENT = re.compile(r""""(?:\\.|[^"])*"?|'(?:\\.|[^'])*'?|#.*""")
_EXPRESSION_PART = re.compile(r"""["'()\[\]{},;#\n]""")
# The first string of these calls says where a secret is, or what is done to it.
_LOOKUP = re.compile(
    r"(?:get\w*|pop|setdefault|open|Path|input|(?:en|de)code|r?split|[lr]?strip|(?:starts|ends)with)\((?:[\w.]+, )?$"
)
_BARE_START = re.compile(r"""[^\s"'`&,;=:)}\\]*""")
_BARE_VALUE = re.compile(r"""(?:[^\s"'`&,;]|[&,;](?=[^\s"'`=]{1,40}(?:[\s"'`]|$)))*""")
_REST_OF_HEADER = re.compile(r"""[^\r\n"'\\]*""")
_SCHEME = re.compile(r"(?:Bearer|Basic|Token|Digest|Negotiate|Api-?Key|Bot) +", re.IGNORECASE)

# Values that stand for a secret, or say something about one.
_PLACEHOLDER = re.compile(r"\$\{[\w.:]+\}?|\$[A-Z_]+|%s|\.{3}|<.*>|\{[\w.]*\}?")
_SPECIAL_TOKEN = re.compile(r"\W?<.*|\|.*\||\\u\w{4}|\[[\w ]+\]?|\W*\w{0,2}\W*|-?[0-9.]{1,8}")
_EXPRESSION = re.compile(r"""(?:[A-Za-z_][\w.]{0,100})?[(\[{](?:\s?["']|[^\n]{0,100}?[)\]}]|$)""", re.MULTILINE)
_ATTRIBUTE = re.compile(r"[a-z_]+(?:\.[a-z_]+)+")
_VARIABLE_NAME = re.compile(r"[A-Z]+(?:_[A-Z]+)+")
_PLAIN_WORDS = re.compile(r"[A-Za-z_ .!?-]*")
_CONSTANT_OR_TYPE = re.compile(r"(none|null|true|false|str|bytes|bool|int|dict|optional|any)\.?", re.IGNORECASE)
_START_OF_A_CLAUSE = re.compile(
    r"(an?|the|this|that|it|you|your|is|are|was|no|not|to|or|and|if|in|for|with|when|must|should|cannot|can|please|use"
    r"|set|required|missing|invalid|expected|expired|failed|denied|empty|argument|option|flag)[.!]?",
    re.IGNORECASE,
)

_BEARER = re.compile(r"\b(?:[Bb]earer|Basic) +([\w.~+/=-]{6,})")
_PASSWORD_IN_A_SENTENCE = re.compile(
    r"""\b(?:password|pw|passphrase|secret|api key)(?: is| was)?:? +(["']?)([^\s"'`,;()]{4,})""", re.IGNORECASE
)
_KEY_IN_A_SENTENCE = re.compile(
    r"""(?<![a-z])(?:key|token|secret|password|credentials?|login)(?: [a-z]{1,12}){0,3}:? +["'`(]?"""
    r"([\w+/=-]{8,})(?![\w+/=-]|\.\w)",
    re.IGNORECASE,
)
_PASSWORD_OPTION = re.compile(
    r"""(?<![\w-])(?:-u|--user)["', =]{1,4}[\w.@-]{1,100}:(?![0-9]+\b)([^\s"']+)"""
    r"""|\b(?:login|sshpass|mysql)\b.{0,80}?[ "']-p["', ]{0,4}([^\s"']+)"""
)
_ELEMENT = re.compile(r"<(\w{1,100})>([^<]+)</")


def looks_secret(name: object) -> bool:
    """Whether a name, such as `api_key` or `--hf-token`, says that its value is a secret."""
    return _kind_of(str(name)) in (_Kind.SECRET, _Kind.TOKEN)


def may_name_a_secret(name: str) -> bool:
    return _kind_of(name) is not _Kind.ORDINARY


def is_secret_value(name: str, value: str) -> bool:
    """Whether all of `value` is a secret, given that it stands under `name`."""
    return _is_secret(_kind_of(name), value)


def spans(text: str, is_source: bool) -> Iterator[Span]:
    """Where `text` has a value that its name shows to be a secret."""
    for pattern in (_ASSIGNMENT, _FLAG, _PAIR):
        yield from _Reader(text, is_source).values_after(pattern)
    yield from _Reader(text, is_source).arguments_of_calls()
    yield from _in_unpackings(text)
    yield from _in_sentences(text)
    for found in _PASSWORD_OPTION.finditer(text):
        yield found.span(1 if found[1] else 2)
    for found in _ELEMENT.finditer(text):
        if is_secret_value(found[1], found[2]):
            yield found.span(2)


@lru_cache(maxsize=4096)
def _snake_case(name: str) -> str:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name[-100:])
    return re.sub(r"[^a-z0-9]+", "_", words.lower()).strip("_")


@lru_cache(maxsize=4096)
def _kind_of(name: str) -> _Kind:
    if name == "PWD" or "/" in name:  # the working directory, and a phase or a file
        return _Kind.ORDINARY
    words = _snake_case(name)
    if _ABOUT_A_SECRET.search(words):
        return _Kind.ORDINARY
    if _SECRET_NAME.search(words):
        return _Kind.SECRET
    if _TOKEN_NAME.search(words) and not _VOCABULARY_NAME.search(words):
        return _Kind.TOKEN
    if _SHORT_FOR_PASSWORD.search(words):
        return _Kind.PASSWORD
    if _DOUBTFUL_NAME.search(words):
        return _Kind.DOUBTFUL
    return _Kind.ORDINARY


def _is_secret(kind: _Kind, value: str) -> bool:
    if kind is _Kind.ORDINARY or not value.strip() or value.startswith(MASK) or _PLACEHOLDER.fullmatch(value):
        return False
    if kind is _Kind.DOUBTFUL:
        return " " not in value and could_be_a_key(value)
    if kind is _Kind.PASSWORD:
        return could_be_a_password(value) or _is_secret(_Kind.DOUBTFUL, value)
    if kind is _Kind.TOKEN:
        return not _SPECIAL_TOKEN.fullmatch(value[:100])
    return True


class _Reader:
    """Reads the values that follow names, from left to right."""

    def __init__(self, text: str, is_source: bool) -> None:
        self._text = text
        self._is_source = is_source
        self._masked_to = 0
        self._expressions_read_to = 0
        self._edges: list[int] | None = None  # where each string and comment starts and ends

    def values_after(self, pattern: re.Pattern[str]) -> Iterator[Span]:
        for found in pattern.finditer(self._text):
            kind = self._kind_in_place(found)
            if kind is _Kind.ORDINARY or found.end() < self._masked_to:
                continue
            string = _STRING.match(self._text, found.end())
            secrets = self._quoted(found, kind, string) if string else self._unquoted(found, kind)
            for start, end in secrets:
                self._masked_to = end
                yield start, end

    def arguments_of_calls(self) -> Iterator[Span]:
        """The strings in `login("me", "...")`, `BasicAuth("me", "...")` and `set_password("...")`."""
        for found in _CALL.finditer(self._text):
            kind = _kind_of(found[1])
            if _LOGIN_NAME.search(_snake_case(found[1])):
                kind = _Kind.SECRET
            if kind is not _Kind.ORDINARY:
                yield from self._strings_in_expression(found.end() - 1, kind, is_call=True)

    def _kind_in_place(self, found: re.Match[str]) -> _Kind:
        name, start = found["name"], found.start("name")
        kind = _kind_of(name)
        is_assigned = found["sign"] == "="
        is_in_a_query = is_assigned and self._text.endswith(("?", "&", "&amp;"), 0, start)
        if is_in_a_query and _QUERY_NAME.search(name):
            return _Kind.SECRET
        if is_assigned and name == "PWD" and self._text.endswith(";", 0, start):  # in a connection string
            return _Kind.SECRET
        if not is_assigned and self._text.endswith("/", 0, start):  # the end of a path
            return _Kind.ORDINARY
        return kind

    def _quoted(self, found: re.Match[str], kind: _Kind, string: re.Match[str]) -> Iterator[Span]:
        name, sign = found["name"], found["sign"].strip()
        start, end = _inside(string)
        if self._is_source and string["quote"] and self._is_code(string.end("quote")):
            return  # the quote ends a string, as in `"password: " + given`
        scheme = _SCHEME.match(self._text, start, end)
        if scheme:
            start = scheme.end()
        value = self._text[start:end]
        if found.re is _FLAG and value.startswith("-"):
            return
        if found.re is _PAIR:
            # ("HF_TOKEN", "...") sets a variable or a header, and ("token", "label") is a list of names.
            is_variable_or_header = name.isupper() or "-" in name or _HEADER_NAME.search(name)
            if not is_variable_or_header or _VARIABLE_NAME.fullmatch(value):
                kind = _Kind.PASSWORD if kind is _Kind.SECRET else _Kind.DOUBTFUL
        is_only_mentioned = sign in ("==", "!=") or string["quote"] == "`"
        if kind is _Kind.TOKEN and is_only_mentioned and _PLAIN_WORDS.fullmatch(value):
            kind = _Kind.DOUBTFUL
        if string[0].startswith("f") and kind is _Kind.TOKEN and "{" in value:
            kind = _Kind.DOUBTFUL
        if _is_secret(kind, value):
            yield start, end
        if self._text.startswith(("+", " +"), string.end()):  # as in `"Bearer " + "..."`
            yield from self._strings_in_expression(string.end(), kind)

    def _unquoted(self, found: re.Match[str], kind: _Kind) -> Iterator[Span]:
        text, start = self._text, found.end()
        if self._is_code(start):
            if found.re is _ASSIGNMENT:
                yield from self._strings_in_expression(start, kind)
            return
        scheme = _SCHEME.match(text, start)
        if scheme:
            start = scheme.end()
        value = text[start : _end_of(_BARE_START, text, start)]
        if _EXPRESSION.match(text, start):
            yield from self._strings_in_expression(start, kind)
            return
        is_passed_on = _ATTRIBUTE.fullmatch(value) and may_name_a_secret(value)  # as in `token=args.token`
        if is_passed_on:  # a default may follow
            yield from self._strings_in_expression(start, _Kind.PASSWORD)
            return
        if value == found["name"] or _CONSTANT_OR_TYPE.fullmatch(value) or is_path(value):
            return
        if found["sign"] != "=" and _START_OF_A_CLAUSE.fullmatch(value):
            return
        is_in_a_sentence = found.re is _ASSIGNMENT and found["sign"] != "="
        if kind is _Kind.TOKEN and is_in_a_sentence and _PLAIN_WORDS.fullmatch(value):  # "unexpected token: else"
            kind = _Kind.DOUBTFUL
        if not _is_secret(kind, value):
            return
        if _HEADER_NAME.search(found["name"]) and not scheme:
            yield start, _end_of(_REST_OF_HEADER, text, start)
        else:
            whole = text[start : _end_of(_BARE_VALUE, text, start)]
            yield start, start + len(whole.rstrip(")]}."))

    def _strings_in_expression(self, position: int, kind: _Kind, is_call: bool = False) -> Iterator[Span]:
        """The secrets among the strings of the Python expression that starts at `position`."""
        text = self._text
        if kind is _Kind.TOKEN:
            kind = _Kind.DOUBTFUL
        if position < self._expressions_read_to:
            return
        depth = 0
        while depth >= 0:
            part = _EXPRESSION_PART.search(text, position)
            if part is None:
                position = len(text)
                break
            position = part.end()
            string = _STRING.match(text, part.start())
            if string:
                position = string.end()
                if _is_secret_operand(text, string, kind):
                    yield _inside(string)
            elif part[0] in "([{":
                depth += 1
            elif part[0] in ")]}":
                depth -= 1
                if is_call and depth == 0:
                    break
            elif part[0] != "," or depth == 0:
                break
        self._expressions_read_to = position

    def _is_code(self, position: int) -> bool:
        """Whether `position` is in a line of Python, outside its strings and its comment."""
        if not self._is_source:
            return False
        if self._edges is None:
            self._edges = []
            for found in _STRING_OR_COMMENT.finditer(self._text):
                self._edges += found.span()
        return bisect_right(self._edges, position) % 2 == 0


def _is_secret_operand(text: str, string: re.Match[str], kind: _Kind) -> bool:
    """Whether a string in a secret's expression is the secret, and not where to look it up."""
    start, end = _inside(string)
    value = text[start:end]
    is_index = text.endswith("[", 0, string.start()) and text[string.start() - 2 : string.start() - 1].isalnum()
    is_dict_key = text.startswith(":", string.end())
    if is_index or is_dict_key or is_path(value):
        return False
    if _LOOKUP.search(text, max(string.start() - 60, 0), string.start()):
        kind = _Kind.DOUBTFUL
    return _is_secret(kind, value)


def _in_unpackings(text: str) -> Iterator[Span]:
    """As in `user, password = "me", "..."`. Which string goes with which name is not worked out."""
    for found in _UNPACKING.finditer(text):
        if any(_kind_of(name.strip()) in (_Kind.SECRET, _Kind.PASSWORD) for name in found["names"].split(",")):
            for string in _STRING.finditer(text, *found.span("values")):
                yield _inside(string)


def _in_sentences(text: str) -> Iterator[Span]:
    """As in "Bearer ...", "the password is ..." and "Incorrect API key provided: ..."."""
    for found in _BEARER.finditer(text):
        is_a_word = found[1].rstrip(".").isalpha() and (found[1].islower() or found[1].istitle())
        if could_be_a_key(found[1]) or (not found[0].startswith("Basic") and not is_a_word):
            yield found.span(1)
    for found in _PASSWORD_IN_A_SENTENCE.finditer(text):
        quote, value = found.groups()
        has_a_digit = any(character.isdigit() for character in value)
        if (quote or has_a_digit) and _is_secret(_Kind.SECRET, value) and not is_path(value):
            yield found.span(2)
    for found in _KEY_IN_A_SENTENCE.finditer(text):
        is_a_short_key = found[1].isalnum() and could_be_a_password(found[1]) and word_share(found[1]) < 0.7
        if is_a_short_key or (len(found[1]) >= 12 and could_be_a_key(found[1])):
            yield found.span(1)


def _inside(string: re.Match[str]) -> Span:
    return string.span("raw" if string["escaped"] else "plain")


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    found = pattern.match(text, start)
    return found.end() if found else start
