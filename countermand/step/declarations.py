"""What a function does to the world, and what the ledger keeps of a call of it."""

import inspect
import json
import typing
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, TypeVar

from pydantic import TypeAdapter
from pydantic_core import to_json, to_jsonable_python

from countermand.model import effect_calls, limits, names
from countermand.model.errors import UsageError, describe
from countermand.model.inputs.durations import Duration
from countermand.model.questions import OnDecline, check_on_decline
from countermand.model.values import Undo, portable, with_sorted_sets
from countermand.saga.work import step
from countermand.saga.work.base import time_limit
from countermand.step import conditions
from countermand.step.parameters import Parameters

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Effect:
    """What a tool does to the world, and so how each call of it is run."""

    undo: Callable[..., object] | None = None
    """An activity that takes `Undo[arguments, result]`. Both are JSON, and the arguments are by
    name, so a pydantic model can stand for them.
    """
    read_only: bool = False
    irreversible: bool = False
    approve: conditions.Approve = False
    """Ask a person before each call, or each for whose arguments this function is true.

    It takes any of them by name, or one dict of them all, and is not async. If it raises, the
    person is asked.
    """
    on_decline: OnDecline = "cancel"
    """A no cancels the run, or else the call gives a text that says so."""
    on_cancel: Literal["wait", "interrupt"] = "wait"
    """By default a cancel waits for the call. `"interrupt"` ends an async one at once."""
    timeout: Duration | None = None
    """A call that takes longer fails, and is undone."""
    undo_timeout: Duration | None = None
    undo_attempts: int | None = None
    in_workflow: bool = False
    """The tool is workflow code, which acts through `current_saga()`."""

    @staticmethod
    def of(function: object) -> "Effect | None":
        """What `@effect` has declared of this function, if anything."""
        declared = getattr(function, names.EFFECT_MARK, None)
        return declared.effect if isinstance(declared, Declared) else None

    @property
    def is_declared(self) -> bool:
        return self.undo is not None or self.read_only or self.irreversible

    def check(self, name: str, arguments: Collection[str] | None = None) -> None:
        """Raise unless a tool called `name` could be run so. `arguments` are all that it takes."""
        try:
            conditions.check(self.approve, arguments)
            check_on_decline(self.on_decline)
            step.cancel_fields("it", self.on_cancel, self.undo, vars(self))
            time_limit("timeout", self.timeout)
            if self.undo is not None:
                step.undo_options(self.undo, self.undo_timeout, self.undo_attempts)
                takes = step.signature(self.undo).arguments[0]
                if (typing.get_origin(takes) or takes) not in (None, Any, Undo):
                    raise UsageError(f"its undo must take an Undo, and takes {takes}")
        except UsageError as error:
            raise UsageError(f"the effect of {name}: {error}") from None

    def question(self, name: str, arguments: Any) -> str:
        return f"Run {name} with {json.dumps(arguments, ensure_ascii=False)}?"

    def undo_misfit(self, arguments: dict[str, Any]) -> str | None:
        """Why its undo could not take these."""
        trial = {"input": arguments, "result": None, "step_key": "", "reason": {"code": ""}}
        try:
            _takes(self.undo).validate_json(to_json(trial))
        except Exception as error:
            return describe(error)
        return None


@lru_cache(maxsize=256)
def _takes(undo: Callable[..., object] | None) -> TypeAdapter[Any]:
    return TypeAdapter((undo and step.signature(undo).arguments[0]) or Any)


class Declared:
    """A function with its Effect."""

    def __init__(self, function: Callable[..., Any], effect: Effect, omit: Collection[str]) -> None:
        self.function, self.effect = function, effect
        self.name = _name_of(function)[: limits.NAME_LENGTH - 8]
        self.id = f"{function.__module__}:{function.__qualname__}"
        self.signature = inspect.signature(function)
        self.parameters = Parameters(function, omit)
        self.editable: tuple[Parameters | None, Mapping[str, Any] | None] = self.parameters, None
        """What a person's changes to a call must fit: parameters, a JSON schema, or both."""
        inner = inspect.unwrap(function)
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise UsageError(f"the effect of {self.name}: a generator has no one result to undo")
        if unknown := set(omit) - self.signature.parameters.keys():
            raise UsageError(f"the effect of {self.name}: it has no argument {min(unknown)!r}")
        effect.check(self.name, None if self.parameters.takes_any else self.parameters.names)

    def arguments(self, given: inspect.BoundArguments) -> dict[str, Any]:
        """By name, as JSON. Raises unless its undo could take them."""
        found: dict[str, Any] = {}
        for name, parameter in self.signature.parameters.items():
            value = given.arguments.get(name, parameter.default)
            if value is parameter.empty or self.parameters.omits(name, value):
                continue
            try:
                value = _as_json(value)
                value = with_sorted_sets(given.arguments.get(name)) or value
            except Exception:
                if name not in given.arguments:
                    continue
                raise UsageError(
                    f"{self.name} was not run: its argument {name!r} is a {type(value).__name__}, "
                    f"which is not JSON; if no undo needs it, give @effect omit=[{name!r}]"
                ) from None
            found |= value if parameter.kind == parameter.VAR_KEYWORD else {name: value}
        if why := self.effect.undo_misfit(found):
            raise UsageError(f"{self.name} was not run: its undo cannot take its arguments: {why}")
        return found

    def finished(self, returned: T) -> T:
        """Raises if the function has only prepared its work, which no key or undo would cover."""
        body: object = returned
        if type(returned).__module__ == "contextlib":
            body = getattr(returned, "gen", None)
        is_lazy = inspect.isgenerator(body) or inspect.isasyncgen(body)
        if inspect.iscoroutine(returned):
            returned.close()
        elif not is_lazy or self.effect.read_only:
            return returned
        raise UsageError(
            f"{self.name} gave a {type(returned).__name__}, whose work would come after the call "
            "has ended; do all of it before returning, and put @effect right above the `def`"
        )

    def result(self, returned: object) -> Any:
        """As JSON, where any object stands as its text. An undo that cannot take that fails."""
        if self.effect.read_only:
            return None
        try:
            return _as_json(returned, fallback=str)
        except Exception:
            return f"a {type(returned).__name__} that is not JSON"

    @cached_property
    def _returns(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.parameters.hints.get("return", Any))

    def from_record(self, result: Any) -> Any:
        return self._returns.validate_json(to_json(result))

    def is_exact(self, result: Any, returned: object) -> bool:
        try:
            return not self.effect.read_only and bool(self.from_record(result) == returned)
        except Exception:
            return False

    def entry(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The fields of a call's entry."""
        effect = self.effect
        fields = {"kind": "step", "phase": "running", "name": self.name, "target": self.name}
        flags = {"irreversible": effect.irreversible, "read_only": effect.read_only}
        flags["interrupt"] = effect.on_cancel == "interrupt"
        flags["undeclared"] = not effect.is_declared
        undo: dict[str, Any] = {}
        if effect.undo is not None:
            undo = step.undo_options(effect.undo, effect.undo_timeout, effect.undo_attempts)
            undo["input"] = arguments
        if not effect.read_only:
            fields["digest"] = effect_calls.digest(self.name, arguments)
        return {**fields, **{name: True for name, is_set in flags.items() if is_set}, **undo}


def _name_of(function: Callable[..., Any]) -> str:
    """Where a tool is a class, its method has the same name in each, such as `_run`."""
    owner = function.__qualname__.rpartition(".")[0].rpartition(".")[2]
    is_private_method = function.__name__.startswith("_") and owner.isidentifier()
    return owner if is_private_method else function.__name__.strip("<>")


def _as_json(value: object, fallback: Callable[[Any], Any] | None = None) -> Any:
    if isinstance(value, Iterator):
        raise TypeError  # To write it down would be to use it up.
    return portable(to_jsonable_python(value, fallback=fallback))
