"""Turns an agent's session updates into artifacts and spend.

    message, message-2, ...   what it said, as text
    tool-1, ...               a tool call: its content, and last its title, status and input
    diff-1, ...               the changes that a tool call made
    terminal-1, ...           what a command printed (version 2)

Only messages hold text parts, so a reply's text is what the agent said and nothing else.
"""

import base64
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal

from countermand.agents.acp.content import to_part
from countermand.agents.runtime.json_values import Json, fields, items, string
from countermand.agents.secrets.scrubber import Scrubber, TextStream
from countermand.model.calls import Report
from countermand.model.errors import clip
from countermand.model.transcript import Chunk, Transcript
from countermand.model.values import Part, Spend

_USD_DIGITS = 10
"""Agents add up floats, and what lies beyond these places is their rounding error."""
_TOOL_FIELDS = (
    "toolCallId",
    "title",
    "name",
    "kind",
    "status",
    "locations",
    "rawInput",
    "rawOutput",
)


@dataclass
class _Tool:
    summary: Json = field(default_factory=dict)
    content: list[Json] = field(default_factory=list)


class Output:
    """All that one turn has produced. New output goes to `report` as it comes."""

    def __init__(self, report: Callable[[Report], None], scrub: Scrubber) -> None:
        self.transcript = Transcript()
        self.spend = Spend()
        self.said = 0
        """How often its messages have changed."""
        self._cost_before = Decimal(0)
        self._report = report
        self._scrub = scrub
        self._names: dict[tuple[str, str], str] = {}
        self._counts: Counter[str] = Counter()
        self._tools: dict[str, _Tool] = {}
        self._data: dict[str, list[Json]] = {}
        # These texts come in chunks, and are kept as data, where the reports cannot join them.
        self._terminal_texts: dict[str, TextStream] = {}
        self._tool_texts: dict[str, TextStream] = {}

    def take(self, update: Json) -> None:
        """Take in one update. A kind that holds no output is passed over."""
        message = string(update.get("messageId"))
        terminal = string(update.get("terminalId"))
        self.said += update.get("sessionUpdate") in ("agent_message_chunk", "agent_message")
        match update.get("sessionUpdate"):
            case "agent_message_chunk" if block := fields(update.get("content")):
                self._append(self._name("message", message), to_part(block))
            case "agent_message" if "content" in update:
                parts = [to_part(block) for block in items(update["content"])]
                self._apply(Chunk(id=self._name("message", message), parts=parts, replace=True))
            case "tool_call" | "tool_call_update":
                self.tool_call(update)
            case "tool_call_content_chunk":
                self._tool_chunk(update)
            case "terminal_output_chunk":
                self._printed(terminal, update.get("data"), replace=False)
            case "terminal_update" if update.get("output"):
                self._printed(terminal, fields(update["output"]).get("data"), replace=True)
            case "notice":
                words = (string(update.get(key)) for key in ("title", "description"))
                self._report(Report(progress=clip(": ".join(filter(None, words)), 500)))
            case "usage_update":
                # Its `used` is the size of the context, which is no measure of what was spent.
                if (cost := _cost(update)) is not None:
                    if cost < self._cost_before:
                        self.forget_history()  # It counts afresh in each process.
                    self._spent("usd", cost - self._cost_before)

    def take_history(self, update: Json) -> None:
        """Take in an update about earlier turns. A cost is the session's, so theirs is deducted."""
        if update.get("sessionUpdate") == "usage_update":
            self._cost_before = _cost(update) or self._cost_before

    def forget_history(self) -> None:
        self._cost_before = Decimal(0)

    def finish(self) -> None:
        """Give out what was held back in case a secret began with it."""
        for terminal, stream in self._terminal_texts.items():
            if rest := stream.flush():
                self._show(terminal, rest, replace=False)
        for id, stream in self._tool_texts.items():
            if rest := stream.flush():
                item = {"type": "content", "content": {"type": "text", "text": rest}}
                self.tool_call({"toolCallId": id, "content": [*self._tools[id].content, item]})

    def take_total(self, ending: Json) -> None:
        """Take the token count that may come with a stop reason."""
        self._spent("tokens", fields(ending.get("usage")).get("totalTokens"))

    def tool_call(self, update: Json) -> Json:
        """Take in news of a tool call, and give all that is known of it."""
        id = string(update.get("toolCallId"))
        tool = self._tools.setdefault(id, _Tool())
        title = tool.summary.get("title")
        tool.summary |= {key: update[key] for key in _TOOL_FIELDS if update.get(key) is not None}
        if update.get("content") is not None:
            tool.content = items(update["content"])
            if update.get("sessionUpdate") in ("tool_call", "tool_call_update"):
                self._tool_texts.pop(id, None)
        done = tool.summary.get("status") in ("completed", "failed")
        rest = [item for item in tool.content if item.get("type") != "diff"]
        self._set(self._name("tool", id), [*rest, dict(tool.summary)], done)
        if diffs := [item for item in tool.content if item.get("type") == "diff"]:
            self._set(self._name("diff", id), diffs, done)
        if tool.summary.get("title") != title:
            self._report(Report(progress=clip(string(tool.summary["title"]), 200)))
        return tool.summary

    def _name(self, kind: str, id: str) -> str:
        if (kind, id) not in self._names:
            self._counts[kind] += 1
            self._names[kind, id] = f"{kind}-{self._counts[kind]}"
            if self._names[kind, id] == "message-1":
                self._names[kind, id] = "message"
        return self._names[kind, id]

    def _tool_chunk(self, update: Json) -> None:
        id, item = string(update.get("toolCallId")), fields(update.get("content"))
        if text := string((block := fields(item.get("content"))).get("text")):
            stream = self._tool_texts.setdefault(id, TextStream(self._scrub))
            item = item | {"content": block | {"text": stream.feed(text)}}
        content = self._tools.setdefault(id, _Tool()).content
        self.tool_call(update | {"content": [*content, item or None]})

    def _printed(self, terminal: str, encoded: object, *, replace: bool) -> None:
        with suppress(ValueError):
            text = base64.b64decode(string(encoded)).decode(errors="replace")
            if replace or terminal not in self._terminal_texts:
                self._terminal_texts[terminal] = TextStream(self._scrub)
            self._show(terminal, self._terminal_texts[terminal].feed(text), replace=replace)

    def _show(self, terminal: str, text: str, *, replace: bool) -> None:
        name = self._name("terminal", terminal)
        at = 0 if replace else self.transcript.end(name)
        self._apply(Chunk(id=name, at=at, parts=[Part(data={"output": text})], replace=replace))

    def _append(self, name: str, part: Part) -> None:
        self._apply(Chunk(id=name, at=self.transcript.end(name), parts=[part]))

    def _set(self, name: str, data: list[Json], complete: bool) -> None:
        """Make `data` an artifact's parts, sending again only those from the first change on."""
        before, self._data[name] = self._data.get(name, []), data
        at = 0
        while at < min(len(before), len(data)) and before[at] == data[at]:
            at += 1
        parts = [Part(data=item) for item in data[at:]]
        self._apply(Chunk(id=name, at=at, parts=parts, complete=complete, replace=True))

    def _apply(self, chunk: Chunk) -> None:
        if news := self.transcript.apply(chunk):
            self._report(Report(chunks=[news]))

    def _spent(self, unit: str, amount: object) -> None:
        with suppress(ValueError):
            self.spend = self.spend.at_least(Spend.model_validate({unit: amount}))


def _cost(update: Json) -> Decimal | None:
    cost = fields(update.get("cost"))
    if cost.get("currency") != "USD" or type(cost.get("amount")) not in (int, float):
        return None
    amount = Decimal(str(round(cost["amount"], _USD_DIGITS)))
    return amount if amount.is_finite() and amount >= 0 else None
