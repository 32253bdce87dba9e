"""A run's labels: pairs of text, given at its start, by which it can be listed and cancelled."""

from typing import Annotated
from urllib.parse import quote

from pydantic import AfterValidator

from countermand.model import names
from countermand.model.errors import clip

_MOST, _KEY_LENGTH, _VALUE_LENGTH = 16, 63, 200
_TERM_BYTES = 100
"""All the terms of a run must fit in Temporal's 2 KB for one search attribute."""


def _checked(labels: dict[str, str]) -> dict[str, str]:
    if len(labels) > _MOST:
        raise ValueError(f"give at most {_MOST} labels")
    for key, value in labels.items():
        if not _is_text(key, _KEY_LENGTH) or "=" in key:
            raise ValueError(
                f"{clip(key, 80)!r} cannot be a label's key: use 1 to {_KEY_LENGTH} printable "
                "characters, with no '=' and no space at either end"
            )
        if not _is_text(value, _VALUE_LENGTH):
            raise ValueError(
                f"the label {key} needs a value of 1 to {_VALUE_LENGTH} printable characters, "
                "with no space at either end"
            )
    return labels


def _is_text(text: str, length: int) -> bool:
    return 0 < len(text) <= length and text.isprintable() and text == text.strip()


Labels = Annotated[dict[str, str], AfterValidator(_checked)]


def search_terms(labels: dict[str, str]) -> list[str]:
    """`key=value`, percent-encoded, so that no label can be read as part of a query."""
    terms = (
        f"{quote(key, safe='/:@')}={quote(value, safe='/:@')}" for key, value in labels.items()
    )
    return [names.fitted(term, _TERM_BYTES) for term in terms]
