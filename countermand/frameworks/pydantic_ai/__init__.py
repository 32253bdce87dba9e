"""Pydantic AI: give an agent `SagaCapability()`."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic_ai import (
    Agent,
    BinaryContent,
    DeferredToolRequests,
    DeferredToolResults,
    FunctionToolset,
    ModelRetry,
    RunContext,
    Tool,
    ToolFailed,
    ToolReturn,
)
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import (
    AbstractCapability,
    BatchModelRequests,
    CapabilityOrdering,
    CombinedCapability,
    HandleDeferredToolCalls,
    ReinjectSystemPrompt,
)
from pydantic_ai.capabilities.abstract import leaf_capabilities
from pydantic_ai.durable_exec.temporal import AgentPlugin, PydanticAIPlugin, TemporalDurability
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset
from temporalio import activity, workflow
from temporalio.exceptions import ActivityError, TimeoutError
from temporalio.plugin import SimplePlugin
from temporalio.worker import Worker

from countermand import Effect, Messages, Part, UsageError, as_effect
from countermand.frameworks.children import ChildTool, ChildTools, data_uri
from countermand.frameworks.pydantic_ai import approvals, messages
from countermand.frameworks.pydantic_ai import durability as durable
from countermand.frameworks.pydantic_ai.messages import history
from countermand.frameworks.pydantic_ai.turns import Metered
from countermand.frameworks.tools import (
    ByTool,
    Effects,
    is_in_force,
    saga_if_any,
)
from countermand.frameworks.turns import INTERRUPTED

__all__ = ["SagaCapability", "delegate_tool", "history", "mcp_tools"]

_NO_SUCCESS = ("model_retry", "tool_failed", "validation_error", "run_cancelled")
"""The kinds of value in which a tool's activity hands back an error."""
_ONLY_READ = (
    *("web_search", "x_search", "web_fetch", "file_search", "tool_search", "advisor"),
    *("code_execution", "image_generation", "memory", "computer"),
)
"""A provider's own tools that touch nothing of the user's. The last two act through a function."""


class SagaCapability(AbstractCapability[Any]):
    """Makes a step of each model turn and tool call. `effects` is by the names of tools.

    A tool's effect is the one under its name, else its function's `@effect`, else the one under
    `"*"`. The agent needs a name. A sub-agent takes its effects from a capability of its own.

    - An output function, or a tool of your own toolset class, must be `read_only`, `in_workflow` or
      an `@effect`. `Tool(..., durable=False)` is workflow code too.
    - A tool that runs as a child workflow is refused: use `delegate_tool`.
    - An agent that a delegation builds names its model by a string, and has no
      `TemporalDurability`, toolsets or `args_validator`.
    - The model is told of a time-out or a dead worker. Any other exception ends the run.
    """

    def __init__(self, effects: ByTool | None = None) -> None:
        self.effects = Effects(effects)

    def get_ordering(self) -> CapabilityOrdering:
        """A handler of the user's own is the first to be offered a deferred call."""
        return CapabilityOrdering(wrapped_by=[HandleDeferredToolCalls])

    def for_agent(self, agent: AbstractAgent[Any, Any]) -> AbstractCapability[Any]:
        if _capability(agent) is not self:
            return self  # It is given to one run.
        if not workflow.unsafe.in_sandbox() and (module := _module_being_imported()):
            _homes[id(agent)] = agent, module
        added = durable.durability_for(agent)
        return CombinedCapability([self, added]) if added else self

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> Any:
        if (saga := saga_if_any()) is None:
            return await handler()
        leaves = leaf_capabilities(ctx.root_capability) if ctx.root_capability else ()
        if any(isinstance(each, BatchModelRequests) for each in leaves) and is_in_force("batch"):
            raise UsageError(
                "a request in a batch would go on, and be billed, after a cancel; "
                "take BatchModelRequests out of the agent's capabilities"
            )
        if ctx.agent and durable.is_borrowing(ctx):
            durable.check_borrower(ctx.agent)
        with messages.recording(ctx):
            async with saga.as_step(
                "model", "*__model_request*", on_cancel="interrupt", read_only=True
            ):
                return await handler()

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: Any
    ) -> Any:
        messages.catch_up(ctx)
        offered = request_context.model_request_parameters
        hosted = {each.unique_id: each.kind for each in offered.native_tools}
        names = {tool.name for tool in offered.function_tools}
        self.effects.check({*names, *hosted, *_tools(ctx.agent), *_outputs(ctx.agent)})
        if saga_if_any() or activity.in_activity():
            for name in (name for name, kind in hosted.items() if kind not in _ONLY_READ):
                self.effects.require_read_only(name)
        if activity.in_activity():
            return await as_effect("model", INTERRUPTED, {}, partial(handler, request_context))
        return await handler(request_context)

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """Pydantic AI adds the system prompt only to a first request, which may never have run."""
        if (record := messages.current.get()) and record.messages.is_in_conversation:
            return await ReinjectSystemPrompt[Any]().before_model_request(ctx, request_context)
        return request_context

    def get_wrapper_model(self, model: Model) -> Model:
        return Metered(model)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return _Recorded(toolset, self.effects)

    async def wrap_output_process(
        self, ctx: RunContext[Any], *, output_context: Any, output: Any, handler: Any
    ) -> Any:
        if not output_context.has_function or not (saga_if_any() or activity.in_activity()):
            return await handler(output)
        messages.catch_up(ctx)
        name = output_context.function_name or "final_result"
        function = _outputs(ctx.agent).get(name)
        given = output
        if activity.in_activity():
            given = output if isinstance(output, dict) else {"output": output}
        else:
            self.effects.require_in_workflow(name, "an output function", function)
        is_gated = activity.in_activity() or name in self.effects or Effect.of(function)
        if not is_gated:
            return await handler(output)
        approval = await self.effects.approval(name, given, function, is_editable=False)
        if approval.declined:
            raise ModelRetry(str(approval.declined))
        with approval.covering(function):
            if activity.in_activity():
                start = partial(handler, output)
                return await self.effects.run_in_step(name, given, start, function)
            if name not in self.effects:
                return await handler(output)
            async with self.effects.call(name, output, None, function=function):
                return await handler(output)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """Approvals and questions go to a person. Other calls are left for the caller's code."""
        if not ((saga := saga_if_any()) or activity.in_activity()) or not is_in_force("approvals"):
            return None
        messages.catch_up(ctx)
        results = DeferredToolResults()
        for call in requests.approvals:
            arguments = requests.validated_args.get(call.tool_call_id, call.args_as_dict())
            tool = ((ctx.tool_manager and ctx.tool_manager.tools) or {}).get(call.tool_name)
            function = _source(tool)[0] if tool else None
            approval = await self.effects.frameworks_approval(
                call.tool_name, arguments, function, approvals.schema_of(tool, function)
            )
            approvals.give(results, call.tool_call_id, approval)
        for call in requests.calls:
            if saga and requests.kind(call.tool_call_id) == "question":
                question = f"{call.tool_name} asks: {call.args_as_json_str()}"
                results.calls[call.tool_call_id] = await saga.ask(question)
        return results


@dataclass
class _Recorded(WrapperToolset[Any]):
    """It sees a call after every hook that could change its arguments, or skip it."""

    effects: Effects

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        messages.catch_up(ctx)
        with Messages.call(ctx.tool_call_id or "", name, tool_args, _source(tool)[0]) as call:
            result = await self._call(name, tool_args, ctx, tool)
            call.result = result.return_value if isinstance(result, ToolReturn) else result
            return result

    async def _call(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        function, toolset = _source(tool)
        is_theirs = type(toolset).__module__.startswith("pydantic_ai.")
        is_builtin = is_theirs and not isinstance(toolset, durable.TOOLSETS)
        is_in_step = saga_if_any() is None
        if is_in_step and (is_builtin or not activity.in_activity()):
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        has_activity = not is_in_step and self._has_activity(
            name, tool.tool_def, toolset, is_builtin
        )
        schema = approvals.schema_of(tool, function)
        approval = await self.effects.approval(
            name, tool_args, function, schema, has_activity=has_activity
        )
        if approval.declined:
            return str(approval.declined)

        async def run(arguments: dict[str, Any]) -> Any:
            start = partial(self.wrapped.call_tool, name, arguments, ctx, tool)
            if has_activity:
                return await self._as_step(name, arguments, ctx, tool, function)
            with approval.covering(function):
                if is_in_step:
                    return await self.effects.run_in_step(name, arguments, start, function)
                async with self.effects.call(name, arguments, None, function=function):
                    return await start()

        return await approvals.as_approved(approval, run, tool_args, ctx, tool)

    async def _as_step(
        self,
        name: str,
        tool_args: dict[str, Any],
        ctx: RunContext[Any],
        tool: ToolsetTool[Any],
        function: Any,
    ) -> Any:
        start = partial(self.wrapped.call_tool, name, tool_args, ctx)
        if durable.is_borrowing(ctx):
            tool = durable.for_the_stand_in(tool, function)
        has_undo = self.effects.of(name, function).undo is not None
        try:
            return await self.effects.run(
                *(name, tool_args, "*__call_tool", partial(start, tool), "result"),
                function=function,
                failure_in=partial(_failure_in, has_undo),
            )
        except (ActivityError, UsageError) as error:
            # The tool's own error ends the run, as it does anywhere. These are not its own.
            is_lost = isinstance(error.__cause__, TimeoutError)
            if (is_lost or isinstance(error, UsageError)) and is_in_force("failures"):
                raise ToolFailed(f"{name} did not complete: {error.__cause__ or error}") from None
            raise

    def _has_activity(self, name: str, definition: Any, toolset: Any, is_builtin: bool) -> bool:
        setting = (definition.metadata or {}).get("temporal")
        if is_builtin or setting is False or (setting is None and definition.durable is False):
            return False
        if isinstance(setting, dict) and "child_workflow" in setting and is_in_force("children"):
            raise UsageError(
                f"{name} was not run: no run keeps an account of a tool's child workflow; "
                "make it a @delegation, and offer that with delegate_tool()"
            )
        if not isinstance(toolset, durable.TOOLSETS):
            self.effects.require_in_workflow(name, f"a tool of a {type(toolset).__name__}")
        return isinstance(toolset, durable.TOOLSETS)


def _failure_in(has_undo: bool, returned: Any) -> str | None:
    """A tool that asks for approval is run again from its start, so it is undone if it can be."""
    kind = getattr(returned, "kind", None)
    if kind in _NO_SUCCESS or (kind == "approval_required" and has_undo):
        return str(getattr(returned, "message", None) or kind).replace("_required", " required")
    return None


def _source(tool: Any) -> tuple[Any, Any]:
    """A tool's function, if this process has it, and the toolset that it comes from."""
    while hasattr(tool, "source_tool"):
        tool = tool.source_tool
    toolset = tool.toolset
    while isinstance(toolset, WrapperToolset):
        toolset = toolset.wrapped
    schema = getattr(getattr(tool, "call_func", None), "__self__", None)
    return getattr(schema, "function", None), toolset


def _tools(agent: AbstractAgent[Any, Any] | None) -> dict[str, Tool[Any]]:
    """They include those that are hidden from this turn."""
    leaves: list[Any] = []
    for toolset in agent.toolsets if agent else ():
        toolset.apply(leaves.append)
    return {
        k: v for each in leaves if isinstance(each, FunctionToolset) for k, v in each.tools.items()
    }


def _outputs(agent: AbstractAgent[Any, Any] | None) -> dict[str, Any]:
    def functions(output: Any) -> Iterator[Any]:
        if inspect.isroutine(output):
            yield output
        elif isinstance(output, list | tuple):
            yield from (function for each in output for function in functions(each))
        elif type(output).__module__ == "pydantic_ai.output":
            yield from functions(list(vars(output).values()))

    return {each.__name__: each for each in functions(agent and agent.output_type)}


# The worker.

_homes: dict[int, tuple[AbstractAgent[Any, Any], str]] = {}
"""The agents that were built as a module was imported, each with that module's name."""


def _module_being_imported() -> str | None:
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    spec = frame and frame.f_globals.get("__spec__")
    return spec.name if spec and getattr(spec, "_initializing", False) else None


def plugins_for(
    modules: Collection[str], values: Sequence[Any], listed: Sequence[Any]
) -> list[Any]:
    """What a worker needs, beside those `listed`, for the agents among its modules' `values`."""
    named = [each for each in values if isinstance(each, Agent)]
    homes = {*modules, *(home for agent, home in _homes.values() if id(agent) in map(id, named))}
    agents = [*named, *(agent for agent, home in _homes.values() if home in homes)]
    agents = [each for each in agents if _capability(each) and TemporalDurability.from_agent(each)]
    if not agents and not any(each is SagaCapability for each in values):
        return []
    durable.import_models(values)
    is_listed = any(isinstance(each, PydanticAIPlugin) for each in listed)
    return [*([] if is_listed else [PydanticAIPlugin()]), _Agents(agents)]


class _Agents(SimplePlugin):
    def __init__(self, agents: Sequence[AbstractAgent[Any, Any]]) -> None:
        self._agents = {id(agent): agent for agent in agents}.values()
        served: list[Any] = [AgentPlugin(each).activities for each in (*self._agents, _stand_in())]
        super().__init__("countermand.pydantic-ai", activities=[a for each in served for a in each])

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        for agent in self._agents:
            steps = {
                name: tool.function
                for name, tool in _tools(agent).items()
                if tool.durable is not False and (tool.metadata or {}).get("temporal") is not False
            }
            if capability := _capability(agent):
                capability.effects.name_undeclared(agent.name or "", steps)
        await super().run_worker(worker, next)


@functools.cache
def _stand_in() -> AbstractAgent[Any, Any]:
    return durable.stand_in(SagaCapability())


def _capability(agent: AbstractAgent[Any, Any]) -> SagaCapability | None:
    leaves = leaf_capabilities(agent.root_capability)
    return next((each for each in leaves if isinstance(each, SagaCapability)), None)


_their_iter = Agent.iter


@functools.wraps(_their_iter)
def _iter(self: Agent[Any, Any], *arguments: Any, **options: Any) -> Any:
    """Every run of any agent begins here. One that has no capability of ours has no other hook."""
    given = list(options.get("capabilities") or ())
    is_ours = _capability(self) or any(isinstance(each, SagaCapability) for each in given)
    if saga_if_any() and not (is_ours and TemporalDurability.from_agent(self)):
        if is_in_force("capability"):
            raise UsageError(
                f"the agent {self.name or 'here'} cannot run in a delegation as it is; give it "
                "a name=, a model and capabilities=[SagaCapability()], or run it inside a step"
            )
    elif not is_ours and activity.in_activity() and "__call_tool" in activity.info().activity_type:
        options["capabilities"] = [*given, SagaCapability()]
    messages.has_history.set(options.get("message_history") is not None)
    return _their_iter(self, *arguments, **options)


Agent.iter = _iter  # type: ignore[method-assign]


class _Children(ChildTools[Tool[Any]]):
    def as_tool(self, child: ChildTool) -> Tool[Any]:
        async def call(**arguments: Any) -> Any:
            return await child.call(arguments)

        tool: Tool[Any] = Tool.from_schema(call, child.name, child.description, child.schema)
        tool.metadata = {"temporal": False}
        tool.strict = False  # Or else the schema is rewritten to allow no other arguments.
        return tool

    def block(self, each: str | Part) -> Any:
        return each if isinstance(each, str) else BinaryContent.from_data_uri(data_uri(each))


delegate_tool, mcp_tools = _Children().delegate_tool, _Children().mcp_tools
