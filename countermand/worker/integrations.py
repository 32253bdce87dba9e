"""Works out the plugins that the agents in some modules need, so that nobody has to list them."""

import contextlib
import importlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import CodeType, ModuleType
from typing import Any

from countermand.model import names
from countermand.saga._sdk import activity_name

_INTEGRATIONS = {
    "countermand.frameworks.pydantic_ai": {"pydantic_ai.agent"},
    "countermand.frameworks.openai_agents": {"agents.run"},
    "countermand.frameworks.langgraph": {
        *("langgraph.graph.state", "langgraph.pregel.main", "langchain.agents.factory"),
        "langgraph.prebuilt.chat_agent_executor",
    },
}
"""Each has a `plugins_for`. Beside it are the modules of its framework that run a loop."""


def plugins_for(
    modules: Mapping[str, ModuleType], code: Iterable[Callable[..., Any]], listed: Sequence[Any]
) -> list[Any]:
    """An integration is in use if a module names it, or if a delegation's `code` runs its loop."""
    values = [each for module in modules.values() for each in _within(vars(module).values())]
    in_use = {".".join(_home(each).split(".")[:3]) for each in values} & _INTEGRATIONS.keys()
    reached = {_home(each) for each in _reached(list(code), modules)}
    plugins: list[Any] = []
    for integration, loops in _INTEGRATIONS.items():
        if integration in in_use or loops & reached:
            with contextlib.suppress(ImportError):  # Its extra is not installed.
                plugins += importlib.import_module(integration).plugins_for(modules, values, listed)
    return plugins


def _home(value: object) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    if inspect.ismethod(value):
        return _home(value.__self__)
    return (
        value if isinstance(value, type) or inspect.isfunction(value) else type(value)
    ).__module__


def _within(values: Iterable[Any]) -> Iterator[Any]:
    for value in list(values):
        yield value
        if type(value) in (list, tuple, dict):
            yield from value.values() if type(value) is dict else value


def _reached(functions: list[Any], modules: Mapping[str, ModuleType]) -> Iterator[Any]:
    """The globals that these functions name, and those of the workflow code that they call."""
    seen: set[int] = set()
    while functions:
        function = functions.pop()
        if id(function) in seen or not inspect.isfunction(function):
            continue
        seen.add(id(function))
        used = set(_names_in(function.__code__))
        found = [function.__globals__[name] for name in used if name in function.__globals__]
        for module in [each for each in found if isinstance(each, ModuleType)]:
            found += [value for name, value in vars(module).items() if name in used]
        for value in _within(found):
            yield value
            if _home(value) not in modules or isinstance(value, ModuleType):
                continue
            own = value if isinstance(value, type) else type(value)
            called = [value] if inspect.isfunction(value) else vars(own).values()
            functions += [
                each
                for each in called
                if activity_name(each) is None and not hasattr(each, names.EFFECT_MARK)
            ]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
