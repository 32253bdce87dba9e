"""The OpenAI Agents SDK: use `SagaPlugin(agent)` in place of Temporal's `OpenAIAgentsPlugin`."""

import contextlib
import copy
import inspect
import json
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from datetime import timedelta
from typing import Any

from agents import (
    Agent,
    FunctionTool,
    Model,
    ModelBehaviorError,
    ModelProvider,
    ModelResponse,
    ModelSettings,
    OpenAIProvider,
    RunConfig,
    Usage,
    run,
    tool,
    usage,
)
from agents.tool_context import ToolContext
from openai import AsyncOpenAI
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python
from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.converter import DataConverter
from temporalio.exceptions import ActivityError
from temporalio.openai_agents import OpenAIAgentsPlugin, OpenAIPayloadConverter

from countermand import Delegation, Effect, NoEffect, UsageError
from countermand.frameworks.mcp import Listing, Undos, server_tools
from countermand.frameworks.tools import ChildTool, Effects, child_tool, saga_if_any
from countermand.frameworks.turns import ModelTurn, keeping_conversation

__all__ = ["SagaPlugin", "delegate_tool"]

_MODEL_ACTIVITIES = "invoke_model_activity*"
_ARTIFACTS = {"output_text": "reply", "reasoning_summary_text": "reasoning"}

_conversation: ContextVar[list[Any]] = ContextVar("countermand.conversation")


class SagaPlugin(OpenAIAgentsPlugin):
    """Makes a step of each model turn, and of each call of these agents' function tools.

    `effects` is by the names of tools. A tool that runs as a step gets a copy of the run's context,
    if its `context_type` is given. `options` are those of `OpenAIAgentsPlugin`.
    """

    def __init__(
        self,
        *agents: Agent[Any],
        effects: Mapping[str, Effect] | None = None,
        context_type: Any = None,
        model_provider: ModelProvider | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model_provider=_MeteredProvider(model_provider), **options)
        tools, by_tool = _function_tools(agents), Effects(effects)
        by_tool.check({each.name for each in tools.values()})
        ours = [a for name, t in tools.items() if (a := _make_step(name, t, by_tool, context_type))]
        add_theirs, their_context = self.activities, self.run_context
        assert callable(add_theirs) and their_context is not None

        @contextlib.asynccontextmanager
        async def run_context() -> AsyncIterator[None]:
            async with their_context():  # It puts the earlier runner back.
                run.set_default_agent_runner(_Runner(run.get_default_agent_runner()))
                yield

        self.activities = lambda given: [*add_theirs(given), *ours]
        self.run_context = run_context
        self.data_converter = _with_our_payloads


def _with_our_payloads(given: DataConverter | None) -> DataConverter:
    given = given or DataConverter.default
    is_the_users = given.payload_converter_class is not OpenAIPayloadConverter and isinstance(
        given.payload_converter, OpenAIPayloadConverter
    )
    return given if is_the_users else replace(given, payload_converter_class=_Payloads)


class _Payloads(OpenAIPayloadConverter):
    """Pydantic takes a message's text for one of OpenAI's `Iterable`s, so messages stay as JSON."""

    def from_payloads(self, payloads: Any, type_hints: Any = None) -> list[Any]:
        values = super().from_payloads(payloads, type_hints)
        for payload, hint, value in zip(payloads, type_hints or (), values, strict=False):
            if getattr(hint, "__name__", "").endswith("ActivityModelInput"):
                value["input"] = json.loads(payload.data)["input"]
        return values


class _Runner(run.AgentRunner):
    def __init__(self, inner: run.AgentRunner) -> None:
        self._inner = inner

    async def run(self, starting_agent: Any, input: Any, **options: Any) -> Any:
        if (saga := saga_if_any()) is None:
            return await self._inner.run(starting_agent, input, **options)
        config = options.get("run_config") or RunConfig()
        config = RunConfig(**config) if isinstance(config, dict) else config
        items: list[Any] = []

        async def note_input(call: Any) -> Any:
            data = (config.call_model_input_filter or (lambda call: call.model_data))(call)
            data = await data if inspect.isawaitable(data) else data
            items[:] = data.input
            return data

        options["run_config"] = replace(config, call_model_input_filter=note_input)
        _conversation.set(items)
        with (
            keeping_conversation(saga, lambda: items),
            saga.as_step("model", _MODEL_ACTIVITIES, on_cancel="interrupt", read_only=True),
        ):
            return await self._inner.run(starting_agent, input, **options)

    def run_streamed(self, *arguments: Any, **options: Any) -> Any:
        with contextlib.ExitStack() as stack:
            if saga := saga_if_any():  # The task that this starts keeps the declaration.
                stack.enter_context(
                    saga.as_step("model", _MODEL_ACTIVITIES, on_cancel="interrupt", read_only=True)
                )
            return self._inner.run_streamed(*arguments, **options)

    def run_sync(self, *arguments: Any, **options: Any) -> Any:
        return self._inner.run_sync(*arguments, **options)


# Model turns.


class _MeteredProvider(ModelProvider):
    def __init__(self, provider: ModelProvider | None) -> None:
        self._provider = provider

    def get_model(self, model_name: str | None) -> Model:
        # Not made until now, so that a replay or the gateway needs no key. Temporal retries.
        self._provider = self._provider or OpenAIProvider(openai_client=AsyncOpenAI(max_retries=0))
        return _Metered(self._provider.get_model(model_name), model_name)


class _Metered(Model):
    def __init__(self, model: Model, name: str | None) -> None:
        self._model, self._name = model, name

    async def get_response(self, *arguments: Any, **options: Any) -> ModelResponse:
        """It streams, for only a stream has text to keep, and stops when it is closed."""
        last = None
        async for event in self.stream_response(*arguments, **options):
            last = event if hasattr(event, "response") else last
        if last is None or last.type not in ("response.completed", "response.incomplete"):
            raise ModelBehaviorError(f"the model's stream ended at {last and last.type}")
        done = last.response
        counts = usage._response_usage_to_usage(done.usage) if done.usage else Usage(requests=1)
        return ModelResponse(output=done.output, usage=counts, response_id=done.id)

    async def stream_response(self, *arguments: Any, **options: Any) -> AsyncIterator[Any]:
        options["model_settings"] = ModelSettings(include_usage=True).resolve(
            options["model_settings"]
        )
        with ModelTurn(self._name, [options["system_instructions"], options["input"]]) as turn:
            events: Any = self._model.stream_response(*arguments, **options)
            async with contextlib.aclosing(events):
                async for event in events:
                    if event.type.endswith(".delta") and isinstance(event.delta, str):
                        turn.write(event.delta, _ARTIFACTS.get(event.type.split(".")[1]))
                    elif counts := getattr(getattr(event, "response", None), "usage", None):
                        cached = getattr(counts.input_tokens_details, "cached_tokens", 0)
                        turn.finish(counts.input_tokens, counts.output_tokens, cached or 0)
                    yield event


# Tools.


def _function_tools(agents: Sequence[Agent[Any]]) -> dict[str, FunctionTool]:
    """Those of these agents and of all that they can hand over to, by their activities' names."""
    found: dict[int, tuple[str, FunctionTool]] = {}
    for agent in _reachable(agents, set()):
        for each in agent.tools:
            if isinstance(each, FunctionTool):
                found.setdefault(id(each), (f"{agent.name}.{each.name}", each))
    return dict(found.values())


def _reachable(agents: Sequence[Any], seen: set[int]) -> Iterator[Agent[Any]]:
    for agent in agents:
        if isinstance(agent, Agent) and id(agent) not in seen:
            seen.add(id(agent))
            yield agent
            links = (getattr(each, "_agent_ref", None) for each in agent.handoffs)
            as_tools = (getattr(each, "_agent_instance", None) for each in agent.tools)
            others = [*agent.handoffs, *(link() for link in links if link), *as_tools]
            yield from _reachable(others, seen)


def _make_step(
    name: str, theirs: FunctionTool, effects: Effects, context_type: Any
) -> Callable[..., Any] | None:
    """Have the tool's calls go through the run. Gives its activity, if it needs one of ours."""
    invoke = getattr(theirs.on_invoke_tool, "original", theirs.on_invoke_tool)
    theirs.on_invoke_tool = invoke  # An earlier plugin may have had the same tool.
    is_plain = hasattr(theirs, "__wrapped__") and not theirs._is_agent_tool
    is_ours = is_plain and not effects[theirs.name].in_workflow
    has_activity = getattr(invoke, "__qualname__", "").startswith("activity_as_tool.")
    raising = tool.set_function_tool_failure_error_function(copy.copy(theirs), None)

    @activity.defn(name=name)
    async def run_tool(call_id: str, arguments: str, context: Any) -> Any:
        context = context_type and TypeAdapter(context_type).validate_python(context)
        given = ToolContext(
            context, tool_name=theirs.name, tool_call_id=call_id, tool_arguments=arguments
        )
        try:
            return to_jsonable_python(await raising.on_invoke_tool(given, arguments), fallback=str)
        except ModelBehaviorError as error:
            raise NoEffect(str(error)) from None

    async def as_activity(context: ToolContext[Any], arguments: str) -> Any:
        return await workflow.execute_activity(
            name,
            args=[context.tool_call_id, arguments, context_type and context.context],
            start_to_close_timeout=timedelta(seconds=60),
            retry_policy=RetryPolicy(maximum_attempts=3),
        )

    async def call(context: ToolContext[Any], arguments: str) -> Any:
        if saga_if_any() is None:
            return await invoke(context, arguments)
        items, id = _conversation.get([]), {"call_id": context.tool_call_id}
        items.append({"type": "function_call", "name": theirs.name, "arguments": arguments, **id})
        matching = "*" if is_ours or has_activity else None
        try:
            async with effects.call(theirs.name, json.loads(arguments or "{}"), matching):
                output = await (as_activity if is_ours else invoke)(context, arguments)
        except (ActivityError, UsageError, json.JSONDecodeError) as error:
            cause = error.__cause__ if isinstance(error, ActivityError) else error
            assert isinstance(cause, Exception)
            output = matching and await tool.maybe_invoke_function_tool_failure_error_function(
                function_tool=theirs, context=context, error=cause
            )
            if output is None:
                raise
        items.append({"type": "function_call_output", "output": output, **id})
        return output

    vars(call)["original"] = invoke
    theirs.on_invoke_tool = call
    return run_tool if is_ours else None


def delegate_tool(
    target: str | Delegation[Any, Any],
    description: str | None = None,
    *,
    name: str | None = None,
    **options: Any,
) -> FunctionTool:
    """An agent from the config, or a delegation, as a tool. `options` go to `Saga.delegate`."""
    return _as_tool(child_tool(target, description, name, **options))


def mcp_tools(
    agent: str,
    listing: Listing,
    *,
    undos: Undos | None = None,
    approve: Collection[str] = (),
    only: Collection[str] | None = None,
) -> list[FunctionTool]:
    """The tools of an MCP server in the config. `listing` is what `probe --json` printed."""
    return [_as_tool(each) for each in server_tools(agent, listing, undos, approve, only)]


def _as_tool(child: ChildTool) -> FunctionTool:
    async def call(context: ToolContext[Any], arguments: str) -> str:
        try:
            given = json.loads(arguments or "{}")
        except ValueError as error:
            return f"Error: the arguments are not JSON: {error}"
        return await child.call(given)

    return FunctionTool(child.name, child.description, child.schema, call, strict_json_schema=False)
