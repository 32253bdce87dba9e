"""Reads JSON from an agent, which may have any shape."""

import math
from typing import Any

Json = dict[str, Any]

_DEEPEST = 32


def fields(value: object) -> Json:
    """`value` if it is an object, and otherwise an empty one."""
    return value if isinstance(value, dict) else {}


def items(value: object) -> list[Json]:
    """The objects in `value`, if it is an array."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def string(value: object) -> str:
    return value if isinstance(value, str) else ""


def storable(value: Any, depth: int = 0) -> Any:
    """`value`, less what JSON cannot carry."""
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, dict | list) and depth >= _DEEPEST:
        return "[nested too deeply]"
    if isinstance(value, dict):
        return {storable(key): storable(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [storable(item, depth + 1) for item in value]
    return value
