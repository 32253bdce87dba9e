"""The OpenAI Agents SDK. `SagaPlugin` takes the place of Temporal's `OpenAIAgentsPlugin`."""

import contextlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from agents import (
    Agent,
    AgentBase,
    FunctionTool,
    Model,
    ModelProvider,
    MultiProvider,
    RunConfig,
    run,
)
from agents.tool_context import ToolContext
from temporalio.converter import DataConverter
from temporalio.openai_agents import (
    ModelActivityParameters,
    OpenAIAgentsPlugin,
    OpenAIPayloadConverter,
)
from temporalio.worker import Worker

from countermand import Part, Saga, as_effect
from countermand.frameworks.children import ChildTool, ChildTools, data_uri
from countermand.frameworks.openai_agents.messages import Record, history
from countermand.frameworks.openai_agents.tools import CHILD, Tools, in_a_tool
from countermand.frameworks.openai_agents.turns import Metered, MeteredProvider
from countermand.frameworks.tools import ByTool, Effects, saga_if_any
from countermand.frameworks.turns import (
    INTERRUPTED,
    TURN_RETRIES,
    TURN_TIMEOUT,
)

__all__ = ["SagaPlugin", "delegate_tool", "history", "mcp_tools"]


class SagaPlugin(OpenAIAgentsPlugin):
    """Makes a step of each model turn and of each call of a tool, for every agent.

    `effects` is by the names of tools, which are checked against those of `agents`. A tool that
    runs as a step gets a copy of the run's context, if its `context_type` is given. `options` are
    those of `OpenAIAgentsPlugin`.

    - A tool's result reaches the model as JSON, and so does a failure for good.
    - A local shell, patch, custom or Nexus tool must say `Effect(in_workflow=True)`. A shell or an
      MCP server that the provider runs must be `read_only`.
    - Temporal's `temporal_mcp_server()` works with `mcp_servers=` and
      `temporalio-openai-agents[mcp]`. A worker's runs may share one connection to it.
    """

    def __init__(
        self,
        *agents: Agent[Any],
        effects: ByTool | None = None,
        context_type: Any = None,
        model_provider: ModelProvider | None = None,
        model_params: ModelActivityParameters | None = None,
        **options: Any,
    ) -> None:
        params = _with_our_defaults(model_params or ModelActivityParameters())
        super().__init__(params, MeteredProvider(model_provider), **options)
        by_tool = Effects(effects)
        tools = self._tools = Tools(agents, by_tool, context_type)
        if tools.agents and not any(agent.mcp_servers for agent in tools.agents):
            by_tool.check({each.name for agent in tools.agents for each in agent.tools})
        add_theirs, their_context, ours = self.activities, self.run_context, tools.activities()
        assert callable(add_theirs) and their_context is not None

        @contextlib.asynccontextmanager
        async def run_context() -> AsyncIterator[None]:
            async with their_context():  # It puts the earlier runner back.
                run.set_default_agent_runner(
                    _Runner(run.get_default_agent_runner(), tools, model_provider)
                )
                yield

        self.activities = lambda given: [*add_theirs(given), *ours]
        self.run_context = run_context
        self.data_converter = _with_our_payloads

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        self._tools.name_undeclared()
        await super().run_worker(worker, next)


def plugins_for(
    modules: Collection[str], values: Sequence[Any], listed: Sequence[Any]
) -> list[Any]:
    """What a worker needs, beside those `listed`, for the agents among its modules' `values`."""
    if any(isinstance(each, OpenAIAgentsPlugin) for each in listed):
        return []
    return [SagaPlugin(*(each for each in values if isinstance(each, Agent)))]


def _with_our_defaults(params: ModelActivityParameters) -> ModelActivityParameters:
    """Its own would cut a turn off after a minute, and try it again for ever."""
    if params.start_to_close_timeout == ModelActivityParameters.start_to_close_timeout:
        params = replace(params, start_to_close_timeout=TURN_TIMEOUT)
    return replace(params, retry_policy=params.retry_policy or TURN_RETRIES)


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
    def __init__(
        self, inner: run.AgentRunner, tools: Tools, provider: ModelProvider | None
    ) -> None:
        self._inner, self.tools, self._provider = inner, tools, provider

    async def run(self, starting_agent: Any, input: Any, **options: Any) -> Any:
        if (saga := saga_if_any()) is None:
            agent = _metered_in_a_tool(starting_agent, options, self._provider)
            start = partial(self._inner.run, agent, input, **options)
            return await (
                as_effect("agent", INTERRUPTED, {}, start) if in_a_tool.get() else start()
            )
        record = Record(input)
        options |= record.options(_config(options), options.get("hooks"))
        with record.messages, _turns_as_steps(saga):
            result = await self._inner.run(starting_agent, input, **options)
            record.take_answers(result.to_input_list())
            return result

    def run_streamed(self, starting_agent: Any, input: Any, **options: Any) -> Any:
        saga, agent = saga_if_any(), _metered_in_a_tool(starting_agent, options, self._provider)
        if saga is None:
            return self._inner.run_streamed(agent, input, **options)
        record = Record(input)
        options |= record.options(_config(options), options.get("hooks"))
        # The task that this starts keeps the record and the declaration.
        with record.messages.left_running(), _turns_as_steps(saga):
            return self._inner.run_streamed(agent, input, **options)

    def run_sync(self, starting_agent: Any, input: Any, **options: Any) -> Any:
        agent = _metered_in_a_tool(starting_agent, options, self._provider)
        return self._inner.run_sync(agent, input, **options)


def _turns_as_steps(saga: Saga) -> Any:
    return saga.as_step("model", "invoke_model_activity*", on_cancel="interrupt", read_only=True)


def _config(options: dict[str, Any]) -> RunConfig:
    config = options.get("run_config") or RunConfig()
    return RunConfig(**config) if isinstance(config, dict) else config


def _metered_in_a_tool(
    agent: Agent[Any], options: dict[str, Any], default: ModelProvider | None
) -> Agent[Any]:
    """A sub-agent's turns count for the tool's step. This changes the run's config in `options`."""
    if not in_a_tool.get():
        return agent

    def metered(model: Any) -> Any:
        is_bare = isinstance(model, Model) and not isinstance(model, Metered)
        return Metered(model, is_retried=False) if is_bare else model

    config = _config(options)
    if not isinstance(config.model_provider, MeteredProvider):  # An agent as a tool inherits it.
        given = config.model_provider
        provider = MeteredProvider(
            default if default and _is_default(given) else given, is_retried=False
        )
        options["run_config"] = replace(
            config, model_provider=provider, model=metered(config.model)
        )
    return replace(agent, model=metered(agent.model)) if isinstance(agent.model, Model) else agent


def _is_default(provider: ModelProvider) -> bool:
    """A RunConfig does not say whether it was given one."""
    return (
        type(provider) is MultiProvider
        and provider.provider_map is None
        and vars(provider.openai_provider) == vars(MultiProvider().openai_provider)
    )


_their_tools = AgentBase.get_all_tools


async def _all_tools(self: AgentBase[Any], run_context: Any) -> list[Any]:
    tools, runner = await _their_tools(self, run_context), run.get_default_agent_runner()
    return [runner.tools.adapted(each) for each in tools] if isinstance(runner, _Runner) else tools


# The SDK has no hook for this, and it copies agents, so it has to be on their class.
AgentBase.get_all_tools = _all_tools  # type: ignore[method-assign]


class _Children(ChildTools[FunctionTool]):
    def as_tool(self, child: ChildTool) -> FunctionTool:
        async def call(context: ToolContext[Any], arguments: str) -> Any:
            try:
                given = json.loads(arguments or "{}")
            except ValueError as error:
                return f"Error: the arguments are not JSON: {error}"
            return await child.call(given)

        vars(call)[CHILD] = True
        return FunctionTool(
            child.name, child.description, child.schema, call, strict_json_schema=False
        )

    def block(self, each: str | Part) -> dict[str, Any]:
        if isinstance(each, str):
            return {"type": "text", "text": each}
        return {"type": "image", "image_url": data_uri(each)}


delegate_tool, mcp_tools = _Children().delegate_tool, _Children().mcp_tools
