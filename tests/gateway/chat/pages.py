"""A page that speaks each protocol as curl would, and reads either's events in the same terms."""

import contextlib
import json
import uuid
from urllib.parse import quote

from ag_ui.core import Event
from httpx_sse import EventSource
from pydantic import TypeAdapter

_AG_UI_EVENT = TypeAdapter(Event)


class Stream:
    def __init__(self, response):
        self.response, self.events, self.is_done = response, [], False
        self.run = response.headers["x-countermand-run"]
        self._lines = EventSource(response).aiter_sse()

    async def until(self, wanted=None):
        """Read until the JSON of an event has this text in it, or else to the end."""
        async for line in self._lines:
            if line.data == "[DONE]":
                self.is_done = True
            elif line.data:
                self.events.append(event := json.loads(line.data))
                if event["type"].isupper():
                    _AG_UI_EVENT.validate_python(event)
                if wanted and wanted in line.data:
                    return self
        assert wanted is None, self.events
        return self

    def of(self, *types):
        return [event for event in self.events if event["type"] in types]

    @property
    def text(self):
        return "".join(each["delta"] for each in self.of("TEXT_MESSAGE_CONTENT", "text-delta"))

    @property
    def calls(self):
        return [each["toolCallId"] for each in self.of("TOOL_CALL_START", "tool-input-available")]

    @property
    def results(self):
        ends = ("TOOL_CALL_RESULT", "tool-output-available", "tool-output-error")
        return [e.get("content") or e.get("output") or e["errorText"] for e in self.of(*ends)]

    @property
    def outcome(self):
        ours = [e["value"] for e in self.of("CUSTOM") if e["name"] == "countermand.outcome"]
        [outcome] = ours + [each["data"] for each in self.of("data-outcome")]
        return outcome

    @property
    def ending(self):
        last = self.events[-1]
        assert self.is_done == last["type"].islower()
        word = last.get("outcome", {}).get("type") or last.get("finishReason") or last["type"]
        same = {"stop": "success", "abort": "cancelled", "tool-calls": "interrupt"}
        return same.get(word, word).lower().removeprefix("run_")

    @property
    def questions(self):
        """Their ids."""
        if "outcome" in (last := self.events[-1]):
            return [each["id"] for each in last["outcome"]["interrupts"]]
        asked = [e["toolCallId"] for e in self.events if e.get("toolName") == "question"]
        return asked + [each["approvalId"] for each in self.of("tool-approval-request")]


class Page:
    def __init__(self, http, url, protocol, name, id=None, headers=None):
        self.http, self.protocol, self.name = http, protocol, name
        self.id, self.headers = id or f"chat/{uuid.uuid4().hex}", headers or {}
        self.url = f"{url}/{protocol}/{name}"

    def at(self, url, **headers):
        """The same chat at another gateway, or with other headers."""
        return Page(self.http, url, self.protocol, self.name, self.id, self.headers | headers)

    def message(self, text, role="user", id=None):
        id = id or uuid.uuid4().hex
        if self.protocol == "ag-ui":
            return {"id": id, "role": role, "content": text}
        return {"id": id, "role": role, "parts": [{"type": "text", "text": text}]}

    def body(self, *messages, **fields):
        messages = [self.message(each) if isinstance(each, str) else each for each in messages]
        if self.protocol == "ag-ui":
            return {"threadId": self.id, "runId": uuid.uuid4().hex, "messages": messages, **fields}
        return {"id": self.id, "messages": messages, "trigger": "submit-message", **fields}

    def regenerating(self, message):
        if self.protocol == "ag-ui":
            return self.body(message, forwardedProps={"regenerate": True})
        return self.body(message, trigger="regenerate-message")

    def answering(self, answers):
        """True and False are for approvals."""
        if self.protocol == "ag-ui":
            payloads = {
                k: {"approved": v} if isinstance(v, bool) else v for k, v in answers.items()
            }
            entry = {"status": "resolved"}
            return self.body(
                resume=[entry | {"interruptId": k, "payload": v} for k, v in payloads.items()]
            )
        parts = [
            {"state": "approval-responded", "approval": {"id": id, "approved": value}}
            if isinstance(value, bool)
            else {"state": "output-available", "output": value}
            for id, value in answers.items()
        ]
        parts = [
            e | {"type": "tool-x", "toolCallId": id} for e, id in zip(parts, answers, strict=True)
        ]
        return self.body({"id": "a", "role": "assistant", "parts": parts})

    @contextlib.asynccontextmanager
    async def _stream(self, method, url, **options):
        async with self.http.stream(method, url, headers=self.headers, **options) as response:
            assert response.status_code == 200, await response.aread()
            yield Stream(response)

    def sending(self, body):
        """To leave the block is to drop the stream."""
        return self._stream(
            "POST", self.url, json=self.body(body) if isinstance(body, str) else body
        )

    def attaching(self, **query):
        return self._stream("GET", self._route("stream"), params=query)

    async def send(self, body):
        async with self.sending(body) as stream:
            return await stream.until()

    async def post(self, body=None, **options):
        return await self.http.post(self.url, json=body, **{"headers": self.headers, **options})

    async def get(self, route, **query):
        return await self.http.get(self._route(route), params=query, headers=self.headers)

    async def stop(self, **body):
        return await self.http.post(self._route("stop"), json=body or None, headers=self.headers)

    async def outcome(self, **query):
        return (await self.get("outcome", **{"wait": 60, **query})).json()

    def _route(self, name):
        return f"{self.url}/{quote(self.id, safe='')}/{name}"


def effects(outcome):
    return {
        step["name"]: step["effect"] for step in outcome["steps"] if "model" not in step["name"]
    }


def refusal(response):
    return response.status_code, response.json()["error"]["message"]
