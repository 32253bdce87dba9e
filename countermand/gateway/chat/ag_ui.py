"""AG-UI 1.0, on its official types."""

from collections.abc import Sequence
from typing import Any

from ag_ui import core
from ag_ui.encoder import EventEncoder

from countermand.gateway.chat import requests
from countermand.gateway.chat.requests import ChatRequest, PageAnswer, UserMessage
from countermand.gateway.chat.tickets import Ticket
from countermand.gateway.chat.writers import Asked, Json, Text, Turn, Writer, as_json, failure_of
from countermand.model.outcome import SETTLED
from countermand.model.values import Part

_ENCODER = EventEncoder()


class AgUi(Writer):
    def __init__(self) -> None:
        super().__init__()
        self._messages: Sequence[core.Message] = ()
        self._ids: Json = {}
        self._steps: dict[str, None] = {}
        self._parent: str | None = None
        """The message that the model's next calls belong to."""

    def read(self, body: bytes) -> ChatRequest:
        given = requests.parse(core.RunAgentInput, body)
        self._messages = given.messages
        props = given.forwarded_props if isinstance(given.forwarded_props, dict) else {}
        return ChatRequest(
            conversation=requests.check_conversation("threadId", given.thread_id),
            message=_last_user_message(given.messages),
            id=requests.check_id("runId", given.run_id),
            replaces="answer" if props.get("regenerate") is True else None,
            answers=[_answer(entry) for entry in given.resume or ()],
        )

    def _write(self, event: core.BaseEvent) -> None:
        self._frames.append(_ENCODER.encode(event))

    def start(self, turn: Turn) -> None:
        self._ids = {"thread_id": turn.conversation, "run_id": turn.request}
        ours = {"countermand": {"run": turn.run}}
        self._write(
            core.RunStartedEvent(**self._ids, protocol_version=core.PROTOCOL_VERSION, metadata=ours)
        )
        others = [each for each in self._messages if not each.id.startswith(f"{turn.run}:")]
        if turn.told is None and len(others) < len(self._messages):
            # The client would append what is told again to the part of it that it has.
            self._write(core.MessagesSnapshotEvent(messages=others))

    def _begin_text(self, text: Text) -> None:
        if text.is_reasoning:
            self._write(core.ReasoningStartEvent(message_id=text.id))
            self._write(core.ReasoningMessageStartEvent(message_id=text.id, role="reasoning"))
        else:
            self._write(
                core.TextMessageStartEvent(message_id=text.id, role="assistant", name=text.agent)
            )
        self._parent = None if text.is_reasoning or text.agent else text.id

    def _add_text(self, text: Text, delta: str) -> None:
        if text.is_reasoning:
            self._write(core.ReasoningMessageContentEvent(message_id=text.id, delta=delta))
        else:
            self._write(core.TextMessageContentEvent(message_id=text.id, delta=delta))

    def _end_text(self, text: Text) -> None:
        if text.is_reasoning:
            self._write(core.ReasoningMessageEndEvent(message_id=text.id))
            self._write(core.ReasoningEndEvent(message_id=text.id))
        else:
            self._write(core.TextMessageEndEvent(message_id=text.id))

    def attach(self, source: str, part: Part) -> None:
        value = {"source": source, "part": part.plain()}
        self._write(core.CustomEvent(name="countermand.part", value=value))

    def call(self, id: str, name: str, arguments: Any) -> None:
        self._parent = parent = self._parent or f"{id}:message"
        self._write(
            core.ToolCallStartEvent(tool_call_id=id, tool_call_name=name, parent_message_id=parent)
        )
        self._write(core.ToolCallArgsEvent(tool_call_id=id, delta=as_json(arguments)))
        self._write(core.ToolCallEndEvent(tool_call_id=id))

    def result(self, id: str, value: Any) -> None:
        self._parent, content = None, value if isinstance(value, str) else as_json(value)
        self._write(
            core.ToolCallResultEvent(
                message_id=f"{id}:result", tool_call_id=id, content=content, role="tool"
            )
        )

    def no_result(self, id: str, why: str, is_declined: bool) -> None:
        self.result(id, why)

    def status(self, work: Json) -> None:
        name, has_ended = work["name"], work["state"] in SETTLED
        if not has_ended and name not in self._steps:
            self._steps[name] = None
            self._write(core.StepStartedEvent(step_name=name))
        self._write(core.CustomEvent(name="countermand.status", value=work))
        if has_ended and name in self._steps:
            del self._steps[name]
            self._write(core.StepFinishedEvent(step_name=name))

    def ask(self, questions: list[Asked]) -> None:
        self._close()
        outcome = core.RunFinishedInterruptOutcome(interrupts=[*map(_interrupt, questions)])
        self._write(core.RunFinishedEvent(**self._ids, outcome=outcome))

    def settle(self, outcome: Json) -> None:
        self._close()
        self._write(core.CustomEvent(name="countermand.outcome", value=outcome))
        if outcome["state"] == "completed":
            success, result = core.RunFinishedSuccessOutcome(), outcome["result"]
            self._write(core.RunFinishedEvent(**self._ids, outcome=success, result=result))
        elif outcome["state"] == "canceled":
            cancelled = core.RunFinishedCancelledOutcome()
            self._write(core.RunFinishedEvent(**self._ids, outcome=cancelled))
        else:
            self._write(core.RunErrorEvent(message=failure_of(outcome), code="failed"))

    def fail(self, message: str) -> None:
        self._close()
        self._write(core.RunErrorEvent(message=message, code="stream-lost"))

    def _close(self) -> None:
        """The client throws if a run finishes with anything open."""
        self.end_texts()
        for name in reversed(self._steps):
            self._write(core.StepFinishedEvent(step_name=name))
        self._steps = {}


def _last_user_message(messages: Sequence[core.Message]) -> UserMessage | None:
    last = next((each for each in reversed(messages) if isinstance(each, core.UserMessage)), None)
    if last is None:
        return None
    parts = [core.TextPart(text=last.content)] if isinstance(last.content, str) else last.content
    texts = [part.text for part in parts if isinstance(part, core.TextPart)]
    return UserMessage(last.id, "\n".join(texts), last is messages[-1], len(texts) < len(parts))


def _answer(entry: core.ResumeEntry) -> PageAnswer:
    return PageAnswer(Ticket.read(entry.interrupt_id), entry.payload, entry.status == "cancelled")


def _interrupt(asked: Asked) -> core.Interrupt:
    question = asked.question
    schema = question.answer_schema or {"type": "string"}
    if asked.is_approval:
        fields = {"approved": {"type": "boolean"}, "reason": {"type": "string"}}
        schema = {"type": "object", "properties": fields, "required": ["approved"]}
        if question.answer_schema:
            edits = dict(question.answer_schema)
            if "$defs" in edits:  # References are from the root.
                schema["$defs"] = edits.pop("$defs")
            fields["editedArgs"] = edits
    elif question.choices:
        schema = {"type": "string", "enum": question.choices}
    reason = "tool_call" if asked.call else "confirmation"
    about = question.model_dump(mode="json", include={"name", "tool", "arguments"})
    return core.Interrupt(
        id=asked.id,
        reason=reason if asked.is_approval else "input_required",
        message=question.text,
        tool_call_id=asked.call,
        response_schema=schema,
        metadata={"countermand": about},
    )
