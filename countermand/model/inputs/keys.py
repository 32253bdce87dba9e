"""Finds the keys in what a person typed that its type would silently pass over."""

import contextlib
import difflib
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import to_json

Path = tuple[str | int, ...]


def unknown_key(shape: Any, value: Any) -> tuple[Path, str] | None:
    """Where the first such key is, and what to say of it."""
    adapter: TypeAdapter[Any] = TypeAdapter(shape)
    try:
        adapter.validate_json(to_json(value), extra="forbid")
    except ValidationError as error:
        kinds = ("extra_forbidden", "unexpected_keyword_argument")
        for path in (fault["loc"] for fault in error.errors() if fault["type"] in kinds):
            if not _is_used(adapter, value, path):
                return path, f"there is no such key; {_advice(adapter, str(path[-1]))}"
    return None


def _is_used(adapter: TypeAdapter[Any], value: Any, path: Path) -> bool:
    """A model may allow extra keys, and another member of a union may have this one."""
    try:
        found = adapter.dump_python(adapter.validate_json(to_json(value)), by_alias=True)
    except ValidationError:
        return False
    for key in path[:-1]:
        with contextlib.suppress(LookupError, TypeError):  # A union's member is in the path too.
            found = found[key]
    return isinstance(found, dict) and path[-1] in found


def _advice(adapter: TypeAdapter[Any], key: str) -> str:
    known: dict[str, str] = {}
    with contextlib.suppress(PydanticUserError):
        schema = adapter.json_schema()
        for each in (schema, *schema.get("$defs", {}).values()):
            known |= {name.lower(): name for name in each.get("properties", ()) if name != key}
    near = difflib.get_close_matches(key.lower(), known, 1)
    return f"did you mean {known[near[0]]}?" if near else "check its spelling and indentation"
