"""Finds where in the user's own code an error was raised, and keeps its causes finite."""

import re
import sysconfig

from countermand.model.errors import clip

_FRAME = re.compile(r'^\s*File "([^"<]+)", line (\d+)', re.MULTILINE)
_OURS = __file__.replace("\\", "/").rsplit("/", 2)[0] + "/"
_PYTHONS = sysconfig.get_path("stdlib").replace("\\", "/") + "/"
_INSTALLED = re.compile(r"/(?:site|dist)-packages/(\w+)")


def cut_cycle(error: BaseException) -> None:
    """After `raise e from e`, Temporal would follow the causes for seconds, and lose the error."""
    seen = {id(error)}
    while earlier := error.__cause__ or (not error.__suppress_context__ and error.__context__):
        if id(earlier) in seen:
            error.__cause__ = None  # Which suppresses its context too.
            return
        seen.add(id(error := earlier))


def place_in(traceback: str) -> str | None:
    """Such as `workflows/trip.py:12`: the innermost frame that is not a library's.

    If the user's code is itself installed, it is the package that Temporal or Countermand called.
    """
    found = _FRAME.findall(traceback.replace("\\", "/"))
    frames = [(path, line) for path, line in found if _is_called_code(path)]
    own = [frame for frame in frames if _package(frame[0]) == _package(frames[0][0])]
    if not own:
        return None
    path, line = own[-1]
    return clip(f"{'/'.join(path.split('/')[-2:])}:{line}", 200)


def _package(path: str) -> str | None:
    return found[1] if (found := _INSTALLED.search(path)) else None


def _is_called_code(path: str) -> bool:
    if (package := _package(path)) is not None:
        return package not in ("countermand", "temporalio", "greenback", "outcome")
    return not path.startswith((_OURS, _PYTHONS))
