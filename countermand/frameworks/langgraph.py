"""LangGraph: use `SagaPlugin(graphs)` in place of Temporal's plugin, and `invoke` a graph."""

import asyncio
import base64
import inspect
from collections.abc import Awaitable, Callable, Collection, Mapping
from datetime import timedelta
from functools import partial
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import ToolMessage
from langchain_core.outputs import LLMResult
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.prebuilt import ToolNode
from pydantic_core import from_json, to_jsonable_python
from temporalio import langgraph
from temporalio.common import RetryPolicy

from countermand import Delegation, Effect, UsageError, current_saga
from countermand.frameworks.mcp import Listing, Undos, server_tools
from countermand.frameworks.tools import ChildTool, Effects, child_tool, saga_if_any
from countermand.frameworks.turns import ModelTurn, keeping_conversation

__all__ = ["SagaPlugin", "delegate_tool", "invoke"]

Node = Callable[..., Awaitable[Any]]

_DEFAULTS = {
    "start_to_close_timeout": timedelta(minutes=5),
    "retry_policy": RetryPolicy(maximum_attempts=3),
}
_RESULT = "result.shown"
_SERIALIZER = JsonPlusSerializer(allowed_msgpack_modules=True)


async def invoke(name: str, input: Any, config: Any = None, **options: Any) -> Any:
    """Run a graph of the plugin's inside a delegation, and give its last state."""
    state, app = input, langgraph.graph(name).compile()

    def conversation() -> Any:
        return state.get("messages", state) if isinstance(state, dict) else state

    with keeping_conversation(current_saga(), conversation):
        async for latest in app.astream(input, config, stream_mode="values", **options):
            state = latest
    return state


class SagaPlugin(langgraph.LangGraphPlugin):
    """Makes a step of each node of these graphs, and of each call in a `ToolNode`.

    `effects` is by the names of tools and nodes. A cancel interrupts a node that has none.
    `options` are those of `LangGraphPlugin`.
    """

    def __init__(
        self,
        graphs: Mapping[str, Any],
        *,
        effects: Mapping[str, Effect] | None = None,
        default_activity_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        builders = {name: getattr(graph, "builder", graph) for name, graph in graphs.items()}
        self._effects = Effects(effects)
        self._names = {
            f"{graph}.{node}": node for graph in builders for node in builders[graph].nodes
        }
        self._effects.check({name for graph in builders.values() for name in _prepare(graph)})
        defaults = _DEFAULTS | dict(default_activity_options or {})
        super().__init__(builders, default_activity_options=defaults, **options)

    def execute(
        self, activity_name: str, func: Callable[..., Any], kwargs: dict[str, Any] | None = None
    ) -> Callable[..., Any]:
        if activity_name not in self._names or (kwargs or {}).get("execute_in") != "activity":
            return super().execute(activity_name, func, kwargs)
        name, tools = self._names[activity_name], getattr(func, "__self__", None)
        in_activity = _as_activity(activity_name, func, isinstance(tools, ToolNode))
        start = super().execute(activity_name, in_activity, kwargs)

        async def remotely(state: Any, **given: Any) -> Any:
            return _unpack((await start(_pack(state), **given))["update"])

        # Not a closure: LangGraph searches those for subgraphs, and would go round the ToolNode.
        is_turn = getattr(func, "__module__", None) == "langchain.agents.factory"
        return partial(self._run_node, name, tools, remotely, is_turn)

    async def _run_node(
        self, name: str, tools: Any, remotely: Node, is_turn: bool, state: Any, **given: Any
    ) -> Any:
        if (saga := saga_if_any()) is None:
            return await remotely(state, **given)
        if isinstance(tools, ToolNode):
            return await self._call_tools(tools, remotely, state, given)
        if name in self._effects:
            async with self._effects.call(name, state, "*", _RESULT):
                return await remotely(state, **given)
        with saga.as_step(name, on_cancel="interrupt", read_only=is_turn):
            return await remotely(state, **given)

    async def _call_tools(
        self, node: ToolNode, remotely: Node, input: Any, given: dict[str, Any]
    ) -> Any:
        """One step for each call, so that each has its own undo and is never repeated."""
        calls, input_type = node._parse_input(input)
        state = node._extract_state(input, given["config"])

        async def one(call: Any) -> Any:
            name, alone = call["name"], {"__type": "tool_call_with_context", "tool_call": call}
            tool = node.tools_by_name.get(name)
            if tool is None:  # The node tells the model so.
                return await node._afunc({**alone, "state": state}, **given)
            local = self._effects[name].in_workflow or "countermand" in (tool.metadata or {})
            matching, run = (None, node._afunc) if local else ("*", remotely)
            try:
                async with self._effects.call(name, call["args"], matching, _RESULT):
                    return await run({**alone, "state": state}, **given)
            except UsageError as error:  # Its undo could not take the model's arguments.
                if local:
                    raise
                return ToolMessage(f"Error: {error}", tool_call_id=call["id"], status="error")

        updates = await asyncio.gather(*map(one, calls))
        return node._combine_tool_outputs([o for u in updates for o in _outputs(u)], input_type)


def _prepare(graph: Any) -> list[str]:
    """Make a graph fit to run in a workflow, and give the names of its nodes and tools."""
    names = list(graph.nodes)
    for node in graph.nodes.values():
        node.metadata = {"execute_in": "activity", **(node.metadata or {})}
        if node.metadata["execute_in"] == "activity" and getattr(node.runnable, "afunc", None):
            node.runnable.func = None  # Only the async form can be interrupted.
        names += getattr(node.runnable, "tools_by_name", ())
    for branches in graph.branches.values():
        for branch in branches.values():
            if getattr(branch.path, "func", None):
                branch.path.afunc = None  # That would use a thread, which a workflow cannot.
    return names


def _as_activity(name: str, func: Callable[..., Any], is_tool: bool) -> Node:
    """State crosses in LangGraph's own format, for as JSON its messages would become dicts."""
    takes = inspect.signature(func).parameters

    async def run(packed: str, runtime: Any, **given: Any) -> dict[str, Any]:
        config: Any = {**(var_child_runnable_config.get() or {}), "callbacks": [_Meter()]}
        var_child_runnable_config.set(config)
        given = {k: v for k, v in {"config": config, "runtime": runtime}.items() if k in takes}
        update = func(_unpack(packed), **given)
        update = await update if inspect.isawaitable(update) else update
        shown = _tool_result(update) if is_tool else update
        return {"update": _pack(update), "shown": to_jsonable_python(shown, fallback=str)}

    run.__qualname__ = name
    return run


def _outputs(update: Any) -> list[Any]:
    """The messages and commands in what a `ToolNode` returns."""
    if isinstance(update, dict | list):
        inner = update.values() if isinstance(update, dict) else update
        return [output for each in inner for output in _outputs(each)]
    return [update]


def _tool_result(update: Any) -> Any:
    """A `ToolNode` has written any result but text as JSON."""
    for message in _outputs(update):
        if isinstance(message, ToolMessage) and message.status == "success":
            content = message.content
            is_json = isinstance(content, str) and content.startswith(("{", "["))
            try:
                return from_json(str(content)) if is_json else content
            except ValueError:
                return content
    return None


def _pack(value: Any) -> str:
    kind, data = _SERIALIZER.dumps_typed(value)
    return f"{kind}:{base64.b64encode(data).decode()}"


def _unpack(packed: str) -> Any:
    kind, _, data = packed.partition(":")
    return _SERIALIZER.loads_typed((kind, base64.b64decode(data)))


class _Meter(BaseCallbackHandler):
    """Hears every request to a chat model within one step."""

    raise_error = run_inline = True

    def __init__(self) -> None:
        self._turns: dict[UUID, ModelTurn] = {}

    def on_chat_model_start(self, serialized: Any, messages: Any, **about: Any) -> None:
        model = (about.get("metadata") or {}).get("ls_model_name")
        prompt = [[each.content, getattr(each, "tool_calls", None)] for each in messages[0]]
        self._turns[about["run_id"]] = ModelTurn(model, prompt)

    def on_llm_new_token(self, token: Any, **about: Any) -> None:
        if (turn := self._turns.get(about["run_id"])) and (chunk := about.get("chunk")):
            turn.write(chunk.text)
            for call in getattr(chunk.message, "tool_call_chunks", ()):
                turn.write(call.get("args") or "", None)
            if turn.step.cancelling and not _in_event_loop():
                raise asyncio.CancelledError  # No cancel reaches a sync node's thread otherwise.

    def on_llm_end(self, response: LLMResult, **about: Any) -> None:
        message = getattr(response.generations[0][0], "message", None)
        turn, used = self._turns.get(about["run_id"]), getattr(message, "usage_metadata", None)
        if turn and used:
            cached = used.get("input_token_details", {}).get("cache_read") or 0
            turn.finish(used["input_tokens"], used["output_tokens"], cached)

    def on_llm_error(self, error: BaseException, **about: Any) -> None:
        if turn := self._turns.get(about["run_id"]):
            turn.fail(error)

    # A model streams if any of its handlers has these two.

    def tap_output_aiter(self, run_id: UUID, output: Any) -> Any:
        return output

    tap_output_iter = tap_output_aiter


def _in_event_loop() -> bool:
    return asyncio._get_running_loop() is not None


def delegate_tool(
    target: str | Delegation[Any, Any],
    description: str | None = None,
    *,
    name: str | None = None,
    **options: Any,
) -> BaseTool:
    """An agent from the config, or a delegation, as a tool. `options` go to `Saga.delegate`."""
    return _as_tool(child_tool(target, description, name, **options))


def mcp_tools(
    agent: str,
    listing: Listing,
    *,
    undos: Undos | None = None,
    approve: Collection[str] = (),
    only: Collection[str] | None = None,
) -> list[BaseTool]:
    """The tools of an MCP server in the config. `listing` is what `probe --json` printed."""
    return [_as_tool(each) for each in server_tools(agent, listing, undos, approve, only)]


def _as_tool(child: ChildTool) -> BaseTool:
    async def call(**arguments: Any) -> str:
        return await child.call(arguments)

    return StructuredTool(
        name=child.name,
        description=child.description,
        args_schema=child.schema,
        coroutine=call,
        metadata={"countermand": True},
    )
