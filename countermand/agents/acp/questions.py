"""An agent's permission and elicitation requests, each of which gets exactly one response."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from countermand.agents.acp.wire import CANCELLED, RequestId, Wire
from countermand.agents.runtime.forms import Form
from countermand.agents.runtime.json_values import Json, fields, items, string
from countermand.model.calls import Report
from countermand.model.errors import clip
from countermand.model.values import Part

_KINDS = {"allow": ("allow_once", "allow_always"), "deny": ("reject_once", "reject_always")}


@dataclass
class Permission:
    text: str
    options: list[Json]

    @classmethod
    def read(cls, params: Json, tool: Json) -> "Permission":
        """`tool` is all that is known of the tool call that the request is about."""
        title = string(params.get("title")) or string(tool.get("title")) or "go on"
        given = fields(params.get("subject")).get("command") or tool.get("rawInput")
        lines = [f"Allow: {title}?", string(params.get("description"))]
        if given:
            lines.append(string(given) or json.dumps(given, ensure_ascii=False))
        options = [option for option in items(params.get("options")) if "optionId" in option]
        return cls("\n".join(filter(None, lines)), options)

    @property
    def cancelled(self) -> Json:
        return {"outcome": {"outcome": "cancelled"}}

    @property
    def choices(self) -> list[str]:
        own = (string(option["optionId"]) for option in self.options)
        return list(dict.fromkeys([*(["allow"] if self._pick("allow") else []), "deny", *own]))

    def by_policy(self, policy: str) -> Json:
        return self._pick(policy) or self.cancelled

    def by_person(self, answer: object) -> Json:
        if answer in ("allow", "deny") and answer in self.choices:
            return self.by_policy(str(answer))
        if any(option["optionId"] == answer for option in self.options):
            return {"outcome": {"outcome": "selected", "optionId": answer}}
        raise ValueError(f"answer one of {', '.join(self.choices)}")

    def _pick(self, word: str) -> Json | None:
        for kind in _KINDS[word]:
            for option in self.options:
                if option.get("kind") == kind:
                    return {"outcome": {"outcome": "selected", "optionId": option["optionId"]}}
        return None


@dataclass
class _Pending:
    id: RequestId
    name: str
    request: Permission | Form


class Questions:
    """The requests that wait for a person, who is shown one at a time."""

    def __init__(self, policy: str, wire: Wire, report: Callable[[Report], None]) -> None:
        self._policy = policy
        self._wire = wire
        self._report = report
        self._pending: list[_Pending] = []
        self._numbers = count(1)
        self._closed = False

    def ask(self, id: RequestId, request: Permission | Form) -> None:
        if self._closed:
            self._wire.reply(id, request.cancelled)
        elif self._policy != "ask":
            self._wire.reply(id, request.by_policy(self._policy))
        else:
            self._pending.append(_Pending(id, str(next(self._numbers)), request))
            if len(self._pending) == 1:
                self._show()

    def answer(self, name: str | None, parts: list[Part]) -> None:
        """Answer the question that is shown. An answer to any other is late, and is dropped."""
        if not self._pending or name not in (None, self._pending[0].name):
            self._show()
            return
        first = self._pending[0]
        data = [part.data for part in parts if part.data is not None]
        answer = data[-1] if data else "".join(part.text or "" for part in parts).strip()
        try:
            self._wire.reply(first.id, first.request.by_person(answer))
        except ValueError as error:
            first.name = str(next(self._numbers))
            self._show(f"That answer does not fit: {error}.\n")
        else:
            self._settled(first)

    def withdraw(self, id: object) -> None:
        """The agent has cancelled one request. Its turn goes on."""
        for pending in self._pending:
            if pending.id == id:
                self._wire.refuse(pending.id, CANCELLED, "Request cancelled")
                self._settled(pending)
                return

    def drop(self) -> None:
        """Cancel every request from our side, for a reason that is not the user's."""
        for pending in self._pending[::-1]:
            self.withdraw(pending.id)

    def close(self) -> None:
        """Answer every request with `cancelled`, now and from now on."""
        waiting, self._pending = self._pending, []
        for pending in waiting:
            self._wire.reply(pending.id, pending.request.cancelled)
        if waiting:
            self._show()
        self._closed = True

    def _settled(self, pending: _Pending) -> None:
        shown = pending is self._pending[0]
        self._pending.remove(pending)
        if shown:
            self._report(Report(state="working"))
            if self._pending:
                self._show()

    def _show(self, preface: str = "") -> None:
        if self._closed:
            return
        if not self._pending:
            self._report(Report(state="working"))
            return
        first = self._pending[0]
        self._report(
            Report(
                state="input-required",
                detail=clip(preface + first.request.text),
                choices=first.request.choices,
                question=first.name,
            )
        )
