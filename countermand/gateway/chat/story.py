"""Tells a run's events to a page, which is shown only what is named here.

So no error's text, no note of a cancel and no artifact of the delegation's own reaches a browser.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping

from countermand.gateway.chat.tickets import Ticket
from countermand.gateway.chat.writers import Asked, Json, Text, Turn, Writer
from countermand.model import names
from countermand.model.outcome import SETTLED, Outcome, Step, walk
from countermand.model.transcript import Chunk, Transcript, length, split, starts_with
from countermand.model.values import Part, as_parts
from countermand.model.views.events import Event

_NO_AGENTS = (None, "step", "branch", "delegation", "workflow", "question")
_SPOKEN = ("reply", "reasoning")
"""The artifacts of a step or a scope that are meant for the user."""
_NO_TOOLS = (None, "model", "agent", "approved")
"""The frameworks record these inside a step as they do tools."""
_APPROVED = "approved"
"""The state of a call inside a step, from its yes until the ledger has the call itself."""


class Story:
    """It is given every event from the run's start, and writes those that the page lacks."""

    def __init__(self, turn: Turn, writer: Writer) -> None:
        self.questions: dict[str, Event] = {}
        """Those that are open, as far as the events have come."""
        self._turn, self._writer = turn, writer
        self._counts: Counter[str] = Counter()
        self._times_asked: Counter[str] = Counter()
        self._kinds: dict[str, str | None] = {}
        self._output: defaultdict[str, Transcript] = defaultdict(Transcript)
        self._calls: dict[str, str | None] = {}
        """Those with no result yet, each with the state in which its latest work ended."""
        self._call_of: dict[str, str] = {}

    def shows(self, event: Event) -> bool:
        """Whether this is output that the page gets."""
        chunk = event.chunk
        return chunk is not None and (self._is_agent(event.source) or chunk.name in _SPOKEN)

    def take(self, event: Event) -> None:
        workflow = self._workflow_of(event)
        self._counts[workflow] += 1
        count = self._counts[workflow]
        writer = self._writer if count > (self._turn.told or {}).get(workflow, 0) else None
        if call := call_id(self._turn.run, event):
            self._call_of[event.source] = call
        if event.type == "status":
            self._status(event, writer)
        elif event.type == "question":
            self.questions[event.source] = event
            self._times_asked[event.source] += 1
            if call and event.call_id is None:  # The call that follows a yes has this id too.
                self._calls[call] = None
                if writer is not None:
                    writer.call(call, event.tool or "", event.arguments)
        elif event.call is not None:
            self._call(event, writer)
        elif event.chunk is not None and self.shows(event):
            id = f"{self._turn.run}:{workflow}:{count}"
            self._chunk(event.source, event.chunk, id, writer)

    def _workflow_of(self, event: Event) -> str:
        """The events of one workflow always come in one order. Those of two may not."""
        path = event.source.rpartition("/")[0] if event.type == "status" else event.source
        while path and self._kinds.get(path) != "delegation":
            path = path.rpartition("/")[0]
        return path

    def _is_agent(self, source: str) -> bool:
        return self._kinds.get(source) not in _NO_AGENTS

    def _status(self, event: Event, writer: Writer | None) -> None:
        source, call = event.source, self._call_of.get(event.source)
        if call is not None and event.call_id is None and event.tool is not None:
            self._call_in_a_step(call, event, writer)
        self._kinds[source] = event.kind
        if event.state != "input-required":
            self.questions.pop(source, None)
        if event.kind == "question":
            if call in self._calls and event.approval and event.call_id is None:
                self._approval_in_a_step(call, event, writer)
            return
        if call is not None and call in self._calls and event.state in SETTLED:
            self._calls[call] = event.state
        if writer is not None:
            if event.state in SETTLED:
                writer.end_texts(source)
            facts = event.model_dump(include={"kind", "state", "stop", "effect"}, exclude_none=True)
            writer.status({"name": source, **facts, **({"toolCallId": call} if call else {})})

    def _approval_in_a_step(self, id: str, status: Event, writer: Writer | None) -> None:
        if status.declined:
            del self._calls[id]
            if writer is not None:
                writer.no_result(id, "It was declined.", True)
        elif status.state == "completed":
            self._calls[id] = _APPROVED

    def _call_in_a_step(self, id: str, status: Event, writer: Writer | None) -> None:
        """Any code may have made it, not only a model, so its values are not shown."""
        if status.source not in self._kinds:
            self._calls[id] = None
            if writer is not None and status.approval is None:
                writer.call(id, status.tool or "", {})
        if id in self._calls and status.state in ("completed", "failed"):
            del self._calls[id]
            if writer is not None and status.state == "completed":
                writer.result(id, "Done.")
            elif writer is not None:
                self._no_result(id, "It failed.")

    def _call(self, event: Event, writer: Writer | None) -> None:
        assert event.call is not None
        call, id = event.call, f"{self._turn.run}:{event.call.id}"
        if event.type == "call":
            self._calls[id] = None
            if writer is not None:
                writer.call(id, call.name, call.arguments)
            return
        # A framework may hand its model the text of an error as the tool's result.
        has_failed = self._calls.pop(id, None) == "failed" or call.failed
        if writer is None:
            return
        if has_failed or self._is_declined(id):
            self._no_result(id, "It failed.")
        else:
            writer.result(id, call.result)

    def _is_declined(self, call: str) -> bool:
        return any(self._call_of.get(name) == call for name in self._turn.declined)

    def _no_result(self, call: str, why: str) -> None:
        is_declined = self._is_declined(call)
        self._writer.no_result(call, "It was declined." if is_declined else why, is_declined)

    def _chunk(self, source: str, chunk: Chunk, id: str, writer: Writer | None) -> None:
        transcript = self._output[source]
        transcript.apply(chunk)
        if writer is None:
            return
        parts = chunk.parts
        if chunk.replace:  # Neither protocol can take text back, so it is said afresh.
            writer.end_texts(source, chunk.id)
            parts = _parts_of(transcript, chunk.id)
        is_reasoning = chunk.name == "reasoning"
        if chunk.at == 0 and chunk.id != names.STREAMED and not is_reasoning:
            parts = _without(parts, _parts_of(transcript, names.STREAMED))
        text = Text(id, source, is_reasoning, source if self._is_agent(source) else None)
        self._write(chunk.id, text, parts)
        if chunk.complete:
            writer.end_texts(source, chunk.id)

    def _write(self, artifact: str, text: Text, parts: list[Part]) -> None:
        for part in parts:
            if part.text is not None and part.filename is None:
                if part.text:
                    self._writer.say(artifact, text, part.text)
            elif part.data is None or self._kinds.get(text.source) != "acp":
                # An ACP agent's data are the records of its own tool calls.
                self._writer.attach(text.source, part)

    def still_asked(self, now: Outcome) -> list[Asked]:
        """The questions that the events have come to, and that are open `now`."""
        told = dict(self._counts | Counter(self._turn.told))
        return [
            Asked(Ticket.of(now.id, each, told).id, each, self._call_of.get(each.name))
            for each in now.questions
            if each.name in self.questions
            and self.questions[each.name].text == each.text
            and self._times_asked[each.name] > each.earlier
        ]

    def conclude(self, outcome: Outcome, *, ends_the_stream: bool = True) -> None:
        told = summary(outcome, self._call_of)
        work = [*told["steps"], *told["children"]]
        for call, state in self._calls.items():
            if state == _APPROVED:
                self._writer.result(call, "Approved.")
                continue
            effects = [each.get("effect") for each in work if each.get("toolCallId") == call]
            left = ", ".join(dict.fromkeys(filter(None, effects))) or "none"
            self._no_result(call, f"It was stopped. Its effect: {left}.")
        if self._is_news(outcome.result):
            self._write("", Text(f"{outcome.id}:result", ""), as_parts(outcome.result))
        self._writer.end_texts()
        if ends_the_stream:
            self._writer.settle(told)

    def _is_news(self, result: object) -> bool:
        said = [
            (source, text)
            for source, transcript in self._output.items()
            for artifact in transcript.artifacts(source, True)
            if artifact.name != "reasoning" and (text := artifact.text)
        ]
        if result is None or not said:
            return result is not None
        is_a_loop = not any(self._is_agent(source) for source, _ in said)
        texts = " ".join(text for _, text in said)
        return is_a_loop and isinstance(result, str) and result.strip() not in texts


def call_id(run: str, event: Event) -> str | None:
    """That of the call which this work is part of. A page has the calls of many runs."""
    if event.call_id is not None:
        return f"{run}:{event.call_id}"
    if event.approval is not None:
        return f"{run}:{event.approval}"
    is_a_call = event.type == "status" and event.tool not in _NO_TOOLS
    return f"{run}:{event.source}" if is_a_call else None


def summary(outcome: Outcome, call_of: Mapping[str, str]) -> Json:
    """The part of an Outcome that a page gets. Each step and child is named by its path."""
    steps, children = list[Json](), list[Json]()
    for path, item in walk(outcome):
        facts = item.model_dump(include={"effect", "state", "stop", "clean"})
        facts |= {"toolCallId": call_of[path]} if path in call_of else {}
        (steps if isinstance(item, Step) else children).append({"name": path, **facts})
    return {
        **outcome.model_dump(mode="json", include={"id", "state", "clean", "result"}),
        "reason": outcome.reason and {"code": outcome.reason.code},
        "steps": steps,
        "children": children,
    }


def _parts_of(transcript: Transcript, id: str) -> list[Part]:
    if not transcript.end(id):
        return []
    return next(each.parts for each in transcript.chunks() if each.id == id)


def _without(answer: list[Part], streamed: list[Part]) -> list[Part]:
    """An agent that speaks as it works may give the same words again as its answer."""
    return (
        split(answer, length(streamed))[1] if streamed and starts_with(answer, streamed) else answer
    )
