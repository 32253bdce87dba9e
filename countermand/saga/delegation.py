"""A delegation: its function, its name and defaults, and the types that it takes and gives."""

import inspect
import typing
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import cached_property
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json
from temporalio.common import RawValue, VersioningBehavior

from countermand.model import names
from countermand.model.errors import UsageError, describe
from countermand.model.messages import Options
from countermand.model.names import check_name
from countermand.saga import payloads

Input = TypeVar("Input")
Result = TypeVar("Result")


class Delegation(Generic[Input, Result]):
    """What `@delegation` gives. Start it with a client, or hand it to `Saga.delegate`."""

    workflow: type

    def __init__(
        self,
        function: Callable[..., Awaitable[Result]],
        name: str | None,
        defaults: Options,
        keep_on: Collection[str] = (),
        versioning_behavior: VersioningBehavior = VersioningBehavior.UNSPECIFIED,
    ) -> None:
        self.function = function
        self.name = check_name(name or getattr(function, "__name__", ""))
        self.defaults = defaults
        self.versioning_behavior = versioning_behavior
        if isinstance(keep_on, str) or not all(isinstance(code, str) for code in keep_on):
            raise UsageError('keep_on is a list of reasons, such as ["budget-exceeded"]')
        self.keep_on = sorted(keep_on)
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
