"""What OpenAI and Anthropic refuse in a conversation, as either of OpenAI's APIs writes it."""

from typing import Any

from countermand.testing.model.dialects import Json


def fault_in(request: Json) -> str | None:
    items = request.get("messages") or request.get("input")
    if not isinstance(items, list) or request.keys() & {"previous_response_id", "conversation"}:
        return None
    unanswered: list[str] = []
    is_replying = False
    for item in items:
        kind, role = item.get("type", ""), item.get("role")
        calls = [each["id"] for each in item.get("tool_calls") or ()]
        if role == "tool" or kind.endswith("_call_output"):
            if (id := item.get("tool_call_id") or item.get("call_id")) not in unanswered:
                return f"the result for {id} follows no call"
            unanswered.remove(id)
            is_replying = False
            continue
        if unanswered and not (is_replying and "input" in request and role in (None, "assistant")):
            break
        if role is not None and not calls and _is_empty(item.get("content")):
            return f"a message of the {role} is empty"
        unanswered += [item["call_id"]] if "call_id" in item else calls
        is_replying = True
    return f"the call {unanswered[0]} has no result" if unanswered else None


def _is_empty(content: Any) -> bool:
    if isinstance(content, list):
        return all(_is_empty(each.get("text", "a file")) for each in content)
    return not (content or "").strip()
