"""Pydantic AI: give an agent `SagaCapability()` beside its `TemporalDurability()`."""

from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from typing import Any

from pydantic_ai import FunctionToolset, RunContext, Tool
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    ModelResponseStreamEvent,
    PartDeltaEvent,
    PartStartEvent,
)
from pydantic_ai.models import Model, ModelRequestContext, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from temporalio import activity

from countermand import Delegation, Effect
from countermand.frameworks.mcp import Listing, Undos, server_tools
from countermand.frameworks.tools import ChildTool, Effects, child_tool, saga_if_any
from countermand.frameworks.turns import ModelTurn, keeping_conversation

__all__ = ["SagaCapability", "delegate_tool"]

_ARTIFACTS = {"text": "reply", "thinking": "reasoning"}

_conversation: ContextVar[list[list[ModelMessage]]] = ContextVar("countermand.conversation")
"""Holds the run's messages as they were last seen."""


class SagaCapability(AbstractCapability[Any]):
    """Makes a step of each model turn and tool call. `effects` is by the names of tools."""

    def __init__(self, effects: Mapping[str, Effect] | None = None) -> None:
        self._effects = Effects(effects)

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> Any:
        if (saga := saga_if_any()) is None:
            return await handler()
        _conversation.set(latest := [ctx.messages])
        with keeping_conversation(saga, lambda: latest[0]):
            async with saga.as_step(
                "model", "*__model_request*", on_cancel="interrupt", read_only=True
            ):
                return await handler()

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: Any
    ) -> Any:
        _conversation.get([[]])[0] = request_context.messages
        offered = request_context.model_request_parameters.function_tools
        self._effects.check({tool.name for tool in offered} | _function_tools(ctx))
        return await handler(request_context)

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: Any, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        if saga_if_any() is None:
            return await handler(args)
        _conversation.get([[]])[0] = ctx.messages
        in_workflow = (tool_def.metadata or {}).get("temporal") is False
        matching = None if in_workflow else "*__call_tool"
        async with self._effects.call(tool_def.name, args, matching, "result"):
            return await handler(args)

    def get_wrapper_model(self, model: Model) -> Model:
        return _Metered(model)


def _function_tools(ctx: RunContext[Any]) -> set[str]:
    """They include those that are hidden from this turn."""
    names: set[str] = set()
    for toolset in ctx.agent.toolsets if ctx.agent else ():
        toolset.apply(lambda t: names.update(t.tools if isinstance(t, FunctionToolset) else ()))
    return names


class _Metered(WrapperModel):
    async def request(
        self, messages: list[ModelMessage], model_settings: Any, model_request_parameters: Any
    ) -> ModelResponse:
        """It streams, for only a stream has text to keep, and stops when it is closed."""
        arguments = messages, model_settings, model_request_parameters
        if not activity.in_activity():
            return await super().request(*arguments)
        if type(self.wrapped).request_stream is Model.request_stream:
            with ModelTurn(self.model_name, messages) as turn:
                turn.write((response := await super().request(*arguments)).text or "")
                return _finished(turn, response)
        async with self.request_stream(*arguments) as stream:
            async for _ in stream:
                pass
        return stream.get()

    @asynccontextmanager
    async def request_stream(
        self, messages: list[ModelMessage], *arguments: Any, **options: Any
    ) -> AsyncIterator[StreamedResponse]:
        if not activity.in_activity():
            async with super().request_stream(messages, *arguments, **options) as stream:
                yield stream
            return
        with ModelTurn(self.model_name, messages) as turn:
            async with super().request_stream(messages, *arguments, **options) as stream:
                stream._event_iterator = _written_to(turn, aiter(stream))
                yield stream
            _finished(turn, stream.get())


async def _written_to(
    turn: ModelTurn, events: AsyncIterator[ModelResponseStreamEvent]
) -> AsyncIterator[ModelResponseStreamEvent]:
    async for event in events:
        if isinstance(event, PartStartEvent):
            text = getattr(event.part, "content", None) or getattr(event.part, "args", None)
            turn.write(text if isinstance(text, str) else "", _ARTIFACTS.get(event.part.part_kind))
        elif isinstance(event, PartDeltaEvent):
            delta = event.delta
            text = getattr(delta, "content_delta", None) or getattr(delta, "args_delta", None)
            turn.write(text if isinstance(text, str) else "", _ARTIFACTS.get(delta.part_delta_kind))
        yield event


def _finished(turn: ModelTurn, response: ModelResponse) -> ModelResponse:
    usage, usd = response.usage, None
    with suppress(LookupError, ValueError):
        usd = response.cost().total_price
    turn.finish(usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usd)
    return response


def delegate_tool(
    target: str | Delegation[Any, Any],
    description: str | None = None,
    *,
    name: str | None = None,
    **options: Any,
) -> Tool[Any]:
    """An agent from the config, or a delegation, as a tool. `options` go to `Saga.delegate`."""
    return _as_tool(child_tool(target, description, name, **options))


def mcp_tools(
    agent: str,
    listing: Listing,
    *,
    undos: Undos | None = None,
    approve: Collection[str] = (),
    only: Collection[str] | None = None,
) -> list[Tool[Any]]:
    """The tools of an MCP server in the config. `listing` is what `probe --json` printed."""
    return [_as_tool(each) for each in server_tools(agent, listing, undos, approve, only)]


def _as_tool(child: ChildTool) -> Tool[Any]:
    async def call(**arguments: Any) -> str:
        return await child.call(arguments)

    tool: Tool[Any] = Tool.from_schema(call, child.name, child.description, child.schema)
    tool.metadata = {"temporal": False}
    return tool
