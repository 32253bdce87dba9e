"""`@delegation`: makes a Temporal workflow of an async function."""

import itertools
from collections.abc import Awaitable, Callable, Collection, Sequence
from decimal import Decimal
from typing import Any, Protocol, TypeVar, overload

from pydantic import ValidationError
from temporalio import workflow
from temporalio.common import RawValue, VersioningBehavior

from countermand.model.errors import UsageError, describe
from countermand.model.inputs.durations import Duration
from countermand.model.messages import Options
from countermand.model.values import Budget
from countermand.saga import payloads
from countermand.saga.api import Saga
from countermand.saga.delegation import Delegation
from countermand.saga.versioning import Behavior, read_behavior
from countermand.saga.workflow import DelegationWorkflow

Input = TypeVar("Input")
Result = TypeVar("Result")

_numbers = itertools.count(1)


def define(
    name: str | None, base: type, run: Any, behavior: VersioningBehavior, **attributes: object
) -> type:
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
    if name is None:
        return workflow.defn(dynamic=True, versioning_behavior=behavior)(cls)
    return workflow.defn(name=name, versioning_behavior=behavior)(cls)


def catch_all() -> type:
    """A workflow that fails, with an Outcome, any run whose delegation the worker lacks."""

    async def run(self: DelegationWorkflow, values: Sequence[RawValue]) -> RawValue:
        return await self.execute(tuple(values))

    return define(None, DelegationWorkflow, run, VersioningBehavior.PINNED)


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
    keep_on: Collection[str] = (),
    versioning_behavior: Behavior = VersioningBehavior.UNSPECIFIED,
) -> _Decorator: ...
def delegation(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    keep_on: Collection[str] = (),
    versioning_behavior: Behavior = VersioningBehavior.UNSPECIFIED,
    **defaults: Any,
) -> Any:
    """Make `async def name(saga, input)` a delegation. A start may override the limits.

    If it is stopped for one of the reasons in `keep_on`, all that has completed is kept.

    Keyword Args:
        name: What clients call it. By default the function's name.
        deadline: The run is cancelled after this long.
        grace: How long children get to stop, 30 s by default.
        budget: US dollars, or a `Budget`, for the whole tree.
        versioning_behavior: Under Worker Versioning, a `"pinned"` run stays on the version that
            began it, and an `"auto-upgrade"` run moves to the current one. By default the worker
            decides. A worker with no version takes no notice of it.
    """
    try:
        options = Options(**defaults)
    except ValidationError as error:
        raise UsageError(f"@delegation: {describe(error)}") from None
    behavior = read_behavior(versioning_behavior)

    def decorate(function: Any) -> Delegation[Any, Any]:
        async def run(
            self: DelegationWorkflow, value: RawValue = payloads.NOTHING, *more: RawValue
        ) -> RawValue:
            return await self.execute((value, *more))

        made: Delegation[Any, Any] = Delegation(function, name, options, keep_on, behavior)
        made.workflow = define(made.name, DelegationWorkflow, run, behavior, delegation=made)
        return made

    return decorate if function is None else decorate(function)
