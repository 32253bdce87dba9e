"""Finds what a user's nodes and tools are made of, and what they refer to."""

import enum
import functools
import inspect
import logging
import re
import sys
from collections.abc import Callable, Iterable
from types import CodeType, ModuleType
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import RunnableBinding, RunnableLambda, RunnableSequence
from langchain_core.runnables.fallbacks import RunnableWithFallbacks
from langchain_core.tools import BaseTool
from langgraph._internal._runnable import RunnableCallable
from langgraph.func import _TaskFunction
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel

from countermand import Effect

_LIBRARIES = re.compile(
    r"(langchain|langchain_core|langgraph|langsmith|countermand|asyncio|concurrent|contextlib"
    r"|threading|greenback|outcome|pydantic)(\.|$)"
)
DATA = (type(None), bool, int, float, str, bytes, enum.Enum, re.Pattern, logging.Logger)
_MANY = 1000
UNKNOWN = object()


def is_librarys(module: str | None) -> bool:
    return bool(_LIBRARIES.match(module or ""))


def is_middleware(value: object) -> bool:
    """By name, for LangChain need not be installed."""
    return any(each.__name__ == "AgentMiddleware" for each in type(value).__mro__)


def function_of(value: Any) -> Any:
    """The function that a node, an edge or a tool was made of."""
    if isinstance(value, RunnableWithFallbacks):  # It would evaluate its parts' annotations.
        return None
    if isinstance(value, BaseTool) and not hasattr(value, "coroutine"):
        return value._run if type(value)._arun is BaseTool._arun else value._arun
    later = getattr(value, "coroutine", None) or getattr(value, "afunc", None)
    at_once = getattr(value, "func", None)
    return at_once if later is None or getattr(later, "__wrapped__", 0) is at_once else later


def reachable(root: object, stop_at: Callable[[object], bool] = lambda _: False) -> list[Any]:
    """What `root` refers to, at any depth, as far as can be told without running it."""
    found, seen = [root], {id(root)}
    for value in found:
        if value is root or not stop_at(value):
            for part in _parts(value):
                if id(part) not in seen and not isinstance(part, DATA):
                    seen.add(id(part))
                    found.append(part)
    return found


def callbacks(*roots: object) -> dict[str, Any]:
    """By name, the user's functions that a library's code was given. A middleware's are not."""

    def is_end(value: object) -> bool:
        is_hook = is_middleware(value.__self__ if inspect.ismethod(value) else value)
        return is_hook or isinstance(value, type | BaseChatModel | BaseTool | ToolNode | Pregel)

    def is_users(value: Any) -> bool:
        if not callable(value) or is_end(value):
            return False
        function = value.__func__ if inspect.ismethod(value) else value
        is_function = inspect.isfunction(function)
        home = function.__globals__.get("__name__") if is_function else type(function).__module__
        package = str(home).partition(".")[0]
        is_theirs = package in sys.stdlib_module_names or package.startswith("langchain_")
        return not (is_theirs or is_librarys(package))

    found = filter(is_users, reachable(roots, lambda value: is_end(value) or is_users(value)))
    return {getattr(each, "__name__", type(each).__name__): each for each in found}


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple | dict):
        some = value.values() if isinstance(value, dict) else value
        return list(some) if len(value) <= _MANY else ()
    if inspect.ismethod(value):
        return value.__self__, value.__func__
    if inspect.isfunction(value):
        names = () if is_librarys(value.__globals__.get("__name__")) else _names(value.__code__)
        return [*closure(value).values(), *(value.__globals__.get(name) for name in names)]
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, Pregel):
        return [node.bound for node in value.nodes.values()]
    if isinstance(value, RunnableCallable | RunnableLambda | BaseTool | _TaskFunction):
        own = (value.tools_by_name, wrapper_of(value)) if isinstance(value, ToolNode) else ()
        return function_of(value), *own
    holds = (RunnableBinding, RunnableSequence, RunnableWithFallbacks)
    is_the_users = not isinstance(value, type | ModuleType | BaseChatModel) and callable(value)
    if isinstance(value, holds) or is_middleware(value) or is_the_users:
        return list(getattr(value, "__dict__", {}).values())
    return ()


def wrapper_of(node: ToolNode) -> Any:
    return node._awrap_tool_call or node._wrap_tool_call


def _names(code: CodeType) -> list[str]:
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    return [*code.co_names, *(name for each in inner for name in _names(each))]


def closure(function: Any) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:
            found[name] = UNKNOWN
    return found


def with_defaults(function: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """The undo of an `@effect` function is also given the arguments that a model left out."""
    parameters = inspect.signature(function).parameters.values() if Effect.of(function) else ()
    return {p.name: p.default for p in parameters if p.default is not p.empty} | arguments
