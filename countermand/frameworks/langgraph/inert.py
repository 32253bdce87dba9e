"""Tells from its bytecode that a function does nothing to the world.

Code can act only through something from outside it, or through a method of its arguments. Whatever
is not known here to be safe may act. A wrong no costs a step or a declaration, and nothing more.
"""

import builtins
import dataclasses
import dis
import enum
import inspect
import re
import sys
from collections import deque
from collections.abc import Collection, Mapping
from datetime import datetime
from decimal import Decimal
from types import CodeType, FrameType
from typing import Any, is_typeddict

from langchain_core.language_models import BaseChatModel
from langchain_core.prompts import BasePromptTemplate
from langchain_core.runnables import RunnableBinding, RunnableSequence
from langchain_core.tools import BaseTool
from langgraph.func import _TaskFunction
from langgraph.prebuilt import tools_condition
from langgraph.pregel import Pregel
from langgraph.types import interrupt
from pydantic import BaseModel

from countermand import Effect, current_step, step_key
from countermand.frameworks.langgraph.code import DATA, UNKNOWN, closure, is_librarys

_COMPUTING = re.compile(
    r"(json|re|math|decimal|textwrap|typing|itertools|logging|langchain_core\.messages"
    r"|langgraph\.types)(\.|$)"
)
_VARYING = re.compile(r"(uuid|time|_?datetime|_?random|langgraph\.runtime)(\.|$)")
_RECORDED = (BaseChatModel, BasePromptTemplate, BaseTool, _TaskFunction)
_FOR_STEPS = {id(interrupt), id(step_key), id(current_step)}
_BUILTINS_THAT_ACT = {"open", "exec", "eval", "input", "setattr", "__import__", "globals", "super"}
_METHODS = {
    *(
        name
        for kind in (str, dict, set, Decimal, datetime, re.Pattern, re.Match)
        for name in dir(kind)
    ),
    *("append", "extend", "sort", "debug", "info", "warning", "error", "model_dump", "model_copy"),
    *("model_dump_json", "override", "invoke", "ainvoke", "bind_tools", "with_structured_output"),
    *("result", "text", "emit", "progress"),
}
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")


def only_computes(function: object) -> bool:
    """Whether it is certain to do nothing but work out a value from its arguments."""
    return _Reader(in_step=False).allows(function)


def cannot_act(function: object) -> bool:
    """Whether all that it does in a step is to compute, to ask a model, or what is recorded."""
    return _Reader(in_step=True).allows(function)


def has_not_acted(frame: FrameType, offset: int, is_in_graph: bool) -> bool:
    """As `cannot_act`, of what a frame has run so far. It may have paused inside a graph."""
    code, end = frame.f_code, offset
    instructions = list(dis.get_instructions(code))
    for each in instructions:  # A loop may have been round already. An `await` is none.
        if each.opname.endswith("JUMP_BACKWARD") or "JUMP_BACKWARD_IF" in each.opname:
            end = each.offset if each.argval <= end < each.offset else end
    calls = [each for each in instructions if each.opname.startswith("CALL")]
    # In `send(interrupt(...))`, `send` has been loaded and not yet called.
    waiting = {_start(each) for each in calls if each.offset > end}
    waiting -= {_start(each) for each in calls if each.offset <= end} | {None}
    skipped = {e.offset for e in instructions if e.offset > end or _start(e) in waiting}
    given = {name: frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount]}
    outer = {name: value for name, value in given.items() if callable(value)}
    outer |= {name: frame.f_locals.get(name, UNKNOWN) for name in (*code.co_freevars, "self")}
    return _Reader(True, graphs=is_in_graph).reads(code, frame.f_globals, outer, skipped)


def _start(instruction: dis.Instruction) -> tuple[int | None, int] | None:
    place = instruction.positions
    return None if place is None or place.col_offset is None else (place.lineno, place.col_offset)


class _Reader:
    def __init__(self, in_step: bool, graphs: int = 0) -> None:
        self._in_step, self._graphs = in_step, graphs
        self._seen: set[int] = set()

    def allows(self, value: Any) -> bool:
        if isinstance(value, DATA) or value is tools_condition:
            return True
        if isinstance(value, tuple | frozenset):
            return all(map(self.allows, value))
        if isinstance(value, Pregel):
            self._graphs -= 1
            return self._graphs >= 0
        if isinstance(value, RunnableBinding):
            return self.allows(value.bound)
        if isinstance(value, RunnableSequence):
            return self.allows(tuple(value.steps))
        if isinstance(value, _RECORDED) or Effect.of(value) or id(value) in _FOR_STEPS:
            return self._in_step
        if getattr(builtins, name := str(getattr(value, "__name__", "")), UNKNOWN) is value:
            return name not in _BUILTINS_THAT_ACT
        owner = getattr(value, "__self__", value)
        module = getattr(value, "__module__", None) or getattr(owner, "__module__", "")
        if _COMPUTING.match(module) or (self._in_step and _VARYING.match(module)):
            return True
        if isinstance(value, type):
            return _is_for_data(value)
        function = value.__func__ if inspect.ismethod(value) else value
        if not inspect.isfunction(function) or is_librarys(module):
            return False
        if id(function) in self._seen:
            return True
        self._seen.add(id(function))
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        outer = closure(function) | {"self": owner}
        return self.allows(defaults) and self.reads(function.__code__, function.__globals__, outer)

    def reads(
        self,
        code: CodeType,
        names: Mapping[str, Any],
        outer: Mapping[str, Any],
        skipped: Collection[int] = (),
    ) -> bool:
        left = deque(e for e in dis.get_instructions(code) if e.offset not in skipped)
        while left:
            operation, name = (instruction := left.popleft()).opname, instruction.argval
            value, loaded = None, name if type(name) is tuple else (name,)
            if isinstance(name, CodeType) and not self.reads(name, names, outer):
                return False
            if operation == "LOAD_CONST":
                continue
            if operation in ("IMPORT_NAME", "STORE_GLOBAL") or "store" in loaded:
                return False
            if operation == "STORE_DEREF" and name in outer:
                return False
            if _is_method(instruction) and name not in _METHODS:
                return False
            if operation == "LOAD_GLOBAL":
                value = names.get(name, getattr(builtins, name, UNKNOWN))
            elif operation.startswith(("LOAD_DEREF", "LOAD_FAST")):
                value = next((outer[each] for each in loaded if each in outer), None)
            while not self.allows(value):  # Such as a module: then what matters is its attribute.
                if isinstance(value, Pregel) or not left or left[0].opname not in _ATTRIBUTES:
                    return False
                value = _attribute(value, left.popleft().argval)
        return True


def _is_method(instruction: dis.Instruction) -> bool:
    if sys.version_info < (3, 12):
        return instruction.opname == "LOAD_METHOD"
    return instruction.opname == "LOAD_ATTR" and bool((instruction.arg or 0) & 1)


def _is_for_data(kind: type) -> bool:
    is_plain = issubclass(kind, BaseException | enum.Enum | BaseModel) or is_typeddict(kind)
    return (is_plain or dataclasses.is_dataclass(kind)) and not hasattr(kind, "invoke")


def _attribute(owner: object, name: str) -> Any:
    if isinstance(inspect.getattr_static(owner, name, None), property):
        return UNKNOWN
    return getattr(owner, name, UNKNOWN)
