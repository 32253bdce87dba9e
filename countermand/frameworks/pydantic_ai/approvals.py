"""What a person may change in a call, and how its result tells the model what they did."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from pydantic_ai import (
    DeferredToolResults,
    ModelRetry,
    RunContext,
    ToolApproved,
    ToolDenied,
    ToolFailed,
    ToolReturn,
)
from pydantic_ai.messages import is_multi_modal_content
from pydantic_ai.toolsets import ToolsetTool

from countermand import Approval
from countermand.frameworks.tools import is_yes

_CHANGED = "countermand.changed"


def schema_of(tool: ToolsetTool[Any] | None, function: Any) -> dict[str, Any] | None:
    """None if the function says it better: the model's schema opens up a lone parameter."""
    parameters = inspect.signature(function).parameters.values() if function else None
    if tool is None or (parameters and all(p.kind != p.VAR_KEYWORD for p in parameters)):
        return None
    return tool.tool_def.parameters_json_schema


def give(results: DeferredToolResults, call: str, approval: Approval) -> None:
    """Enter the answer to an approval that Pydantic AI itself has asked for."""
    if approval.declined and approval.declined.note:
        results.approvals[call] = ToolDenied(str(approval.declined))
    elif approval.changes:
        results.approvals[call] = ToolApproved(override_args=approval.arguments)
        results.metadata[call] = {_CHANGED: True}
    else:
        results.approvals[call] = is_yes(approval)


async def as_approved(
    approval: Approval,
    run: Callable[[dict[str, Any]], Awaitable[Any]],
    arguments: dict[str, Any],
    ctx: RunContext[Any],
    tool: ToolsetTool[Any],
) -> Any:
    """`run` with any changes, of which its result or its failure then tells."""
    was_changed = isinstance(ctx.tool_call_metadata, dict) and _CHANGED in ctx.tool_call_metadata
    if not (approval.changes or was_changed):
        return await run(arguments)
    arguments = arguments | approval.changes
    told = replace(approval, changes=arguments)
    try:
        if approval.changes and tool.args_validator_func is not None:
            checked = tool.args_validator_func(ctx, **arguments)
            if inspect.isawaitable(checked):
                await checked
        result = await run(arguments)
    except (ModelRetry, ToolFailed) as error:
        kind = ModelRetry if isinstance(error, ModelRetry) else ToolFailed
        raise kind(told.for_a_model(error.message)) from None
    if isinstance(result, ToolReturn):
        return replace(result, return_value=_noted(told, result.return_value))
    return _noted(told, result)


def _noted(approval: Approval, result: Any) -> Any:
    parts = result if isinstance(result, list) else [result]
    has_files = any(map(is_multi_modal_content, parts))
    return [approval.notice, *parts] if has_files else approval.for_a_model(result)
