"""Tasks, messages and parts as JSON. One reader takes both 1.0 and 0.3, which agents mix.

Whatever is read here can be serialised: it has no lone surrogate, NaN or runaway nesting.
"""

import json
import math
import re
from typing import Any

from countermand.agents.a2a import metadata
from countermand.agents.runtime.errors import AgentError
from countermand.agents.runtime.remote import Piece, Update
from countermand.model import limits, names
from countermand.model.calls import TaskState
from countermand.model.errors import clip
from countermand.model.values import Part

Json = dict[str, Any]

_STATES: dict[str, TaskState] = {
    "submitted": "working",
    "working": "working",
    "input-required": "input-required",
    "auth-required": "input-required",
    "completed": "completed",
    "canceled": "canceled",
    "cancelled": "canceled",
    "failed": "failed",
    "rejected": "failed",
}
_SURROGATE = re.compile("[\ud800-\udfff]")
_THOUGHT = re.compile("thought|thinking|reasoning", re.IGNORECASE)
_LONGEST_ID = 1000


def read(result: Any) -> Update:
    """A task, a message or an event, wrapped as in 1.0 or bare."""
    body = _object(result, "the result")
    for wrapper in ("task", "message", "statusUpdate", "artifactUpdate"):
        if isinstance(body.get(wrapper), dict):
            body = body[wrapper]
            break
    if body.get("artifact") is not None:
        update = Update("artifact", _id(body.get("taskId")), pieces=_pieces(body["artifact"], 0))
        for piece in update.pieces:
            piece.append, piece.last = body.get("append") is True, body.get("lastChunk") is True
        update.usage = metadata.usage(body.get("metadata"), body["artifact"].get("metadata"))
    elif body.get("status") is not None:
        update = _with_status(body)
    elif "parts" in body or "messageId" in body:
        said, thoughts = _parts(body)
        update = Update("message", _id(body.get("taskId")), said=said)
        update.pieces = _reasoning("", thoughts, append=True)
        update.note = _as_text(update.said)
        update.usage = metadata.usage(body.get("metadata"))
        update.unclean = _line(metadata.unclean(body.get("metadata")))
    else:
        raise AgentError("broken reply", "the result is not a task, a message or an event")
    update.context_id = _id(body.get("contextId"))
    return update


def _with_status(body: Json) -> Update:
    status = _object(body["status"], "status")
    message = _object(status.get("message") or {}, "the status message")
    word = str(status.get("state")).lower().removeprefix("task_state_").replace("_", "-")
    if word not in _STATES:
        raise AgentError("broken reply", f"unknown task state {status.get('state')!r:.80}")
    whole = body.get("id") is not None and body.get("kind") != "status-update"
    # Some agents echo the user's message as their first status.
    said, thoughts = ([], []) if _is_the_users(message) else _parts(message)
    update = Update(
        "task" if whole else "status",
        _id(body["id"] if whole else body.get("taskId")),
        state=_STATES[word],
        said=said,
        moves_on=word == "auth-required",
    )
    if update.task_id is None:
        raise AgentError("broken reply", "the task has no id")
    update.note = _as_text(update.said)
    update.stamp = f"{status.get('timestamp')} {message.get('messageId')} {update.note}"
    if word in ("auth-required", "rejected"):
        lead = "authorization required" if word == "auth-required" else "rejected"
        update.note = f"{lead}: {update.note}" if update.note else lead
    metadatas = [body.get("metadata"), message.get("metadata")]
    update.unclean = _line(metadata.unclean(*metadatas))
    pieces: dict[str, Piece] = {}
    for index, artifact in enumerate(_list(body, "artifacts")):
        # fasta2a stores each chunk as one more artifact with the same id.
        for piece in _pieces(artifact, index):
            if pieces.setdefault(piece.id, piece) is not piece:
                pieces[piece.id].parts += piece.parts
    earlier_thoughts: list[Part] = []
    for entry in _list(body, "history"):
        past = _object(entry, "a message")
        if _is_the_users(past):
            update.asked.append(str(past.get("messageId")))
            update.history = []
        else:
            metadatas.append(past.get("metadata"))
            words, reasons = _parts(past)
            update.history.append(words)
            earlier_thoughts += reasons
    update.pieces = [*pieces.values(), *_reasoning("", earlier_thoughts + thoughts, not whole)]
    update.usage = metadata.usage(*metadatas)
    return update


def _is_the_users(message: Json) -> bool:
    return message.get("role") in ("user", "ROLE_USER")


def _pieces(value: Any, index: int) -> list[Piece]:
    artifact = _object(value, "an artifact")
    name = _line(artifact.get("name"), 200)
    id = _id(artifact.get("artifactId")) or name or f"artifact-{index + 1}"
    parts, thoughts = _parts(artifact)
    return _reasoning(id, thoughts) + ([Piece(id, name, parts)] if parts or not thoughts else [])


def _reasoning(id: str, parts: list[Part], append: bool = False) -> list[Piece]:
    return [Piece(names.REASONING + id, "reasoning", parts, append)] if parts else []


def _parts(owner: Json) -> tuple[list[Part], list[Part]]:
    """Those that are not marked as reasoning, and those that are."""
    found: tuple[list[Part], list[Part]] = [], []
    for value in _list(owner, "parts"):
        part = _object(value, "a part")
        found[_is_reasoning(owner) or _is_reasoning(part)].append(_part(part))
    return found


def _is_reasoning(owner: Json) -> bool:
    """A2A has no mark for it. Agents write such as `adk_thought: true` or `type: reasoning`."""
    marks = owner.get("metadata")
    return isinstance(marks, dict) and any(
        _THOUGHT.search(key) and not re.search("enable|support|include|has|use", key, re.IGNORECASE)
        if value is True
        else isinstance(value, str)
        and _THOUGHT.fullmatch(value)
        and key.lower().endswith(("type", "kind", "category", "channel"))
        for key, value in marks.items()
    )


def _part(part: Json) -> Part:
    file = _object(part.get("file") or {}, "a file")
    labels = {
        "filename": _line(part.get("filename") or file.get("name"), 255),
        "media_type": _line(part.get("mediaType") or file.get("mimeType"), 255),
    }
    for name, content in (
        ("text", part.get("text")),
        ("raw", part.get("raw", file.get("bytes"))),
        ("url", part.get("url", file.get("uri"))),
    ):
        if isinstance(content, str):
            return Part.model_validate({name: _encodable(content), **labels})
        if content is not None:
            raise AgentError("broken reply", f"the {name} of a part is not a string")
    if "data" not in part:
        return Part(text="")
    return Part.model_validate({"data": _plain(part["data"]), **labels})


def _as_text(parts: list[Part]) -> str | None:
    texts = [part.text for part in parts if part.text]
    return _line("\n".join(texts or [json.dumps(p.data) for p in parts if p.data is not None]))


def _object(value: Any, what: str) -> Json:
    if not isinstance(value, dict):
        raise AgentError("broken reply", f"{what} is not a JSON object")
    return value


def _list(owner: Json, name: str) -> list[Any]:
    value = owner.get(name) or []
    if not isinstance(value, list):
        raise AgentError("broken reply", f"{name} is not a list")
    return value


def _id(value: Any) -> str | None:
    if value is None or value == "":
        return None
    if not isinstance(value, str | int) or len(str(value)) > _LONGEST_ID:
        raise AgentError(
            "broken reply", f"an id is not a string of at most {_LONGEST_ID} characters"
        )
    return _encodable(str(value))


def _line(value: Any, limit: int = 2000) -> str | None:
    return clip(value, limit) if value and isinstance(value, str) else None


def _encodable(text: str) -> str:
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def _plain(value: Any, depth: int = 0) -> Any:
    if depth >= limits.NESTING:
        raise AgentError("broken reply", f"a data part is nested more than {limits.NESTING} deep")
    if isinstance(value, str):
        return _encodable(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, dict):
        return {_encodable(key): _plain(item, depth + 1) for key, item in value.items()}
    return value


def present(**fields: Any) -> Json:
    """A JSON object of the fields that have a value."""
    return {name: value for name, value in fields.items() if value is not None}


def part_1_0(part: Part) -> Json:
    content = present(text=part.text, raw=part.raw, url=part.url) or {"data": part.data}
    return content | present(filename=part.filename, mediaType=part.media_type)


def part_0_3(part: Part) -> Json:
    if part.text is not None:
        return {"kind": "text", "text": part.text}
    if file := present(bytes=part.raw, uri=part.url):
        return {
            "kind": "file",
            "file": file | present(name=part.filename, mimeType=part.media_type),
        }
    if isinstance(part.data, dict):
        return {"kind": "data", "data": part.data}
    # A 0.3 data part holds only an object.
    return {"kind": "text", "text": json.dumps(part.data)}
