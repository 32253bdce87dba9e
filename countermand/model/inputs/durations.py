"""Lengths of time as people write them: `300`, `90s`, `1h30m`, `1 hour`, or a `timedelta`."""

import re
from datetime import timedelta
from typing import Annotated

from pydantic import BeforeValidator

Duration = timedelta | float | str

_SPELLINGS = {
    0.001: "ms msec millisecond milliseconds",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
    604800: "w week weeks",
}
_UNITS = {"": 1.0} | {word: size for size, words in _SPELLINGS.items() for word in words.split()}
_NUMBER = r"(\d+(?:\.\d+)?|\.\d+)"
_UNIT = "|".join(sorted(filter(None, _UNITS), key=len, reverse=True))
_TERM = re.compile(rf"{_NUMBER}\s*({_UNIT}|)")
_WHOLE = re.compile(rf"{_NUMBER}|({_NUMBER}\s*({_UNIT})(,? and |,? *))+")
_LONGEST = 3650 * 86400


def seconds(value: object) -> float:
    """The length of `value` in seconds. Raises ValueError if it is not a length of time."""
    if isinstance(value, timedelta):
        total = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        total = value
    elif isinstance(value, str) and _WHOLE.fullmatch(text := value.strip().lower()):
        total = sum(float(number) * _UNITS[unit] for number, unit in _TERM.findall(text))
    else:
        raise ValueError(f"{value!r} is not a duration; write it like 500ms, 90s, 5m, 2h or 300")
    if not 0 <= total <= _LONGEST:
        raise ValueError(f"a duration must be between 0 and 10 years, not {value!r}")
    return float(total)


Seconds = Annotated[float, BeforeValidator(seconds)]
