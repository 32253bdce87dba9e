"""Tells a secret from a setting, by the name and the value of a variable or a header.

Masking a setting would corrupt every reply that has the same word in it.
"""

import re
from urllib.parse import unquote

_SECRET = r"(\w*(KEY|TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE)|PASS|CREDENTIALS?|AUTHORIZATION)"
_ENDS_IN_SECRET = re.compile(rf"((^|_)({_SECRET}|AUTH|COOKIE|PAT|PIN|DSN)|_PWD)(_ID|_?\d+)?$")
_HAS_SECRET = re.compile(rf"(^|_){_SECRET}(_|$)|_HEADERS$")
# Git refuses to run without the first. The others are long, and public.
_SETTING = re.compile(
    r"^GIT_CONFIG_KEY_\d+$|(^|_)(SHA|COMMIT|REVISION|VERSION|MODEL|REGION|HOST|HOSTNAME|ADDRESS"
    r"|NAME|USER|PROJECT|PROXY|DATE|LANG|TERM|TZ|COLORS)$|^LC_"
    r"|(?<!KEY)(?<!SECRET)(?<!SESSION)_ID$"
)
_SWITCH = re.compile(r"|[01]|true|false|yes|no|on|off|none|null", re.IGNORECASE)
_PLAIN = re.compile(r"[A-Za-z]{0,11}|[\d.]{0,11}")
# A key in base64 may begin with a slash too.
_PATH = re.compile(r"(?!(?=.*[A-Za-z0-9+]{14})[A-Za-z0-9+/]+=*$)(~|\.{0,2})/.*")
_MIXED_RUN = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{12}")
_LETTER_BY_DIGIT = re.compile(r"[A-Za-z](?=\d)|\d(?=[A-Za-z])")
_PLAIN_URL = re.compile(r"\w+://[^?#@\s]*")
_LOGIN = re.compile(r"://([^\s/:@]*:([^\s/]+))@")
_SCHEME = re.compile(r"^(Bearer|Basic|Token|ApiKey) +", re.IGNORECASE)


def secrets_in(name: str, value: str) -> list[str]:
    """What is surely secret in a value: all of it, the password of a URL, or nothing."""
    name, value = _upper(name), bare(value)
    if logins := _LOGIN.findall(value):
        # A password such as `postgres` is also the name of the scheme, and of the user.
        return [login if is_plain(word) else unquote(word) for login, word in logins]
    if _SETTING.search(name) or _SWITCH.fullmatch(value) or _PATH.fullmatch(value):
        return []
    if name.endswith("AUTHORIZATION"):
        return value.split()[-1:]
    return [value] if _ENDS_IN_SECRET.search(name) or _looks_random(value) else []


def may_be_secret(name: str, value: str) -> bool:
    """Whether neither its name nor its value shows it to be a setting."""
    is_a_place = _PATH.fullmatch(value) or _PLAIN_URL.fullmatch(value)
    return not (is_plain(value) or is_a_place or _SETTING.search(_upper(name)))


def gives_access(name: str, value: str) -> bool:
    """Whether it is a secret, or may say where one is."""
    is_named_so = _HAS_SECRET.search(_upper(name)) and not _SETTING.search(_upper(name))
    return bool(is_named_so or secrets_in(name, value))


def is_plain(value: str) -> bool:
    """Whether it is one ordinary word, or a number."""
    return bool(_PLAIN.fullmatch(value))


def bare(value: str) -> str:
    """Less the `Bearer` of a header."""
    return _SCHEME.sub("", value.strip())


def _looks_random(value: str) -> bool:
    changes = (len(_LETTER_BY_DIGIT.findall(word)) for word in value.split())
    return bool(_MIXED_RUN.search(value)) or max(changes, default=0) >= 6


def _upper(name: str) -> str:
    return name.upper().replace("-", "_")
