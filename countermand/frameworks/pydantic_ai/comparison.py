"""What a resumed run compares of the activities of a Pydantic AI agent: all but its bookkeeping.

Only the framework's own records are opened, so nothing is ever taken out of a user's value.
"""

import re
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.durable_exec import conversation_id_from_run_id
from pydantic_ai.durable_exec.temporal import TemporalRunContext

from countermand import compare_arguments
from countermand.frameworks.turns import digest_of

_CONTEXT, _MODEL = "serialized_run_context", "countermand_model"
_CONVERSATION = "countermand_conversation"
_RECORDS = {
    *("messages", "parts", "part", "response", "event", "origin", "source", "request_context"),
    *("model_request_parameters", "function_tools", "output_tools", "instruction_parts", "id"),
    *("tool_def", _CONTEXT),
}
"""The keys under which the framework has records of its own."""
_BOOKKEEPING = {
    *("timestamp", "request_timestamp", "duration", "deadline", "failed_attempts", "usage"),
    *("run_id", "record_id", "enqueue_id", "history_digest", "_run_span", "_tool_call_span"),
    *("usage_limits", "trace_include_content", "instrumentation_version", "conversation_id"),
}
_OCCASION = {"tool_call_id", "run_step", "retry", "retries", "available_tool_names", _MODEL}
_SET = re.compile(r".*_(ids|names)")
_GENERATED_KEY = re.compile(r"(?<=:)[\da-f]+(?=>$)")
"""In the id that a capability gets for one run, if it has none of its own."""


def _work(arguments: list[Any]) -> Any:
    given, *deps = arguments
    given = _record(given)
    if "tool_args" in given:
        given["tool_def"] = None  # It is for the model, whose turns are compared by it.
    context = given.pop(_CONTEXT, None) or {}
    return [given, {k: v for k, v in context.items() if k not in _OCCASION}, deps]


def _occasion(arguments: list[Any]) -> Any:
    context = _record(arguments[0].get(_CONTEXT) or {})
    return {key: value for key, value in context.items() if key in _OCCASION}


def _record(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_record, value)]
    if not isinstance(value, dict):
        return value
    kept = {key: _field(key, each) for key, each in value.items() if key not in _BOOKKEEPING}
    if kept.get("part_kind") == "retry-prompt" and not kept.get("tool_name"):
        kept.pop("tool_call_id", None)  # It is random, and is not sent.
    return kept


def _field(key: str, value: Any) -> Any:
    if key in _RECORDS:
        return _record(value)
    if key.endswith("capability_id") and isinstance(value, str):
        return _GENERATED_KEY.sub("", value)
    if _SET.fullmatch(key) and isinstance(value, list):
        return sorted(_GENERATED_KEY.sub("", str(each)) for each in value)
    return value


def comparable(theirs: type[TemporalRunContext[Any]]) -> type[TemporalRunContext[Any]]:
    """An activity's arguments would not say which model an agent has, or who chose its ids."""

    def serialize_run_context(_: object, ctx: RunContext[Any]) -> dict[str, Any]:
        model = vars(ctx).get("model")
        about = [getattr(model, name, None) for name in ("system", "model_name", "settings")]
        runs = {ctx.run_id, *(each.run_id for each in vars(ctx).get("messages", ()))}
        is_generated = ctx.conversation_id in [conversation_id_from_run_id(r) for r in runs if r]
        own = {} if is_generated else {_CONVERSATION: ctx.conversation_id}
        return {**theirs.serialize_run_context(ctx), _MODEL: digest_of(about), **own}

    base = getattr(theirs, "__origin__", theirs)
    members: dict[str, Any] = {
        "serialize_run_context": classmethod(serialize_run_context),
        _MODEL: None,
    }
    return theirs if hasattr(base, _MODEL) else type(base.__name__, (base,), members)


compare_arguments("agent__*__*", _work, occasion=_occasion)
