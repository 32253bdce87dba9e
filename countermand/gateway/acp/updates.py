"""Tells a run's events to an editor: steps and children as tool calls, output as messages."""

import json
from collections import defaultdict
from itertools import count

from countermand.agents.acp.content import to_block
from countermand.agents.runtime.json_values import Json
from countermand.gateway import verdicts
from countermand.gateway.acp.editor import Editor, text_block
from countermand.model.outcome import Outcome
from countermand.model.transcript import Chunk, Transcript
from countermand.model.values import Part
from countermand.model.views.events import Event

_ENDED = ("completed", "canceled", "failed")
_SCOPES = ("branch", "delegation")
_LEFT_BEHIND = ("undo-failed", "undo-held", "unknown")
_NOT_NEWS = (None, "running", "kept", "none")


class UpdateSender:
    def __init__(self, editor: Editor, run: str) -> None:
        self._editor = editor
        self._run = run
        self._statuses: dict[str, Event] = {}
        self._output: defaultdict[str, Transcript] = defaultdict(Transcript)
        self._messages: dict[tuple[str, str], str] = {}
        self._numbers = count(1)
        self._last: str | None = None

    def call_id(self, source: str) -> str:
        return f"{self._run}/{source}"

    @property
    def busy(self) -> bool:
        """Whether anything is under way that does not wait for a person."""
        return any(
            status.kind not in _SCOPES
            and (status.state in ("working", "canceling") or status.effect == "undoing")
            for status in self._statuses.values()
        )

    async def status(self, event: Event) -> None:
        new = event.source not in self._statuses
        self._statuses[event.source] = event
        words = [event.state, event.stop, None if event.effect in _NOT_NEWS else event.effect]
        summary = ", ".join(filter(None, words)) + (f": {event.text}" if event.text else "")
        facts = event.model_dump(include={"kind", "state", "stop", "effect"}, exclude_none=True)
        call: Json = {"status": self._status(event), "rawOutput": facts}
        if new:
            call |= {"title": event.source, "kind": "execute" if event.kind == "step" else "other"}
        await self._call(event.source, summary, call, new)

    async def progress(self, source: str, text: str) -> None:
        if source in self._statuses:
            await self._call(source, text, {})
        else:
            self._last = None
            thought = {"messageId": self._new_id(), "content": text_block(text + "\n")}
            await self._editor.update("agent_thought_chunk", thought)

    async def output(self, source: str, chunk: Chunk) -> None:
        transcript, key = self._output[source], (source, chunk.id)
        transcript.apply(chunk)
        known, parts = self._messages.get(key), chunk.parts
        if chunk.replace:
            parts = next(each.parts for each in transcript.chunks() if each.id == chunk.id)
        if source in self._statuses and self._statuses[source].kind == "acp":
            # Its data parts are the records of its own tool calls, which show as progress.
            parts = [part for part in parts if part.data is None]
        blocks = [_block(part) for part in parts]
        label = [text_block(f"**{source}**\n\n")] if source else []
        if known and chunk.replace and self._editor.version == 2:
            whole = {"messageId": known, "content": [*label, *blocks]}
            await self._editor.update("agent_message", whole)
        elif blocks:
            # Version 1 cannot take text back, and its editors may show all messages as one.
            id = self._messages[key] = known if known and not chunk.replace else self._new_id()
            goes_on = id == (known if self._editor.version == 2 else self._last)
            await self._send(id, blocks if goes_on else [*label, *blocks])

    async def say(self, text: str) -> None:
        await self._send(self._new_id(), [text_block(text)])

    async def conclude(self, outcome: Outcome | None, too_late: bool) -> None:
        """The final updates. With no `outcome`, the run could not be followed to its end."""
        for source, status in self._statuses.items():
            if self._status(status) in ("pending", "in_progress"):
                await self._call(source, "not seen to end", {"status": "failed"})
        if outcome is None:
            return
        if outcome.result is not None and not self._was_said(outcome.result):
            result = outcome.result
            part = Part(text=result) if isinstance(result, str) else Part(data=result)
            await self._send(self._new_id(), [_block(part)])
        if verdict := verdicts.for_a_person(outcome, too_late):
            await self.say(verdict)

    def _was_said(self, result: object) -> bool:
        said = (each.artifacts("", True) for each in self._output.values())
        return any(artifact.text == result for artifacts in said for artifact in artifacts)

    def _status(self, event: Event) -> str:
        if event.stop == "unconfirmed" or event.effect in _LEFT_BEHIND:
            return "failed"
        if event.stop == "detached":
            return "completed"
        if event.state not in _ENDED:
            return "pending" if event.state == "input-required" else "in_progress"
        if event.state == "canceled":
            return "cancelled" if self._editor.version == 2 else "failed"
        return event.state

    async def _call(self, source: str, text: str, call: Json, new: bool = False) -> None:
        kind = "tool_call" if new and self._editor.version == 1 else "tool_call_update"
        content = [{"type": "content", "content": text_block(text)}]
        update = {"toolCallId": self.call_id(source), "content": content, **call}
        await self._editor.update(kind, update)

    async def _send(self, id: str, blocks: list[Json]) -> None:
        if self._editor.version == 1 and self._last not in (None, id):
            blocks = [text_block("\n\n"), *blocks]
        self._last = id
        for block in blocks:
            await self._editor.update("agent_message_chunk", {"messageId": id, "content": block})

    def _new_id(self) -> str:
        return f"{self._run}#{next(self._numbers)}"


def _block(part: Part) -> Json:
    if part.text is None and part.raw is None and part.url is None:
        return text_block(f"```json\n{json.dumps(part.data, indent=2, ensure_ascii=False)}\n```\n")
    return to_block(part)
