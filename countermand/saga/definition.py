"""`@delegation`: makes a Temporal workflow of an async function."""

import inspect
import itertools
import typing
from collections.abc import Awaitable, Callable, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any, Generic, Protocol, TypeVar, overload

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json
from temporalio import workflow
from temporalio.common import RawValue

from countermand.model import names
from countermand.model.durations import Duration
from countermand.model.errors import UsageError, describe
from countermand.model.messages import Options
from countermand.model.values import Budget
from countermand.saga import payloads
from countermand.saga.api import Saga
from countermand.saga.work.base import check_name
from countermand.saga.workflow import DelegationWorkflow

Input = TypeVar("Input")
Result = TypeVar("Result")

_numbers = itertools.count(1)


class Delegation(Generic[Input, Result]):
    """What `@delegation` gives. Start it with a client, or hand it to `Saga.delegate`."""

    def __init__(
        self, function: Callable[..., Awaitable[Result]], name: str | None, defaults: Options
    ) -> None:
        self.function = function
        self.name = check_name(name or getattr(function, "__name__", ""))
        self.defaults = defaults
        self.__doc__ = inspect.getdoc(function)
        parameters = list(inspect.signature(function).parameters.values())
        if not inspect.iscoroutinefunction(function) or len(parameters) not in (1, 2):
            raise UsageError(
                f"write the delegation as `async def {self.name}(saga)` or `(saga, input)`; "
                f"put several inputs in one model"
            )
        if self.name.startswith(names.PREFIX):
            raise UsageError(f"names that start with {names.PREFIX!r} are Countermand's own")
        self._input = parameters[1] if len(parameters) == 2 else None

        async def run(
            self: DelegationWorkflow, value: RawValue = payloads.NOTHING, *more: RawValue
        ) -> RawValue:
            return await self.execute((value, *more))

        self.workflow = define(self.name, DelegationWorkflow, run, delegation=self)

    def __repr__(self) -> str:
        return f"<delegation {self.name}>"

    @cached_property
    def _hints(self) -> dict[str, Any]:
        # Not read until needed, for they may name what is defined further down the module.
        return typing.get_type_hints(self.function, include_extras=True)

    @property
    def input_type(self) -> Any:
        """None if it takes no input, or does not say of which type."""
        hint = self._hints.get(self._input.name) if self._input else None
        return hint | None if hint is not None and self._has_default else hint

    @property
    def result_type(self) -> Any:
        return self._hints.get("return")

    @property
    def _has_default(self) -> bool:
        return self._input is not None and self._input.default is not self._input.empty

    def check_input(self, value: object) -> None:
        """Raise unless a run could take this input. For use before one is started."""
        try:
            if self.input_type is not None:
                TypeAdapter(self.input_type).validate_json(to_json(value))
        except ValidationError as error:
            raise UsageError(f"invalid input for {self.name}: {describe(error)}") from None
        if self._input is None and value not in (None, {}, ""):
            raise UsageError(f"{self.name} takes no input; start it with none")

    def read_input(self, arguments: Sequence[RawValue]) -> list[Any]:
        """The function's arguments after the Saga. For use in a workflow."""
        if len(arguments) > 1:
            raise UsageError(f"{self.name} takes one JSON argument, and was given {len(arguments)}")
        try:
            value = payloads.unpack(arguments[0], self.input_type)
        except Exception as error:
            raise UsageError(f"invalid input for {self.name}: {describe(error)}") from None
        if self._input is None and value not in (None, {}, ""):
            raise UsageError(f"{self.name} takes no input; start it with none")
        return [] if self._input is None or (value is None and self._has_default) else [value]


def define(name: str | None, base: type, run: Any, **attributes: object) -> type:
    """Make a workflow class; with no name, one that takes every type that has no other.

    The sandbox imports a workflow's class by its name, so each gets a name in this module, which
    the sandbox passes through. The user's module is then never imported a second time.
    """
    class_name = f"Workflow{next(_numbers)}"
    run.__qualname__, run.__module__ = f"{class_name}.run", __name__
    del run.__annotations__["self"]  # With it, the SDK would count `self` as an argument.
    run = payloads.tolerant(run)
    cls = type(
        class_name, (base,), {"run": workflow.run(run), "__module__": __name__, **attributes}
    )
    globals()[class_name] = cls
    return workflow.defn(dynamic=True)(cls) if name is None else workflow.defn(name=name)(cls)


def catch_all() -> type:
    """A workflow that fails, with an Outcome, any run whose delegation the worker lacks."""

    async def run(self: DelegationWorkflow, values: Sequence[RawValue]) -> RawValue:
        return await self.execute(tuple(values))

    return define(None, DelegationWorkflow, run)


class _Decorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[[Saga, Input], Awaitable[Result]], /
    ) -> Delegation[Input, Result]: ...
    @overload
    def __call__(
        self, function: Callable[[Saga], Awaitable[Result]], /
    ) -> Delegation[None, Result]: ...


@overload
def delegation(
    function: Callable[[Saga, Input], Awaitable[Result]], /
) -> Delegation[Input, Result]: ...
@overload
def delegation(function: Callable[[Saga], Awaitable[Result]], /) -> Delegation[None, Result]: ...
@overload
def delegation(
    *,
    name: str | None = None,
    deadline: Duration | None = None,
    grace: Duration | None = None,
    budget: Budget | Decimal | float | str | None = None,
) -> _Decorator: ...
def delegation(function: Any = None, /, *, name: str | None = None, **defaults: Any) -> Any:
    """Make `async def name(saga, input)` a delegation. A start may override the options."""
    try:
        options = Options(**defaults)
    except ValidationError as error:
        raise UsageError(f"@delegation: {describe(error)}") from None
    if function is None:
        return lambda function: Delegation(function, name, options)
    return Delegation(function, name, options)
