"""How the simulated agent reads requests and writes replies in each dialect.

It shares no code with the adapter, so that a mistake in one is not mirrored by the other.
"""

import re
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any
from urllib.parse import unquote

from starlette.requests import Request

from countermand.model.values import Part
from countermand.testing.a2a.task import Message, SimulatedTask, Status, Written

Json = dict[str, Any]

# The JSON-RPC code, the HTTP status and the reason of each error.
_ERRORS = {
    "not-found": (-32001, 404, "TASK_NOT_FOUND"),
    "not-cancelable": (-32002, 400, "TASK_NOT_CANCELABLE"),
    "unsupported": (-32004, 400, "UNSUPPORTED_OPERATION"),
    "wrong-version": (-32009, 400, "VERSION_NOT_SUPPORTED"),
    "no-method": (-32601, 404, "METHOD_NOT_FOUND"),
    "invalid": (-32602, 400, "INVALID_PARAMS"),
    "internal-error": (-32603, 500, "INTERNAL_ERROR"),
}


class ErrorReply(Exception):
    """Answers the request with an A2A error."""

    def __init__(self, error: str, text: str = "") -> None:
        self.error = error
        self.text = text or error.replace("-", " ")


@dataclass
class Operation:
    operation: str
    """send, stream, get, cancel or list."""
    params: Json


def _some(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


class JsonRpc:
    """A2A 1.0 over JSON-RPC."""

    version: str | None = "1.0"
    binding = "JSONRPC"
    held = False
    """A task dies with its stream, cannot be read until it has ended, and accepts any cancel."""
    methods: tuple[tuple[str, str], ...] = (
        ("SendMessage", "send"),
        ("SendStreamingMessage", "stream"),
        ("GetTask", "get"),
        ("CancelTask", "cancel"),
        ("ListTasks", "list"),
    )

    def card(self, url: str) -> Json:
        interface = {"url": url, "protocolBinding": self.binding, "protocolVersion": "1.0"}
        return {"supportedInterfaces": [interface]}

    def route(self, request: Request, body: Json) -> Operation:
        self._check_version(request)
        if (operation := dict(self.methods).get(body.get("method", ""))) is None:
            raise ErrorReply("no-method")
        return Operation(operation, body.get("params") or {})

    def _check_version(self, request: Request) -> None:
        if request.headers.get("a2a-version") != self.version:
            raise ErrorReply("wrong-version")

    def envelope(self, body: Json, result: Json) -> Json:
        return {"jsonrpc": "2.0", "id": body.get("id"), "result": result}

    def error(self, body: Json, refuse: ErrorReply) -> tuple[int, Json]:
        error = {"code": _ERRORS[refuse.error][0], "message": refuse.text}
        return 200, {"jsonrpc": "2.0", "id": body.get("id"), "error": error}

    def waits(self, params: Json) -> bool:
        return not params.get("configuration", {}).get("returnImmediately")

    def read_message(self, params: Json) -> Message:
        message = params["message"]
        return Message(
            message["messageId"],
            [self.read_part(part) for part in message["parts"]],
            message.get("contextId"),
            message.get("taskId"),
            params.get("metadata"),
        )

    def read_part(self, part: Json) -> Part:
        return Part(**part, media_type=part.get("mediaType"))

    def part(self, part: Part) -> Json:
        content = _some(text=part.text, raw=part.raw, url=part.url) or {"data": part.data}
        return content | _some(filename=part.filename, mediaType=part.media_type)

    def word(self, prefix: str, word: str) -> str:
        return prefix + word.upper().replace("-", "_")

    def tag(self, kind: str, body: Json) -> Json:
        """A result that says what it is."""
        return {kind.replace("-update", "Update"): body}

    def message(self, id: str, role: str, parts: list[Part]) -> Json:
        role = self.word("ROLE_", role)
        return {"messageId": id, "role": role, "parts": [self.part(part) for part in parts]}

    def status(self, status: Status) -> Json:
        said = [Part.model_construct(text=status.note)]
        return _some(
            state=self.word("TASK_STATE_", status.state),
            timestamp=datetime.fromtimestamp(status.time, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            message=self.message(f"status-{status.time}", "agent", said) if status.note else None,
        )

    def artifact(self, task: SimulatedTask, parts: list[Part]) -> Json:
        name = task.behaviour.artifact
        return {"artifactId": f"{name}-1", "name": name, "parts": [self.part(p) for p in parts]}

    def _reasoned(self, task: SimulatedTask, body: Json, is_first: bool = True) -> Json:
        """An artifact or a message, which has the task's reasoning if it begins the output."""
        if is_first and (text := task.behaviour.reasoning):
            thought = self.part(Part(text=text)) | {"metadata": {"adk_thought": True}}
            body["parts" if "parts" in body else "content"].insert(0, thought)
        return body

    def _spoken(self, task: SimulatedTask, index: int, part: Part) -> Json:
        return self._reasoned(task, self.message(f"said-{index}", "agent", [part]), index == 0)

    def task(self, task: SimulatedTask, status: Status, chunks: list[Part]) -> Json:
        output = task.behaviour.output
        has_artifact = output == "artifact" or (output, status.state) == ("status", "completed")
        spoken = [self._spoken(task, *each) for each in enumerate(chunks) if output != "artifact"]
        artifact = self._reasoned(task, self.artifact(task, chunks), output == "artifact")
        return _some(
            id=task.id,
            contextId=task.context_id,
            status=self.status(status),
            artifacts=[artifact] if chunks and has_artifact else None,
            history=[self.message(each.id, "user", each.parts) for each in task.messages] + spoken,
            metadata=status.metadata or None,
        )

    def opening(self, task: SimulatedTask) -> Json:
        """The first event of a stream."""
        return self.tag("task", self.task(task, task.status, task.chunks))

    def events(self, task: SimulatedTask, event: Status | Written) -> list[Json]:
        ids, output = {"taskId": task.id, "contextId": task.context_id}, task.behaviour.output
        if isinstance(event, Written) and output != "artifact":
            said = self._spoken(task, event.index, event.part)
            if output == "messages":
                return [self.tag("message", said | ids)]
            status = self.status(task.first_status) | {"message": said}
            return [self.tag("status-update", ids | {"status": status})]
        if isinstance(event, Status) and (output, event.state) == ("status", "completed"):
            whole = self.tag(
                "artifact-update", ids | {"artifact": self.artifact(task, task.chunks)}
            )
            return [whole, self._event(task, event)]
        return [self._event(task, event)]

    def _event(self, task: SimulatedTask, event: Status | Written) -> Json:
        ids = {"taskId": task.id, "contextId": task.context_id}
        if isinstance(event, Status):
            fields = _some(status=self.status(event), metadata=event.metadata or None)
            return self.tag("status-update", ids | fields)
        flags = _some(append=event.index > 0 or None, lastChunk=event.last or None)
        artifact = self._reasoned(task, self.artifact(task, [event.part]), event.index == 0)
        return self.tag("artifact-update", {**ids, "artifact": artifact, **flags})


class HttpJson(JsonRpc):
    binding = "HTTP+JSON"
    prefix = ""

    def route(self, request: Request, body: Json) -> Operation:
        self._check_version(request)
        line = f"{request.method} {request.scope['raw_path'].decode().removeprefix(self.prefix)}"
        if match := re.fullmatch(r"POST /message:(send|stream)", line):
            return Operation(match[1], body)
        if match := re.fullmatch(r"POST /tasks/([^/]+):cancel", line):
            return Operation("cancel", body | {"id": unquote(match[1])})
        if match := re.fullmatch(r"GET /tasks/([^/]+)", line):
            return Operation("get", {"id": unquote(match[1])})
        if line == "GET /tasks":
            return Operation("list", dict(request.query_params))
        raise ErrorReply("no-method")

    def envelope(self, body: Json, result: Json) -> Json:
        return result

    def error(self, body: Json, refuse: ErrorReply) -> tuple[int, Json]:
        _, code, reason = _ERRORS[refuse.error]
        return code, {
            "error": {"code": code, "message": refuse.text, "details": [{"reason": reason}]}
        }


class HttpJson03(HttpJson):
    version = None
    prefix = "/v1"

    def card(self, url: str) -> Json:
        return {"url": url, "protocolVersion": "0.3.0", "preferredTransport": "HTTP+JSON"}

    def route(self, request: Request, body: Json) -> Operation:
        asked = super().route(request, body)
        if not request.url.path.startswith(self.prefix) or asked.operation == "list":
            raise ErrorReply("no-method")
        return asked

    def waits(self, params: Json) -> bool:
        return bool(params.get("configuration", {}).get("blocking"))

    def read_message(self, params: Json) -> Message:
        message = params["message"] | {"parts": params["message"]["content"]}
        return super().read_message(params | {"message": message})

    def read_part(self, part: Json) -> Part:
        if file := part.get("file"):
            content = {"raw": file.get("fileWithBytes"), "url": file.get("fileWithUri")}
            return Part(**content, filename=file.get("name"), media_type=file.get("mimeType"))
        return Part(text=part["text"]) if "text" in part else Part(data=part["data"]["data"])

    def part(self, part: Part) -> Json:
        if file := _some(fileWithBytes=part.raw, fileWithUri=part.url):
            return {"file": file | _some(name=part.filename, mimeType=part.media_type)}
        return _some(text=part.text) or {"data": {"data": part.data}}

    def word(self, prefix: str, word: str) -> str:
        return super().word(prefix, word).replace("CANCELED", "CANCELLED")

    def message(self, id: str, role: str, parts: list[Part]) -> Json:
        message = super().message(id, role, parts)
        message["content"] = message.pop("parts")
        return message


class JsonRpc03(JsonRpc):
    version = None
    methods: tuple[tuple[str, str], ...] = (
        ("message/send", "send"),
        ("message/stream", "stream"),
        ("tasks/get", "get"),
        ("tasks/cancel", "cancel"),
    )

    def card(self, url: str) -> Json:
        return {"url": url, "protocolVersion": "0.3.0", "preferredTransport": "JSONRPC"}

    def waits(self, params: Json) -> bool:
        return params.get("configuration", {}).get("blocking") is not False

    def read_part(self, part: Json) -> Part:
        if part["kind"] != "file":
            return Part(**{part["kind"]: part[part["kind"]]})
        file = part["file"]
        return Part(
            raw=file.get("bytes"),
            url=file.get("uri"),
            filename=file.get("name"),
            media_type=file.get("mimeType"),
        )

    def part(self, part: Part) -> Json:
        if part.text is not None:
            return {"kind": "text", "text": part.text}
        if part.raw is None and part.url is None:
            return {"kind": "data", "data": part.data}
        file = _some(bytes=part.raw, uri=part.url, name=part.filename, mimeType=part.media_type)
        return {"kind": "file", "file": file}

    def word(self, prefix: str, word: str) -> str:
        return word

    def tag(self, kind: str, body: Json) -> Json:
        if kind == "status-update":
            body["final"] = body["status"]["state"] != "working"
        return {"kind": kind, **body}

    def message(self, id: str, role: str, parts: list[Part]) -> Json:
        return self.tag("message", super().message(id, role, parts))

    def task(self, task: SimulatedTask, status: Status, chunks: list[Part]) -> Json:
        return self.tag("task", super().task(task, status, chunks))


class Agno(JsonRpc03):
    """An AgentOS agent with a db."""

    held = True

    def card(self, url: str) -> Json:
        return super().card(f"{url}/v1/message:stream")

    def route(self, request: Request, body: Json) -> Operation:
        asked = super().route(request, body)
        if not request.url.path.endswith("/v1/" + body["method"].replace("/", ":")):
            raise ErrorReply("no-method")
        if asked.operation in ("get", "cancel") and not asked.params.get("contextId"):
            raise ErrorReply("invalid", "contextId is required")
        return asked

    def error(self, body: Json, refuse: ErrorReply) -> tuple[int, Json]:
        return _ERRORS[refuse.error][1], {"detail": refuse.text}

    def task(self, task: SimulatedTask, status: Status, chunks: list[Part]) -> Json:
        text = "".join(part.text or "" for part in chunks)
        if not text and status.state == "canceled":
            text = f"Run {task.id} was cancelled"
        history = [self.message("stored", "agent", [Part.model_construct(text=text)])]
        return super().task(task, status, []) | {"history": history, "artifacts": None}

    def opening(self, task: SimulatedTask) -> Json:
        return self._event(task, task.status)

    def events(self, task: SimulatedTask, event: Status | Written) -> list[Json]:
        if isinstance(event, Written):
            said = self.message("streamed", "agent", [event.part])
            return [said | {"taskId": task.id, "metadata": {"agno_content_category": "content"}}]
        if not event.resting:
            return [self._event(task, event)]
        shown = event if event.state == "canceled" else replace(event, state="completed", note=None)
        last = self.task(task, shown, task.chunks)
        if event.state == "canceled":
            last["history"][0]["parts"].append({"kind": "text", "text": "Run was cancelled"})
        elif event.state == "completed":
            usage = event.metadata.get("countermand", {}).get("usage", {})
            metrics = _some(total_tokens=usage.get("tokens"), cost=usage.get("usd"))
            last["history"][0]["metadata"] = {"metrics": metrics}
        return [self._event(task, shown), last]


SPELLINGS: dict[str, type[JsonRpc]] = {
    "jsonrpc-1.0": JsonRpc,
    "jsonrpc-0.3": JsonRpc03,
    "http+json": HttpJson,
    "http+json-0.3": HttpJson03,
    "agno": Agno,
}
