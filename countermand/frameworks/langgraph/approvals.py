"""What a person may change in a tool's call, and how its message tells the model what they did."""

from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool

from countermand import Approval, Declined
from countermand.frameworks.langgraph import wire


def schema_of(tool: BaseTool) -> dict[str, Any]:
    """As the model has it, so without the arguments that the graph injects."""
    schema: Any = tool.tool_call_schema
    if isinstance(schema, dict):
        return schema
    return dict(
        schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema.schema()
    )


def told(approval: Approval, output: Any) -> Any:
    """A tool's output, or a `ToolNode`'s, with the notice of a change in its messages."""
    if not approval.changes:
        return output
    messages = wire.tool_messages(output)
    for message in messages:
        if isinstance(message.content, str):
            message.content = approval.for_a_model(message.content)
        else:
            message.content = [{"type": "text", "text": approval.notice}, *message.content]
    return output


def as_result(output: Any, tool: str, call_id: str | None) -> Any:
    """A tool that is called with an id must give a message."""
    if isinstance(output, Declined) and call_id is not None:
        return ToolMessage(str(output), name=tool, tool_call_id=call_id)
    return output
