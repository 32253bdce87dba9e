"""Has each tool of an OpenAI agent go through the run, as a turn is about to be offered it.

That moment sees them all: those of a handoff, of an MCP server, and of an agent built a moment ago.
"""

import contextlib
import copy
import json
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from typing import Any

import agents
from agents import (
    Agent,
    FunctionTool,
    ItemHelpers,
    ModelBehaviorError,
    ToolTimeoutError,
    function_tool,
    tool,
)
from agents.tool_context import ToolContext
from agents.util._approvals import evaluate_function_tool_approval
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python
from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, TimeoutError

from countermand import Approval, Messages, NoEffect, UsageError
from countermand.frameworks.openai_agents.comparison import compare_tool
from countermand.frameworks.tools import (
    ATTEMPTS,
    Effects,
    found_at,
    is_in_force,
    is_yes,
    reference_to,
    saga_if_any,
)

CHILD = "countermand.child"
"""Marks the function of a tool that hands its work to a child."""
_ANY_TOOL = "openai_agents.call_tool"
_NO_ACTIVITY = ("workflow", "step")
_ONLY_READ = (
    *(agents.FileSearchTool, agents.WebSearchTool, agents.ImageGenerationTool),
    *(agents.CodeInterpreterTool, agents.ToolSearchTool),
)

in_a_tool: ContextVar[bool] = ContextVar("countermand.in-a-tool", default=False)


class Tools:
    def __init__(self, known: Sequence[Agent[Any]], effects: Effects, context_type: Any) -> None:
        self._effects, self._context_type = effects, context_type
        self.agents = list(_reachable(known, set()))
        first: dict[int, tuple[str, FunctionTool]] = {}
        for agent in self.agents:
            for each in agent.tools:
                if isinstance(each, FunctionTool) and _runs_in(each) in ("function", "callback"):
                    first.setdefault(id(_body(each)), (f"{agent.name}.{each.name}", each))
        self._known = dict(first.values())
        """By the names of their activities."""
        self._activity_of = {id(_body(each)): name for name, each in self._known.items()}
        for name in (_ANY_TOOL, *self._known):
            compare_tool(name)

    def name_undeclared(self) -> None:
        for agent in self.agents:
            steps = [each for each in agent.tools if isinstance(each, FunctionTool)]
            functions = {t.name: _function(t) for t in steps if _runs_in(t) != "workflow"}
            self._effects.name_undeclared(agent.name, functions)

    # The worker's side.

    def activities(self) -> list[Callable[..., Any]]:
        @activity.defn(name=_ANY_TOOL)
        async def any_tool(call_id: str, arguments: str, context: Any, name: str, at: str) -> Any:
            if (found := found_at(at)) is None:
                raise NoEffect(f"this worker has not imported {at}")
            if not isinstance(found, FunctionTool):
                found = function_tool(found, name_override=name, strict_mode=False)
            return await self._invoke(found, call_id, arguments, context)

        return [any_tool, *(self._activity(name, each) for name, each in self._known.items())]

    def _activity(self, name: str, theirs: FunctionTool) -> Callable[..., Any]:
        @activity.defn(name=name)
        async def run_tool(call_id: str, arguments: str, context: Any) -> Any:
            return await self._invoke(theirs, call_id, arguments, context)

        return run_tool

    async def _invoke(self, theirs: FunctionTool, call_id: str, arguments: str, state: Any) -> Any:
        state = self._context_type and TypeAdapter(self._context_type).validate_python(state)
        context = ToolContext(
            state, tool_name=theirs.name, tool_call_id=call_id, tool_arguments=arguments
        )
        _check_arguments(theirs, arguments)
        in_a_tool.set(True)
        result = await _raising(theirs).on_invoke_tool(context, arguments)
        return to_jsonable_python(result, fallback=str)

    # The loop's side.

    def adapted(self, theirs: Any) -> Any:
        """What a turn gets in place of this tool. Raises if the run could keep no account of it."""
        is_in_step = in_a_tool.get() or (activity.in_activity() and theirs.name in self._effects)
        if saga_if_any() is None and not is_in_step:
            return theirs
        if not isinstance(theirs, FunctionTool):
            return self._other(theirs)
        ours = copy.copy(theirs)
        place = self._place(theirs) if workflow.in_workflow() else "step"
        asks = bool(theirs.needs_approval) and is_in_force("approvals")
        if asks:
            ours.needs_approval = False
        # The SDK's own time-out would tell the model before the call had ended and been undone.
        if place in ("activity", "theirs") and theirs.timeout_seconds and is_in_force("time-outs"):
            ours.timeout_seconds = None
        timeout = None if ours.timeout_seconds else theirs.timeout_seconds
        start = partial(self._call, theirs, place, asks, timeout)
        ours.on_invoke_tool = partial(self._recorded_call, theirs, start)
        return ours

    def _place(self, theirs: FunctionTool) -> str:
        """`activity` for one of ours, `theirs` for one that the tool starts, or `workflow`."""
        kind, name = _runs_in(theirs), theirs.name
        if kind == "workflow" or self._effects.of(name, _function(theirs)).in_workflow:
            return "theirs" if kind == "activity" else "workflow"
        if kind == "activity":
            return "theirs" if not _is_mcp(theirs) or is_in_force("mcp") else "workflow"
        is_known = id(_body(theirs)) in self._activity_of
        if is_known and kind == "function":
            return "activity"
        if kind == "nexus":
            self._effects.require_in_workflow(name, "a Nexus operation")
        elif is_in_force("any-agent"):
            if is_known or _reference(theirs):
                return "activity"
            raise UsageError(
                f"no worker can import the function of the tool {name}; define it at the top of "
                "a module, and give it what it needs through the run's context; or, if it is "
                f'workflow code, say effects={{"{name}": Effect(in_workflow=True)}}'
            )
        return "workflow"

    def _other(self, theirs: Any) -> Any:
        if isinstance(theirs, _ONLY_READ):
            return theirs
        is_shell = isinstance(theirs, agents.ShellTool)
        if isinstance(theirs, agents.HostedMCPTool) or (is_shell and theirs.executor is None):
            self._effects.require_read_only(theirs.name)
        elif not self._effects.of(theirs.name).in_workflow:
            Effects(None).require_in_workflow(theirs.name, f"a {type(theirs).__name__}")
        ours = copy.copy(theirs)
        if getattr(theirs, "needs_approval", False) and not theirs.on_approval:
            ours.on_approval = _ask_for_item if is_in_force("approvals") else None
        elif isinstance(theirs, agents.HostedMCPTool) and not theirs.on_approval_request:
            ours.on_approval_request = _ask_for_request if is_in_force("approvals") else None
        return ours

    async def _recorded_call(
        self, theirs: FunctionTool, start: Any, context: ToolContext[Any], arguments: str
    ) -> Any:
        given = arguments
        with contextlib.suppress(ValueError):
            given = json.loads(arguments or "{}")
        with Messages.call(context.tool_call_id, theirs.name, given, _function(theirs)) as call:
            call.result = await start(context, arguments)
            return call.result

    async def _call(
        self,
        theirs: FunctionTool,
        place: str,
        asks: bool,
        timeout: float | None,
        context: ToolContext[Any],
        arguments: str,
    ) -> Any:
        approval = Approval(None)
        try:
            given = json.loads(arguments or "{}")
            function, schema = _function(theirs), theirs.params_json_schema
            if asks := asks and await _needs_approval(theirs, context, arguments):
                approval = await self._effects.frameworks_approval(
                    theirs.name, given, function, schema
                )
            elif not (place == "step" and self._only_passes_on(theirs)):
                if place == "step":
                    _check_arguments(theirs, arguments)
                approval = await self._effects.approval(
                    theirs.name, given, function, schema, has_activity=place not in _NO_ACTIVITY
                )
            if asks and not is_yes(approval) and not (approval.declined and approval.declined.note):
                return tool.DEFAULT_APPROVAL_REJECTION_MESSAGE
            if approval.declined:
                return str(approval.declined)
            if approval.changes:
                given, context = approval.arguments, copy.copy(context)
                arguments = context.tool_arguments = json.dumps(given)
            is_covered = place in _NO_ACTIVITY and not asks
            with approval.covering(function if is_covered else None):
                output = await self._run(theirs, place, timeout, context, arguments, given)
        except Exception as error:
            is_ours = isinstance(error, ActivityError | UsageError | json.JSONDecodeError)
            if place == "workflow" or not (is_ours or place == "step" or _is_mcp(theirs)):
                raise
            if (output := await _for_the_model(theirs, context, error, timeout)) is None:
                raise
        return _noted(approval, output)

    def _only_passes_on(self, theirs: FunctionTool) -> bool:
        return theirs._is_agent_tool and theirs.name not in self._effects

    async def _run(
        self,
        theirs: FunctionTool,
        place: str,
        timeout: float | None,
        context: ToolContext[Any],
        arguments: str,
        given: Any,
    ) -> Any:
        name, function = theirs.name, _function(theirs)
        invoke = (theirs if place == "workflow" else _raising(theirs)).on_invoke_tool
        start: Callable[[], Awaitable[Any]] = partial(invoke, context, arguments)
        if place == "step":
            _check_arguments(theirs, arguments)
            if self._only_passes_on(theirs):
                return await start()
            return await self._effects.run_in_step(name, given, start, function)
        if place == "activity":
            start = partial(self._start_activity, theirs, context, arguments)
        return await self._effects.run(
            *(name, given, None if place == "workflow" else "*", start),
            function=function,
            timeout=timeout,
            failure_in=_mcp_failure if _is_mcp(theirs) else None,
            retry_policy=RetryPolicy(maximum_attempts=ATTEMPTS) if _is_mcp(theirs) else None,
        )

    async def _start_activity(self, theirs: FunctionTool, context: Any, arguments: str) -> Any:
        name = self._activity_of.get(id(_body(theirs)))
        args = [context.tool_call_id, arguments, self._context_type and context.context]
        return await workflow.execute_activity(
            name or _ANY_TOOL,
            args=args if name else [*args, theirs.name, _reference(theirs)],
            start_to_close_timeout=timedelta(seconds=60),
            retry_policy=RetryPolicy(maximum_attempts=ATTEMPTS),
        )


def _reachable(found: Sequence[Any], seen: set[int]) -> Iterator[Agent[Any]]:
    for agent in found:
        if isinstance(agent, Agent) and id(agent) not in seen:
            seen.add(id(agent))
            yield agent
            links = (getattr(each, "_agent_ref", None) for each in agent.handoffs)
            as_tools = (getattr(each, "_agent_instance", None) for each in agent.tools)
            others = [*agent.handoffs, *(link() for link in links if link), *as_tools]
            yield from _reachable(others, seen)


def _body(theirs: FunctionTool) -> Any:
    """What the copies of a tool have in common."""
    return getattr(theirs.on_invoke_tool, "_invoke_tool_impl", theirs.on_invoke_tool)


def _function(found: Any) -> Any:
    return getattr(found, "__wrapped__", None) if isinstance(found, FunctionTool) else found


def _reference(theirs: FunctionTool) -> str | None:
    return reference_to(function, _function) if (function := _function(theirs)) else None


def _is_mcp(theirs: FunctionTool) -> bool:
    return theirs._tool_origin is not None and theirs._tool_origin.type == "mcp"


def _runs_in(theirs: FunctionTool) -> str:
    made_by = getattr(_body(theirs), "__qualname__", "").partition(".")[0]
    if theirs._is_agent_tool or hasattr(_body(theirs), CHILD):
        return "workflow"
    if made_by == "activity_as_tool" or _is_mcp(theirs):
        return "activity"
    if made_by == "nexus_operation_as_tool":
        return "nexus"
    return "function" if _function(theirs) else "callback"


def _raising(theirs: FunctionTool) -> FunctionTool:
    """The SDK would hand a failure back as text, like any result."""
    return tool.set_function_tool_failure_error_function(copy.copy(theirs), None)


def _check_arguments(theirs: FunctionTool, arguments: str) -> None:
    """Apart from the call, for a tool that has acted can raise the same error, from a sub-agent."""
    if prepare := getattr(_body(theirs), "__agents_prepare_arguments__", None):
        try:
            prepare(arguments, theirs.name).owner(arguments, theirs.name)
        except ModelBehaviorError as error:
            raise NoEffect(str(error)) from None


def _mcp_failure(result: Any) -> str | None:
    result = to_jsonable_python(result, fallback=str)
    has_failed = isinstance(result, dict) and (result.get("isError") or result.get("is_error"))
    return json.dumps(result.get("content")) if has_failed else None


async def _for_the_model(
    theirs: FunctionTool, context: ToolContext[Any], error: Exception, timeout: float | None
) -> Any:
    """What the tool's own settings make of a failure. None if it is to be raised."""
    cause = error.__cause__ if isinstance(error, ActivityError) else error
    assert isinstance(cause, Exception)
    if timeout and isinstance(cause, TimeoutError):
        cause = ToolTimeoutError(tool_name=theirs.name, timeout_seconds=timeout)
        if theirs.timeout_behavior == "raise_exception":
            raise cause from error
        theirs = tool.set_function_tool_failure_error_function(
            copy.copy(theirs), theirs.timeout_error_function or (lambda _, error: str(error))
        )
    return await tool.maybe_invoke_function_tool_failure_error_function(
        function_tool=theirs, context=context, error=cause
    )


async def _needs_approval(theirs: FunctionTool, context: ToolContext[Any], arguments: str) -> bool:
    found = await evaluate_function_tool_approval(theirs, context, arguments, context.tool_call_id)
    return found.outcome == "require_approval"


def _noted(approval: Approval, output: Any) -> Any:
    """With the notice of any change. An image or a file must stay what it is."""
    if not approval.changes:
        return output
    parts = list(output) if isinstance(output, list | tuple) else [output]
    is_structured = parts and all(
        map(ItemHelpers._maybe_get_output_as_structured_function_output, parts)
    )
    notice = {"type": "text", "text": approval.notice}
    return [notice, *parts] if is_structured else approval.for_a_model(output)


async def _is_approved(name: str, arguments: Any) -> bool:
    return is_yes(await Effects(None).frameworks_approval(name, arguments))


async def _ask_for_item(context: Any, item: Any) -> Any:
    call = to_jsonable_python(item.raw_item, fallback=str)
    asked = next((call[key] for key in ("action", "operation", "input") if key in call), call)
    return {"approve": await _is_approved(item.tool_name, asked)}


async def _ask_for_request(request: Any) -> Any:
    return {"approve": await _is_approved(request.data.name, request.data.arguments)}
