"""The variables in a server's entry, as hosts write them. Only a worker fills them in."""

import os
import re
from pathlib import Path

from countermand.model.errors import ConfigError

_VARIABLE = re.compile(
    r"\$\{(?:input:(?P<input>[^}]+)|(?P<env>env:)?(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^}]*))?"
    r"|(?P<other>[a-z]\w*:[A-Za-z][^}]*))\}",
    re.ASCII,
)
_ASSIGNMENT = re.compile(
    r"""^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*=[ \t]*(?:"([^"]*)"|'([^']*)'|(.*?)(?:[ \t]+#.*)?$)""",
    re.ASCII | re.MULTILINE,
)


def has_any(text: str) -> bool:
    return _VARIABLE.search(text) is not None


def names_in(text: str) -> list[str]:
    return [_name(found) for found in _VARIABLE.finditer(text) if not found["other"]]


def filled(key: str, text: str, is_a_script: bool = False) -> str:
    """In a script, a plain `${NAME}` is left to its shell. Raises ConfigError."""

    def value(found: re.Match[str]) -> str:
        if is_a_script and not (found["env"] or found["input"]):
            return found[0]
        if found["other"]:
            raise ConfigError(f"{key}: only an editor knows {found[0]}; write ${{env:NAME}}")
        if (given := os.environ.get(_name(found)) or found["default"]) is None:
            raise ConfigError(f"{key}: {found[0]} needs the variable {_name(found)}; export it")
        return given

    return _VARIABLE.sub(value, text)


def from_file(path: Path) -> dict[str, str]:
    """The lines `NAME=value` of a file such as `.env`. Raises ConfigError."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", None) or "it is not UTF-8"
        raise ConfigError(f"env_file: cannot read {path}: {why}") from None
    return {name: "".join(value).strip() for name, *value in _ASSIGNMENT.findall(text)}


def _name(found: re.Match[str]) -> str:
    """An editor would prompt for an input. Here `${input:api-key}` is the variable API_KEY."""
    return found["name"] or re.sub(r"\W", "_", found["input"]).upper()
