"""Each framework's messages, as the JSON that the framework itself writes and reads."""

import contextlib
import json
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import groupby
from typing import Any, Literal

from countermand.model.conversation.record import FormatName, Json

Role = Literal["user", "model", "result"]
"""A system prompt counts as the user's."""


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    given: Any = None

    @property
    def arguments(self) -> Any:
        with contextlib.suppress(ValueError, TypeError):
            return json.loads(self.given or "{}")
        return self.given


class Format:
    """`role` and `content`, which most frameworks take. The others differ from it."""

    has_whole_replies = True
    """One reply of the model is one message."""

    def role(self, message: Json) -> Role:
        return "model" if message.get("role") == "assistant" else "user"

    def text(self, message: Json) -> str:
        return _text(message.get("content"))

    def texts(self, messages: list[Json]) -> set[str]:
        return {*map(self.text, self.split(messages))} - {""}

    def is_system(self, message: Json) -> bool:
        kinds = [message.get("role"), message.get("type")]
        kinds += [part["part_kind"] for part in message.get("parts", ())]
        return not {"system", "developer", "system-prompt"}.isdisjoint(kinds)

    def is_empty(self, message: Json) -> bool:
        return _is_blank(message.get("content")) and not self.calls(message)

    def calls(self, message: Json) -> list[Call]:
        return []

    def answers(self, result: Json) -> str:
        """The id of the call."""
        return str(result["tool_call_id"])

    def say(self, role: Role, text: str) -> Json:
        return {"role": "assistant" if role == "model" else "user", "content": text}

    def result(self, call: Call, text: str) -> Json:
        raise NotImplementedError

    def split(self, messages: list[Json]) -> list[Json]:
        """So that each result is a message of its own."""
        return messages

    def join(self, messages: list[Json], id: str, time: float) -> list[Json]:
        """The reverse. What a framework would fill in anew on each reading gets a lasting value."""
        return messages


class _ChatCompletions(Format):
    def role(self, message: Json) -> Role:
        return "result" if message["role"] == "tool" else super().role(message)

    def calls(self, message: Json) -> list[Call]:
        return [
            Call(e["id"], e["function"]["name"], e["function"]["arguments"])
            for e in message.get("tool_calls") or ()
        ]

    def result(self, call: Call, text: str) -> Json:
        return {"role": "tool", "tool_call_id": call.id, "content": text}


class _OpenAIAgents(Format):
    """The items of the Responses API."""

    has_whole_replies = False

    def role(self, message: Json) -> Role:
        if message.get("type") == "function_call_output":
            return "result"
        return super().role(message) if "role" in message else "model"

    def is_empty(self, message: Json) -> bool:
        return "role" in message and super().is_empty(message)

    def calls(self, message: Json) -> list[Call]:
        is_call = message.get("type") == "function_call"
        return [Call(message["call_id"], message["name"], message["arguments"])] if is_call else []

    def answers(self, result: Json) -> str:
        return str(result["call_id"])

    def result(self, call: Call, text: str) -> Json:
        return {"type": "function_call_output", "call_id": call.id, "output": text}

    def join(self, messages: list[Json], id: str, time: float) -> list[Json]:
        """A call of another kind cannot be given a result, and reasoning cannot stand alone."""
        kinds = [str(each.get("type")) for each in messages]
        answered = {m.get("call_id") for m in messages if str(m.get("type")).endswith("_output")}
        kept: list[Json] = []
        for message, kind in reversed([*zip(messages, kinds, strict=True)]):
            is_open = "call_id" in message and message["call_id"] not in answered
            is_followed = kept and self.role(kept[-1]) == "model" and "type" in kept[-1]
            if not (is_open or (kind == "reasoning" and not is_followed)):
                kept.append(message)
        return kept[::-1]


_LANGCHAIN_ROLES: dict[str, Role] = {"ai": "model", "AIMessageChunk": "model", "tool": "result"}


class _LangGraph(Format):
    """What `model_dump` makes of LangChain's messages."""

    def role(self, message: Json) -> Role:
        return _LANGCHAIN_ROLES.get(message["type"], "user")

    def calls(self, message: Json) -> list[Call]:
        calls = [*message.get("tool_calls", ()), *message.get("invalid_tool_calls", ())]
        return [Call(each["id"], each["name"], each["args"]) for each in calls]

    def say(self, role: Role, text: str) -> Json:
        return {"type": "ai" if role == "model" else "human", "content": text}

    def result(self, call: Call, text: str) -> Json:
        return {"type": "tool", "content": text, "tool_call_id": call.id, "name": call.name}

    def join(self, messages: list[Json], id: str, time: float) -> list[Json]:
        return [each | {"id": each.get("id") or f"{id}-{n}"} for n, each in enumerate(messages)]


class _PydanticAI(Format):
    """What `ModelMessagesTypeAdapter` writes."""

    def role(self, message: Json) -> Role:
        if message["kind"] == "response":
            return "model"
        return "result" if any(each.get("tool_name") for each in message["parts"]) else "user"

    def text(self, message: Json) -> str:
        said = (p for p in message["parts"] if p["part_kind"] in ("text", "user-prompt"))
        return "".join(_text(each["content"]) for each in said)

    def is_empty(self, message: Json) -> bool:
        words = ("text", "thinking", "user-prompt")
        return all(
            each["part_kind"] == "thinking"
            or (each["part_kind"] in words and _is_blank(each["content"]))
            for each in message["parts"]
        )

    def calls(self, message: Json) -> list[Call]:
        calls = (each for each in message["parts"] if each["part_kind"] == "tool-call")
        return [Call(each["tool_call_id"], each["tool_name"], each.get("args")) for each in calls]

    def answers(self, result: Json) -> str:
        return str(result["parts"][0]["tool_call_id"])

    def say(self, role: Role, text: str) -> Json:
        kind, part = ("response", "text") if role == "model" else ("request", "user-prompt")
        return {"kind": kind, "parts": [{"part_kind": part, "content": text}]}

    def result(self, call: Call, text: str) -> Json:
        about = {"tool_name": call.name, "tool_call_id": call.id}
        return {"kind": "request", "parts": [{"part_kind": "tool-return", "content": text} | about]}

    def split(self, messages: list[Json]) -> list[Json]:
        return [
            each | {"parts": parts, "state": "complete"}
            for each in messages
            for parts in (
                ([part] for part in each["parts"]) if each["kind"] == "request" else [each["parts"]]
            )
        ]

    def join(self, messages: list[Json], id: str, time: float) -> list[Json]:
        when = {"timestamp": datetime.fromtimestamp(time, UTC).isoformat()}
        joined = []
        for kind, same in groupby(messages, lambda each: each["kind"]):
            first, *rest = same
            parts = [part for each in (first, *rest) for part in each["parts"]]
            parts = [when | part for part in parts] if kind == "request" else parts
            joined.append(when | first | {"parts": parts})
        return joined


FORMATS: dict[FormatName, Format] = {
    "plain": Format(),
    "chat-completions": _ChatCompletions(),
    "pydantic-ai": _PydanticAI(),
    "openai-agents": _OpenAIAgents(),
    "langgraph": _LangGraph(),
}


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(map(_text, content))
    content = content.get("text") if isinstance(content, dict) else content
    return content if isinstance(content, str) else ""


def _is_blank(content: Any) -> bool:
    """An image, a file or a refusal is not."""
    if isinstance(content, list):
        return all(map(_is_blank, content))
    if isinstance(content, dict):
        return "text" in content and _is_blank(content["text"])
    return not (content and str(content).strip())
