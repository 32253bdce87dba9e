"""Gives a Pydantic AI agent its `TemporalDurability`, with our defaults for time and retries.

An agent that is built in workflow code has no activities on any worker. It borrows those of a
stand-in, which finds its model by name and its tools by where their functions are defined.
"""

import contextlib
import functools
import inspect
import re
import typing
from collections.abc import Iterable
from dataclasses import replace
from datetime import timedelta
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai import Agent, FunctionToolset, RunContext, Tool
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.durable_exec.temporal import TemporalDurability
from pydantic_ai.models import infer_model
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.toolsets import ToolsetTool
from pydantic_ai.toolsets._dynamic import DynamicToolset
from temporalio import workflow

from countermand import Delegation, UsageError
from countermand.frameworks.pydantic_ai.comparison import comparable
from countermand.frameworks.tools import ATTEMPTS, found_at, reference_to
from countermand.frameworks.turns import TURN_RETRIES, TURN_TIMEOUT

STAND_IN = "built_in_a_run"
_FUNCTION = "countermand.function"
_THEIR_TIMEOUT = timedelta(seconds=60)


TOOLSETS: tuple[type, ...] = (FunctionToolset, DynamicToolset)
"""Those whose tools it runs as activities."""
with contextlib.suppress(ImportError):
    from pydantic_ai.mcp import MCPToolset

    TOOLSETS += (MCPToolset,)


class Borrowed(TemporalDurability[Any]):
    def _check_bindable(self) -> None:
        pass


def durability_for(agent: AbstractAgent[Any, Any]) -> TemporalDurability[Any] | None:
    """What to add to an agent that is being built, if it has none and can have one."""
    durability = TemporalDurability.from_agent(agent)
    added: TemporalDurability[Any] | None = None
    if durability is None and workflow.in_workflow():
        durability = added = Borrowed(name=STAND_IN)
    elif durability is None and agent.name and agent.model:
        durability = added = TemporalDurability()
    if durability is not None:
        _set_defaults(durability)
        durability.run_context_type = comparable(durability.run_context_type)
    if not workflow.in_workflow():
        import_models([agent.model])
    return added


def import_models(values: Iterable[Any]) -> None:
    """Those that are named among these values, or in their code.

    Each run makes its model anew. The first would spend seconds on imports, and be taken for a
    deadlock.
    """
    for value in values:
        if isinstance(value, Delegation):
            import_models([value.function])
        elif inspect.isfunction(value):
            import_models([value.__code__])
        elif inspect.iscode(value):
            import_models(value.co_consts)
        elif isinstance(value, str) and re.fullmatch(r"[\w/-]+:\w\S*", value):
            _import_model(value)


@functools.cache
def _import_model(name: str) -> None:
    with contextlib.suppress(Exception):
        infer_model(name)


def _set_defaults(durability: TemporalDurability[Any]) -> None:
    """Its own would cut a turn off after a minute, and try everything again for ever."""
    turns, others = durability._model_activity_config, durability.activity_config
    if turns.get("start_to_close_timeout") == _THEIR_TIMEOUT:
        turns["start_to_close_timeout"] = TURN_TIMEOUT
    for config, attempts in ((turns, TURN_RETRIES.maximum_attempts), (others, ATTEMPTS)):
        if (policy := config["retry_policy"]) and not config.get("schedule_to_close_timeout"):
            policy.maximum_attempts = policy.maximum_attempts or attempts


def is_borrowing(ctx: RunContext[Any]) -> bool:
    return isinstance(TemporalDurability.from_run_context(ctx), Borrowed)


def check_borrower(agent: AbstractAgent[Any, Any]) -> None:
    """The stand-in has no activities but for a model and for plain functions."""
    leaves: list[Any] = []
    for toolset in agent.toolsets:
        toolset.apply(leaves.append)
    is_plain = all(each.id == "<agent>" for each in leaves) and not any(
        tool.args_validator for each in leaves for tool in each.tools.values()
    )
    if not is_plain or not isinstance(agent.model, str):
        raise UsageError(
            "an agent that is built in a delegation names its model by a string, and has no "
            "toolsets and no args_validator; build this one at the top of a module"
        )


def for_the_stand_in(tool: ToolsetTool[Any], function: Any) -> ToolsetTool[Any]:
    if (reference := reference_to(function)) is None:
        raise UsageError(
            f"{tool.tool_def.name} was not run: its agent is built in a delegation, so a worker "
            "must be able to import its function; define that at the top of a module, and give "
            "it what it needs through `deps`"
        )
    metadata = {**(tool.tool_def.metadata or {}), _FUNCTION: reference}
    return replace(tool, tool_def=replace(tool.tool_def, metadata=metadata))


def stand_in(capability: AbstractCapability[Any]) -> Agent[Any, Any]:
    agent: Agent[Any, Any] = Agent(
        "test", name=STAND_IN, deps_type=object, capabilities=[capability], defer_model_check=True
    )
    vars(agent._function_toolset)["tool_for_tool_def"] = _tool_for
    return agent


def _tool_for(definition: ToolDefinition, *, ctx: RunContext[Any], **_: Any) -> ToolsetTool[Any]:
    if (function := found_at((definition.metadata or {})[_FUNCTION])) is None:
        raise KeyError(definition.name)
    for hint in typing.get_type_hints(function).values():
        if typing.get_origin(hint) is RunContext:
            ctx.deps = TypeAdapter(typing.get_args(hint)[0]).validate_python(ctx.deps)
    toolset = FunctionToolset[Any]([Tool(function, name=definition.name)])
    return toolset.tool_for_tool_def(definition, ctx=ctx)
