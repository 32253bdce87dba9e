"""Asks a person what a node that has paused wants to know."""

import contextlib
import json
from typing import Any

from countermand import Saga
from countermand.frameworks.langgraph.pauses import Pause
from countermand.frameworks.langgraph.wire import as_json

_WORDS = {
    **dict.fromkeys(("yes", "y", "true", "ok", "approve", "approved"), "approve"),
    **dict.fromkeys(("no", "n", "false", "deny", "decline", "declined", "reject"), "reject"),
}
_FORMS = {
    "approve": "yes",
    "reject": "no",
    "edit": '{"type": "edit", "edited_action": {"name": ..., "args": ...}}',
    "respond": '{"type": "respond", "message": ...}',
}


async def answers(saga: Saga, node: str, pause: Pause) -> dict[str, Any]:
    """By the ids of the interrupts."""
    if not pause.interrupts:
        await saga.approve(f"Go on with {node}?")
    note = f"\n\nThe last answer would not do: {pause.objection}" if pause.objection else ""
    return {each.id: await _answer(saga, each, note) for each in pause.interrupts}


async def _answer(saga: Saga, interrupt: Any, note: str) -> Any:
    value, schema = interrupt.value, interrupt.response_schema
    if isinstance(value, dict) and value.keys() == {"action_requests", "review_configs"}:
        decisions: list[Any] = []
        for action, review in zip(value["action_requests"], value["review_configs"], strict=True):
            decisions.append(await _decision(saga, action, review["allowed_decisions"], note))
        return {"decisions": decisions}
    if isinstance(value, dict) and value.get("type") == "tool_approval" and schema:
        allowed = [kind for kind in _FORMS if f'"const": "{kind}"' in json.dumps(schema)]
        return await _decision(saga, value, allowed, note)
    answer = await saga.ask((value if isinstance(value, str) else shown(value)) + note)
    return _parsed(answer) if schema and schema.get("type") != "string" else answer


async def _decision(saga: Saga, action: Any, allowed: list[str], note: str) -> Any:
    """For `HumanInTheLoopMiddleware`. An answer that it would not take is asked for again."""
    text = action.get("description") or f"Run {action['name']} with {shown(action['args'])}?"
    text += f"\n\nAnswer {' or '.join(_FORMS[kind] for kind in allowed)}.{note}"
    while True:
        answer = _parsed(await saga.ask(text))
        match answer:
            case {"decisions": [only]}:
                answer = only
            case str() | bool():
                answer = {"type": _WORDS.get(str(answer).strip().casefold())}
        match answer:
            case (
                {"type": "approve" | "reject"}
                | {"type": "respond", "message": str()}
                | {"type": "edit", "edited_action": {"name": str(), "args": dict()}}
            ) if answer["type"] in allowed:
                return answer


def _parsed(answer: Any) -> Any:
    """The command line gives an answer as text."""
    with contextlib.suppress(ValueError, TypeError):
        return json.loads(answer)
    return answer


def shown(value: Any) -> str:
    return json.dumps(as_json(value), ensure_ascii=False)
