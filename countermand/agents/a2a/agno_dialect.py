"""Agno's routes, and its events put into the usual terms.

Its output comes as messages, and is stored as history. Here it is the artifact "reply".
"""

import re
from typing import Any

from countermand.agents.a2a import metadata, wire
from countermand.agents.a2a.dialects import JsonRpc03, rpc
from countermand.agents.a2a.http import Request
from countermand.agents.a2a.wire import Json
from countermand.agents.runtime.errors import AgentError
from countermand.agents.runtime.remote import Piece, Update
from countermand.model.calls import Call
from countermand.model.errors import clip
from countermand.model.inputs.urls import below

ROUTE = re.compile(r"/v1/message:(stream|send)/?(?=\?|$)")
"""Its card's URL is not a base but one of its routes."""

_REPLY = "reply"
# What is stored as the output of a run that was stopped before it had any.
_NOTICE = re.compile(r"(Team run|Run) \S+ was cancelled|Operation cancelled by user")


class Agno(JsonRpc03):
    name = "agno"
    held = True

    @property
    def is_team(self) -> bool:
        return self._base.split("/")[-2] == "teams"

    @property
    def _base(self) -> str:
        return ROUTE.sub("", self.url).rstrip("/")

    def send(self, call: Call, stream: bool) -> Request:
        if any((part.raw or part.url) and not part.media_type for part in call.parts):
            raise AgentError("rejected", "Agno ignores a file with no media_type; give it one")
        return super().send(call, stream)

    def _naming(self, call: Call) -> Json:
        return {"id": call.task_id, "contextId": call.context_id}

    def _call(self, method: str, params: Json) -> Request:
        return Request(
            "POST", below(self._base, f"v1/{method.replace('/', ':')}"), rpc(method, params)
        )

    def event(self, document: Any) -> Update:
        result = self.result(document)
        update = wire.read(result)
        if update.kind == "task":
            return _last_word(update, result)
        event = Update("status", update.task_id, update.context_id, state="working")
        if update.kind == "status":
            # A final status is passed over too: the task that follows it says more.
            if metadata.field(result, "metadata", "agno_event_type") == "tool_call_started":
                event.note = clip(f"calling {metadata.field(result, 'metadata', 'tool_name')}", 200)
        else:
            event.pieces = update.pieces or [Piece(_REPLY, _REPLY, update.said, append=True)]
        return event

    def task(self, document: Any) -> Update:
        task = super().task(document)
        text = _tidy(task)
        # A team stores only some of what it streamed, which must not replace the whole.
        partial = task.state == "canceled" and not self.is_team and not _NOTICE.fullmatch(text)
        if text and (task.state == "completed" or partial):
            task.pieces.insert(0, Piece(_REPLY, _REPLY, task.said, extends_only=True))
        task.said = []
        if task.state == "failed":
            task.note = clip(f"the run failed, and last said: {text[-500:]}") if text else None
        return task


def _last_word(task: Update, result: Json) -> Update:
    """The task that closes a stream."""
    text = _tidy(task)
    history = result.get("history") or [{}]
    metrics = metadata.field(history[-1], "metadata", "metrics")
    if isinstance(metrics, dict):
        figures = {"total_tokens": metrics.get("total_tokens"), "cost_usd": metrics.get("cost")}
        task.usage = metadata.usage({"usage": figures})
    if task.state == "failed":
        task.note = clip(text)
    elif task.state == "completed" and metrics is None:
        # A run that raised is announced as completed. Only one that finished has metrics.
        task.state, task.note = "failed", "the run did not finish: it crashed, or it is paused"
    elif task.state == "completed" and text:
        task.pieces.insert(0, Piece(_REPLY, _REPLY, task.said, extends_only=True))
    task.said = []
    return task


def _tidy(task: Update) -> str:
    """Know a task's media by their URLs, since their ids change at each read. Gives its text."""
    task.pieces = [piece for piece in task.pieces if piece.parts]
    task.said, task.history = task.said or (task.history or [[]])[-1], []
    for piece in task.pieces:
        if url := piece.parts[0].url:
            piece.id, piece.extends_only = url[-200:], True
    return "".join(part.text or "" for part in task.said)
