"""Finds secrets by their form: vendors' keys, parts of URLs, private keys and long random strings.

Every pattern takes linear time: it starts only where a run of its characters starts, or it consumes all that it has
scanned, or its length is bounded.
"""

import re
from collections.abc import Iterator

from lightning_prof._secrets.values import Span, could_be_a_key, is_path, is_random, word_share

_WORD_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))"  # also after an escape, such as \n or %3D
_VENDOR_FORMS = (
    r"gh[pousr]_[A-Za-z0-9]{16,}|github_pat_\w{20,}",  # GitHub
    r"gl(?:pat|dt|rt|ptt|cbt)-[\w-]{16,}",  # GitLab
    r"(?:AKIA|ASIA)[A-Z0-9]{16,}",  # AWS
    r"AIza[\w-]{30,}|ya29\.[\w.-]{20,}|GOCSPX-[\w-]{20,}",  # Google
    r"xox[a-z]-[\w-]{10,}|xapp-[0-9]-[\w-]{10,}",  # Slack
    r"wandb_v1_\w{20,}|local-[0-9a-f]{40}",  # W&B
    r"[sr]k_(?:live|test)_[A-Za-z0-9]{10,}|whsec_[A-Za-z0-9]{16,}",  # Stripe
    r"pypi-AgE[\w-]{20,}|dckr_pat_[\w-]{20,}",  # PyPI, Docker
    r"dapi[0-9a-f]{32}|do[opr]_v1_[0-9a-f]{64}|key-[0-9a-f]{32}",  # Databricks, DigitalOcean, Mailgun
    r"(?<![\w-])SG\.[\w-]{16,}\.[\w-]{16,}",  # SendGrid
    r"(?:bot)?[0-9]{8,10}:AA[\w-]{30,}",  # Telegram
    r"(?<![_-])eyJ[\w-]{8,}={0,2}\.[\w=.-]{8,}",  # a JSON Web Token
)
_VENDOR_KEY = re.compile(f"{_WORD_START}(?:{'|'.join(_VENDOR_FORMS)})", re.ASCII)
# Ordinary names begin with these too, as `hf_hub_download` does: Hugging Face, Groq, Replicate and npm, then OpenAI
# and Anthropic, xAI, NVIDIA and Perplexity.
_PREFIXED = re.compile(
    _WORD_START + r"(?:(?:hf|api_org|gsk|r8|npm)_[A-Za-z0-9]{16,}|(?:sk|xai|nvapi|pplx)-[\w-]{16,})", re.ASCII
)
_LONG_RUN = re.compile(r"[A-Za-z0-9]{12}")
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----(.*?)(?:-----END|\Z)", re.DOTALL)

# A URL ends where one in its query begins.
_URL = re.compile(r"(?<![A-Za-z0-9])([A-Za-z0-9]{1,30})://((?:(?![A-Za-z0-9]{0,30}://)[^\s\"'<>`])*)")
# A password may hold a slash or an @, but a port is no password.
_USER_AND_PASSWORD = re.compile(r"([^/:?#\[]*):(?![0-9]+(?:[/?#]|$))([^@]*(?:@[^@?]*)*)@")
_GO_STYLE_LOGIN = re.compile(r"\w:([^\s:'\"]{1,100})@(?:tcp|unix)\(")  # as in me:...@tcp(host:3306)/database
_USER = re.compile(r"([^/:?#@]+)@")
_WEB_SCHEMES = ("http", "https", "ws", "wss")
_WEBHOOK = re.compile(r"(?<![a-z])(?:web)?hook(?:s|b2)?[./]|/services/T|/with/key/|hc-ping\.", re.IGNORECASE)
_URL_PART = re.compile(r"[\w-]{8,}", re.ASCII)

_SHORTEST_RANDOM = 20
_LONG_WORD = re.compile(r"(?<![\w+/.~-])[\w+/.~-]{20,}=*", re.ASCII)
_BETWEEN_DOTS = re.compile(r"[^.]{20,}")
_RANDOM_RUN = re.compile(r"[A-Za-z0-9]{20,}")
_BASE64 = re.compile(r"[A-Za-z0-9+/]{32,}=*")
_FOLDER_FIRST = re.compile(r"/*[a-z0-9]{3,}/")
_FILE_NAME = re.compile(r"\.[a-z][a-z0-9]{0,10}\.?$")
_HEX = re.compile(r"[0-9a-f]+|[0-9A-F]+")
_SHORTEST_HEX = 32
_COMPILER_NAME = re.compile(r"_{1,2}Z|[a-z][a-z2-7]{51}$|[A-Z2-7]{52}$")  # mangled C++, Inductor's and Triton's caches
_WANDB_KEY_LENGTH = 40
_DIGEST_WORD = re.compile(
    r"(?<![a-z])(?:sha|md5|hash(?:es)?|digest|checksum|fingerprint|etag|commit|revision|rev|git)(?![a-z])",
    re.IGNORECASE,
)
_ID_WORD = re.compile(r"(?<![a-z])(?:id|uuid|run|host|ref|version)\W{0,4}$", re.IGNORECASE)


def spans(text: str, name: str) -> Iterator[Span]:
    """Where `text` has the form of a secret. `name` is the key that it stands under, if any."""
    for found in _VENDOR_KEY.finditer(text):
        yield found.span()
    for found in _PREFIXED.finditer(text):
        if _LONG_RUN.search(found[0]) and word_share(found[0]) < 0.85:
            yield found.span()
    for found in _PRIVATE_KEY.finditer(text):
        yield found.span(1)
    for found in _GO_STYLE_LOGIN.finditer(text):
        yield found.span(1)
    for url in _URL.finditer(text):
        yield from _in_url(text, url)
    for word in _LONG_WORD.finditer(text):
        for start, end in _random_parts(text, word):
            if not _is_called_a_digest(text, start, end, name):
                yield start, end


def _in_url(text: str, url: re.Match[str]) -> Iterator[Span]:
    """The user's credentials, and the parts of the path that let anyone in who knows them."""
    start, end = url.span(2)
    is_web = url[1].lower().endswith(_WEB_SCHEMES)
    login = _USER_AND_PASSWORD.match(text, start, end)
    if login:
        yield login.span(2)
        if not login[2] or could_be_a_key(login[1]):
            yield login.span(1)
    else:
        login = _USER.match(text, start, end)
        # Other schemes have a plain name there, as in ssh://git@host and abfs://container@account.
        if login and (is_web or could_be_a_key(login[1])):
            yield login.span(1)

    path_start = text.find("/", login.end() if login else start, end)
    if not is_web or path_start < 0:
        return
    is_webhook = _WEBHOOK.search(url[2])
    for part in _URL_PART.finditer(text, path_start, end):
        is_a_key = _has_both_cases(part[0]) and _is_random_name(part[0])  # a commit or a blob has one case
        if is_webhook and (len(part[0]) >= _SHORTEST_RANDOM or could_be_a_key(part[0])):
            is_a_key = True
        if is_a_key:
            yield part.span()


def _random_parts(text: str, word: re.Match[str]) -> Iterator[Span]:
    """The random strings in a word. Paths and file names are full of hashes, and are left whole."""
    if "/" in word[0]:
        bare = word[0].rstrip(".")
        is_base64 = _BASE64.fullmatch(bare) and not is_path(bare) and not _FOLDER_FIRST.match(bare)
        if is_base64 and _has_both_cases(bare) and is_random(bare):
            yield word.start(), word.start() + len(bare)
        return
    is_in_a_windows_path = text.endswith("\\", 0, word.start()) and word[0][0] != "n"
    if is_in_a_windows_path or _FILE_NAME.search(word[0][-13:]):
        return
    for part in _BETWEEN_DOTS.finditer(text, *word.span()):
        if _HEX.fullmatch(part[0]):
            if len(part[0]) >= _SHORTEST_HEX and not part[0].isdigit() and len(set(part[0])) > 4:
                yield part.span()
        elif _is_random_name(part[0]):
            yield part.span()


def _is_random_name(name: str) -> bool:
    """Whether a string of letters, digits, dashes and underscores is random, or has a long random stretch."""
    if len(name) < _SHORTEST_RANDOM or _COMPILER_NAME.match(name) or name.startswith("0x"):
        return False
    for run in _RANDOM_RUN.findall(name):
        if not _HEX.fullmatch(run) and not _COMPILER_NAME.match(run) and is_random(run):
            return True
    # URL-safe base64 has a separator in 32 characters, and a name has far more.
    has_few_separators = name.count("_") + name.count("-") <= len(name) / 10
    return has_few_separators and len(name) >= 32 and _has_both_cases(name) and is_random(name)


def _has_both_cases(text: str) -> bool:
    """Whether each case has a fair share of it."""
    return min(sum(map(str.isupper, text)), sum(map(str.islower, text))) >= len(text) / 8


def _is_called_a_digest(text: str, start: int, end: int, name: str) -> bool:
    """Whether its key, or a word shortly before it, says that it is a hash or an id."""
    if _has_both_cases(text[start:end]):
        return False
    if _DIGEST_WORD.search(name.rpartition(".")[2]) or _ID_WORD.search(name):
        return True
    if _ID_WORD.search(text, max(start - 12, 0), start):
        return True
    if not _HEX.fullmatch(text, start, end):
        reach = 12
    elif end - start == _WANDB_KEY_LENGTH:  # a commit has just the same form
        reach = 40
    else:
        reach = 120  # as in "checksum mismatch: expected ..., got ..."
    return bool(_DIGEST_WORD.search(text, max(start - reach, 0), start))
