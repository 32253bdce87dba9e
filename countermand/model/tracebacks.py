"""Finds where in the user's own code an error was raised."""

import re
import sysconfig
from pathlib import PurePath

from countermand.model.errors import clip

_FRAME = re.compile(r'^\s*File "([^"<]+)", line (\d+)', re.MULTILINE)
_OURS = str(PurePath(__file__).parents[1])
_PYTHONS = sysconfig.get_path("stdlib")
_INSTALLED = re.compile(r"[/\\](?:site|dist)-packages[/\\](\w+)")


def place_in(traceback: str) -> str | None:
    """Such as `workflows/trip.py:12`: the innermost frame that is not a library's.

    If the user's code is itself installed, it is the package that Temporal or Countermand called.
    """
    frames = [(path, line) for path, line in _FRAME.findall(traceback) if _is_called_code(path)]
    own = [frame for frame in frames if _package(frame[0]) == _package(frames[0][0])]
    if not own:
        return None
    path, line = own[-1]
    return clip(f"{PurePath(*PurePath(path).parts[-2:]).as_posix()}:{line}", 200)


def _package(path: str) -> str | None:
    return found[1] if (found := _INSTALLED.search(path)) else None


def _is_called_code(path: str) -> bool:
    if (package := _package(path)) is not None:
        return package not in ("countermand", "temporalio")
    return not any(PurePath(path).is_relative_to(folder) for folder in (_OURS, _PYTHONS))
