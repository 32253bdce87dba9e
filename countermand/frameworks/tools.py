"""What the frameworks share about tools: their effects, and children that are offered as tools.

A resumed loop reuses nothing from the first work that must really run. That also comes at a
sub-agent that was cut short, since its turns are no steps; at a call that had failed for good; at
branches that start their children or ask in another order; at a tool of Temporal's own that needed
a second call; and at a durable operation that is given messages.
"""

import contextlib
import logging
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, Literal, TypeVar

from pydantic_core import to_jsonable_python
from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from countermand import (
    Approval,
    Effect,
    Saga,
    UsageError,
    approve_call,
    as_effect,
    current_saga,
)

T = TypeVar("T")
ByTool = Mapping[str, Effect | Literal["read_only", "irreversible"]]

ATTEMPTS = 3
_REST = "*"
_WORDS = {"read_only": Effect(read_only=True), "irreversible": Effect(irreversible=True)}
_AFTER_UNDO_PATCH = "countermand.tool-after-undo"

logger = logging.getLogger(__name__)


class Effects:
    """A tool's effect is the one under its name, else its function's, else the one under "*"."""

    def __init__(self, by_tool: ByTool | None) -> None:
        self._by_tool = {name: _checked(name, given) for name, given in (by_tool or {}).items()}
        self._rest = self._by_tool.pop(_REST, Effect())

    def __contains__(self, tool: str) -> bool:
        return tool in self._by_tool

    def __getitem__(self, tool: str) -> Effect:
        return self.of(tool)

    def of(self, tool: str, function: object = None) -> Effect:
        named, own = self._by_tool.get(tool), Effect.of(function)
        if named is None or own is None:
            return named or own or self._rest
        goes_on = "continue" in (named.on_decline, own.on_decline)
        approval: dict[str, Any] = {"approve": _either(named.approve, own.approve)}
        approval["on_decline"] = "continue" if goes_on else "cancel"
        if not named.is_declared:  # It only adds options.
            own = replace(own, **{k: v for k, v in vars(named).items() if v != vars(Effect())[k]})
        return replace(named if named.is_declared else own, **approval)

    def check(self, tools: Collection[str]) -> None:
        """With a misspelt name, a tool would run without its undo or its approval."""
        if unknown := self._by_tool.keys() - tools:
            known = ", ".join(sorted(tools)) or "none"
            raise UsageError(
                f"effects names {min(unknown)!r}, which is no tool (there are: {known})"
            )

    def name_undeclared(self, owner: str, functions: Mapping[str, object]) -> None:
        """For a worker that starts. `functions` is by the names of the tools that run as steps."""
        effects = {tool: self.of(tool, function) for tool, function in functions.items()}
        if names := [t for t, e in effects.items() if not (e.is_declared or e.in_workflow)]:
            logger.warning(
                "%s: no effect is declared for %s, so each is tried once, and a run that is "
                'cancelled after one is not clean; use @effect, or effects={"%s": "read_only"}, '
                'or "*" for all the rest',
                *(owner, ", ".join(names), names[0]),
            )

    async def approval(
        self,
        tool: str,
        arguments: Any,
        function: Callable[..., Any] | None = None,
        schema: Mapping[str, Any] | None = None,
        *,
        has_activity: bool = False,
        is_editable: bool = True,
    ) -> Approval:
        """It comes before `run`, `call` or `run_in_step`, whose block it is to be `covering`."""
        effect, own = self.of(tool, function), Effect.of(function)
        if own and has_activity and effect.read_only and not own.read_only:
            # The function keeps its own record inside that step, and asks for itself there.
            effect = Effect() if effect.approve == own.approve else effect
        function = function if is_editable else None
        return await approve_call(tool, effect, arguments, function=function, schema=schema)

    async def frameworks_approval(
        self,
        tool: str,
        arguments: Any,
        function: Callable[..., Any] | None = None,
        schema: Mapping[str, Any] | None = None,
    ) -> Approval:
        """One that the framework wants. Outside any run, nobody is there to be asked."""
        effect = replace(self.of(tool, function), approve=True)
        if workflow.in_workflow():
            effect = replace(effect, on_decline="continue")
        return await approve_call(tool, effect, arguments, function=function, schema=schema)

    async def run(
        self,
        tool: str,
        arguments: Any,
        matching: str | None,
        start: Callable[[], Awaitable[T]],
        result_key: str | None = None,
        attempts: int = ATTEMPTS,
        **options: Any,
    ) -> T:
        """`call` around `start()`. A call that failed and has been undone is made again."""
        has_undo, failure = self.of(tool, options.get("function")).undo is not None, None
        for left in reversed(range(attempts)):
            try:
                async with self.call(tool, arguments, matching, result_key, **options):
                    return await start()
            except UsageError:
                if failure is None:
                    raise
                break  # Its undo has failed.
            except ActivityError as error:
                failure = error
                is_final = isinstance(error.cause, ApplicationError) and error.cause.non_retryable
                if is_final or not (left and has_undo and workflow.patched(_AFTER_UNDO_PATCH)):
                    break
            await workflow.sleep(attempts - left)
        assert failure is not None
        raise failure

    @contextlib.asynccontextmanager
    async def call(
        self,
        tool: str,
        arguments: Any,
        matching: str | None,
        result_key: str | None = None,
        *,
        function: Callable[..., object] | None = None,
        failure_in: Callable[[Any], str | None] | None = None,
        retry_policy: RetryPolicy | None = None,
        timeout: float | None = None,
        max_silence: float | None = None,
    ) -> AsyncIterator[None]:
        """Around one call. `matching` is the type of its activity, or None if it has none.

        Only a read-only tool has more than one attempt: by `retry_policy`, or else by the
        activity's own.
        """
        saga, own = current_saga(), Effect.of(function)
        # In the workflow, an `@effect` function makes a step of itself.
        effect = self.of(tool, function) if matching else self._by_tool.get(tool, own or self._rest)
        arguments = to_jsonable_python(arguments, fallback=str)
        step: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if own is not None and (matching is None or (effect.read_only and not own.read_only)):
            function = None  # It keeps its own record.
        if matching is not None:
            step = saga.as_step(
                tool,
                matching,
                undo=effect.undo,
                input=arguments,
                result_key=result_key,
                irreversible=effect.irreversible,
                read_only=effect.read_only,
                undeclared=not effect.is_declared,
                function=function,
                failure_in=failure_in,
                retry_policy=retry_policy if effect.read_only else RetryPolicy(maximum_attempts=1),
                on_cancel=effect.on_cancel,
                timeout=effect.timeout or timeout,
                max_silence=None if effect.timeout else max_silence,
                undo_timeout=effect.undo_timeout,
                undo_attempts=effect.undo_attempts,
            )
        elif tool in self and (effect.undo is not None or effect.irreversible):
            raise UsageError(
                f"{tool} runs in the workflow, so declare the effect on the work that it starts"
            )
        else:
            await saga.checkpoint()
        with step:
            yield

    async def run_in_step(
        self, tool: str, arguments: Any, start: Callable[[], Awaitable[T]], function: object = None
    ) -> T:
        """One call by an agent that runs inside a step, as a sub-agent in a tool does."""
        if Effect.of(function) is not None:
            return await start()  # It keeps its own record.
        effect = replace(self.of(tool, function), approve=False)
        return await as_effect(tool, effect, to_jsonable_python(arguments, fallback=str), start)

    def require_in_workflow(self, tool: str, what: str, function: object = None) -> None:
        """For code that no activity runs. Nothing would record what it did there by itself."""
        effect = self.of(tool, function)
        says_so = effect.in_workflow or effect.read_only or Effect.of(function)
        if not says_so and is_in_force(f"refuse.{tool}"):
            raise UsageError(
                f"{tool} was not run: it is {what}, which would run in the workflow, where no "
                "step records what it does; have it act only through @effect functions, and "
                f'say effects={{"{tool}": Effect(in_workflow=True)}}'
            )

    def require_read_only(self, tool: str) -> None:
        """For a tool that the model's provider runs, in the middle of a turn."""
        if not self.of(tool).read_only and is_in_force(f"refuse.{tool}"):
            raise UsageError(
                f"{tool} runs at the model's provider, where nothing can stop or undo it; offer "
                "it as a function or with mcp_tools(), or, if it changes nothing, say "
                f'effects={{"{tool}": "read_only"}}'
            )


def is_in_force(rule: str) -> bool:
    """False only while a run replays what it did before there was this rule."""
    return not workflow.in_workflow() or workflow.patched(f"countermand.tools.{rule}")


def is_yes(approval: Approval) -> bool:
    return approval.was_asked and not approval.declined


def _either(one: Any, other: Any) -> Any:
    """An `approve` that asks whenever one of these would."""
    if one is True or other is True or not (one and other):
        return one is True or other is True or one or other
    found = [each for some in (one, other) for each in (some if type(some) is tuple else [some])]
    conditions = tuple(each for at, each in enumerate(found) if each not in found[:at])
    return conditions if len(conditions) > 1 else conditions[0]


def reference_to(function: Any, unwrap: Callable[[Any], Any] = lambda found: found) -> str | None:
    """How any worker finds this function, if it is at the top of a module."""
    module = getattr(function, "__module__", "").replace("__temporal_main__", "__main__")
    reference = f"{module}:{getattr(function, '__qualname__', '')}"
    found = unwrap(found_at(reference))
    is_main = module == "__main__" and found is not None  # The sandbox has a copy of that module.
    return reference if found is function or is_main else None


def found_at(reference: str) -> Any:
    module, _, name = reference.partition(":")
    with workflow.unsafe.sandbox_unrestricted():
        return getattr(sys.modules.get(module), name, None)


def _checked(tool: str, given: object) -> Effect:
    effect = _WORDS.get(given) if isinstance(given, str) else given
    if not isinstance(effect, Effect):
        raise UsageError(
            f'the effect of {tool} is an Effect, "read_only" or "irreversible", not {given!r}'
        )
    effect.check(tool)
    return effect


def saga_if_any() -> Saga | None:
    """An agent still works outside a delegation, as its framework has it."""
    with contextlib.suppress(UsageError):
        return current_saga()
    return None
