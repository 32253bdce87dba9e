"""How each dialect spells send, get, cancel and list. Nothing here does I/O."""

import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar
from urllib.parse import quote, urlencode

from countermand.agents.a2a import metadata, wire
from countermand.agents.a2a.http import Request
from countermand.agents.a2a.settings import DialectName
from countermand.agents.a2a.wire import Json, present
from countermand.agents.runtime.errors import AgentError
from countermand.agents.runtime.remote import Update
from countermand.model.calls import Call
from countermand.model.inputs.urls import below

_VERSION_1_0 = {"A2A-Version": "1.0"}
_THE_AGENTS = ("data", "metadata")
"""Fields whose keys are not the protocol's."""


class Dialect(ABC):
    """In each request `call.key` is the message id and `call.task_id` the task."""

    name: ClassVar[DialectName]
    held: ClassVar[bool] = False
    """The work dies with the stream that started it, so a send is always streamed."""

    def __init__(self, url: str, tenant: str | None = None) -> None:
        self.url = url
        self.tenant = tenant

    @abstractmethod
    def send(self, call: Call, stream: bool) -> Request: ...

    @abstractmethod
    def get(self, call: Call) -> Request: ...

    @abstractmethod
    def cancel(self, call: Call) -> Request: ...

    def listing(self, context_id: str, page: str | None) -> Request:
        raise AgentError("unsupported", f"{self.name} cannot list tasks")

    def result(self, document: Any) -> Any:
        if not isinstance(document, dict) or "result" not in document:
            raise AgentError("broken reply", "it is not a JSON-RPC response")
        return document["result"]

    def event(self, document: Any) -> Update:
        """One document of the reply to a send."""
        return wire.read(self.result(document))

    def task(self, document: Any) -> Update:
        """The reply to a get."""
        return wire.read(self.result(document))


def rpc(method: str, params: Json) -> Json:
    return {"jsonrpc": "2.0", "id": "1", "method": method, "params": params}


def _send_1_0(call: Call, stream: bool) -> Json:
    message = present(
        messageId=call.key,
        role="ROLE_USER",
        parts=[wire.part_1_0(part) for part in call.parts],
        contextId=call.context_id or None,
        taskId=call.task_id,
    )
    configuration = None if stream else {"returnImmediately": True}
    return present(message=message, configuration=configuration, metadata=metadata.for_send(call))


def _filter(context_id: str, page: str | None) -> Json:
    return present(contextId=context_id, pageSize=100, pageToken=page)


class JsonRpc(Dialect):
    name = "jsonrpc-1.0"

    def send(self, call: Call, stream: bool) -> Request:
        return self._call(
            "SendStreamingMessage" if stream else "SendMessage", _send_1_0(call, stream)
        )

    def get(self, call: Call) -> Request:
        return self._call("GetTask", {"id": call.task_id})

    def cancel(self, call: Call) -> Request:
        return self._call("CancelTask", {"id": call.task_id, "metadata": metadata.for_cancel(call)})

    def listing(self, context_id: str, page: str | None) -> Request:
        return self._call("ListTasks", _filter(context_id, page))

    def _call(self, method: str, params: Json) -> Request:
        body = rpc(method, params | present(tenant=self.tenant))
        return Request("POST", self.url, body, _VERSION_1_0)


class HttpJson(Dialect):
    name: ClassVar[DialectName] = "http+json"

    def send(self, call: Call, stream: bool) -> Request:
        return self._call("message:stream" if stream else "message:send", _send_1_0(call, stream))

    def get(self, call: Call) -> Request:
        return self._call(self._path(call))

    def cancel(self, call: Call) -> Request:
        return self._call(f"{self._path(call)}:cancel", {"metadata": metadata.for_cancel(call)})

    def listing(self, context_id: str, page: str | None) -> Request:
        return self._call(f"tasks?{urlencode(_filter(context_id, page))}")

    def result(self, document: Any) -> Any:
        return document

    def _path(self, call: Call) -> str:
        return f"tasks/{quote(call.task_id or '', safe='')}"

    def _call(self, path: str, body: Json | None = None) -> Request:
        url = below(self.url, f"{quote(self.tenant, safe='')}/{path}" if self.tenant else path)
        return Request("GET" if body is None else "POST", url, body, _VERSION_1_0)


class HttpJson03(HttpJson):
    """The JSON of 0.3's protocol buffers, in which several fields have other names."""

    name = "http+json-0.3"

    def send(self, call: Call, stream: bool) -> Request:
        body = _send_1_0(call, stream)
        body["configuration"] = {"blocking": stream}
        del body["message"]["parts"]
        body["message"]["content"] = [_proto_part(wire.part_0_3(part)) for part in call.parts]
        return self._call("message:stream" if stream else "message:send", body)

    def cancel(self, call: Call) -> Request:
        return self._call(f"{self._path(call)}:cancel", {})

    def listing(self, context_id: str, page: str | None) -> Request:
        return Dialect.listing(self, context_id, page)

    def result(self, document: Any) -> Any:
        try:
            return _respelt(document)
        except RecursionError:
            raise AgentError("broken reply", "it is nested too deeply") from None

    def _call(self, path: str, body: Json | None = None) -> Request:
        base = re.sub(r"/v1/?(?=\?|$)", "", self.url)
        return Request("GET" if body is None else "POST", below(base, f"v1/{path}"), body)


_PROTO_NAMES = {
    "content": "parts",
    "msg": "message",
    "update": "message",
    "fileWithUri": "uri",
    "fileWithBytes": "bytes",
}


def _proto_part(part: Json) -> Json:
    theirs = {ours: name for name, ours in _PROTO_NAMES.items()}
    if "file" in part:
        return {"file": {theirs.get(name, name): value for name, value in part["file"].items()}}
    return {"text": part["text"]} if "text" in part else {"data": {"data": part["data"]}}


def _respelt(value: Any) -> Any:
    if isinstance(value, list):
        return [_respelt(each) for each in value]
    if not isinstance(value, dict):
        return value
    own = {_PROTO_NAMES.get(k, k): _respelt(v) for k, v in value.items() if k not in _THE_AGENTS}
    own |= {name: value[name] for name in _THE_AGENTS if name in value}
    if isinstance(own.get("data"), dict) and own["data"].keys() == {"data"}:
        own["data"] = own["data"]["data"]
    return own


class JsonRpc03(Dialect):
    """Sends no version header: servers that speak both versions refuse 0.3 methods with one."""

    name: ClassVar[DialectName] = "jsonrpc-0.3"

    def send(self, call: Call, stream: bool) -> Request:
        message = present(
            kind="message",
            messageId=call.key,
            role="user",
            parts=[wire.part_0_3(part) for part in call.parts],
            contextId=call.context_id or None,
            taskId=call.task_id,
        )
        # fasta2a requires acceptedOutputModes. An empty list accepts everything.
        configuration = None if stream else {"blocking": False, "acceptedOutputModes": []}
        params = present(
            message=message, configuration=configuration, metadata=metadata.for_send(call)
        )
        return self._call("message/stream" if stream else "message/send", params)

    def get(self, call: Call) -> Request:
        return self._call("tasks/get", self._naming(call))

    def cancel(self, call: Call) -> Request:
        params = self._naming(call) | {"metadata": metadata.for_cancel(call)}
        return self._call("tasks/cancel", params)

    def _naming(self, call: Call) -> Json:
        return {"id": call.task_id}

    def _call(self, method: str, params: Json) -> Request:
        return Request("POST", self.url, rpc(method, params))
