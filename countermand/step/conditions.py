"""`approve=` as a function of a call's arguments: by name, or all in one dict."""

import inspect
import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any

from countermand.model.errors import UsageError, clip, describe

Condition = Callable[..., object]
Approve = bool | Condition | tuple[Condition, ...]
"""Of several conditions, any one is enough."""

logger = logging.getLogger(__name__)

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def check(approve: Approve, names: Collection[str] | None = None) -> None:
    """Raise unless it could judge a call. `names` are all that a call can have, if known."""
    for condition in _conditions(approve):
        if not callable(condition):
            given = clip(repr(condition), 80)
            raise UsageError(f"approve is True, False or a function of the arguments, not {given}")
        bodies = (condition, type(condition).__call__)
        if any(inspect.iscoroutinefunction(f) or inspect.isasyncgenfunction(f) for f in bodies):
            raise UsageError("its approve= must not be async; it may only look at the arguments")
        try:
            parameters = inspect.signature(condition).parameters.values()
        except ValueError:
            raise UsageError("its approve= has no signature; wrap it in a lambda") from None
        if names is not None and not _takes_a_dict(condition, names):
            wanted = (
                p.name for p in parameters if p.kind not in _VARIADIC and p.default is p.empty
            )
            if unknown := [name for name in wanted if name not in names]:
                raise UsageError(
                    f"its approve= takes {unknown[0]!r}, which is none of its arguments "
                    f"({', '.join(names) or 'it has none'})"
                )


def is_met(tool: str, approve: Approve, values: Any, names: Collection[str]) -> bool:
    """A condition that gives no plain answer counts as met, so that no call runs unasked."""
    try:
        return approve is True or any(_holds(each, values, names) for each in _conditions(approve))
    except Exception as error:
        logger.warning("%s: its approve= failed, so a person is asked: %s", tool, describe(error))
        return True


def _conditions(approve: Approve) -> tuple[Condition, ...]:
    if approve is None or isinstance(approve, int):
        return ()
    return approve if isinstance(approve, tuple) else (approve,)


def _takes_a_dict(condition: Condition, names: Collection[str]) -> bool:
    parameters = list(inspect.signature(condition).parameters.values())
    needed = [p for p in parameters if p.kind in _VARIADIC or p.default is p.empty]
    if len(needed) != 1 or any(each.name in names for each in parameters):
        return False
    return needed[0].kind not in (inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.VAR_KEYWORD)


def _holds(condition: Condition, values: Any, names: Collection[str]) -> bool:
    if not isinstance(values, Mapping):
        found = condition(values)
    elif _takes_a_dict(condition, names):
        found = condition(dict(values))
    else:
        takes = inspect.signature(condition).parameters
        takes_all = any(each.kind == each.VAR_KEYWORD for each in takes.values())
        given = {name: each for name, each in values.items() if takes_all or name in takes}
        ordered = [given.pop(p.name) for p in takes.values() if p.kind == p.POSITIONAL_ONLY]
        found = condition(*ordered, **given)
    if inspect.isawaitable(found):
        getattr(found, "close", lambda: None)()
        raise UsageError("it gave something to await")
    return bool(found)
