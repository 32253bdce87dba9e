"""Which parts of an activity's arguments a resumed run compares with those of the old run."""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

Extract = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Comparison:
    by: Extract
    occasion: Extract | None


_by_pattern: dict[str, Comparison] = {}


def compare_arguments(matching: str, by: Extract, *, occasion: Extract | None = None) -> None:
    """Have a resume compare activities whose type is `matching` by `by(arguments)`.

    Each function gets the arguments as JSON, must not change them, and gives JSON. `occasion`
    tells equal calls apart, so their steps' numbers need not. It does not count for irreversible
    work. Call this before any worker starts.
    """
    _by_pattern[matching] = Comparison(by, occasion)
    comparison_for.cache_clear()


@lru_cache(1024)
def comparison_for(activity: str) -> Comparison | None:
    return next((c for p, c in list(_by_pattern.items()) if fnmatchcase(activity, p)), None)
