"""The AI SDK's UI message stream, version 1, as `useChat` of `ai` 6 speaks it."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

from countermand.gateway.chat import requests
from countermand.gateway.chat.requests import ChatRequest, PageAnswer, UserMessage
from countermand.gateway.chat.tickets import Ticket, is_ticket
from countermand.gateway.chat.writers import Asked, Json, Text, Turn, Writer, as_json, failure_of
from countermand.model.errors import UsageError
from countermand.model.values import Part


class _Given(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, strict=True)


class _Approval(_Given):
    id: str
    approved: bool | None = None
    reason: str | None = None


class _Part(_Given):
    type: str
    text: str | None = None
    tool_call_id: str | None = None
    state: str | None = None
    output: Any = None
    approval: _Approval | None = None


class _Message(_Given):
    id: str
    role: Literal["system", "user", "assistant"]
    parts: list[_Part]


class _Body(_Given):
    id: str
    messages: list[_Message] | None = None
    message: _Message | None = None
    """The SDK's manual has a page send only this, to a server that keeps the history."""
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None


class AiSdk(Writer):
    """The client sends approvals by itself once every tool part of the message's last step is
    answered or done. So a question goes in a step that holds nothing else which is under way, and
    no stream ends in a step that would set the client off again.
    """

    headers: ClassVar[Mapping[str, str]] = {"x-vercel-ai-ui-message-stream": "v1"}

    def __init__(self) -> None:
        super().__init__()
        self._calls: dict[str, bool] = {}
        """Those of the current step, and whether each is under way."""
        self._held: dict[str, tuple[str, Any]] = {}
        """Calls whose work has not begun. A part cannot be moved to the step of its approval."""
        self._own_approvals: list[str] = []
        """The answered ones that have a part of their own, which no tool's result will close."""

    def read(self, body: bytes) -> ChatRequest:
        given = requests.parse(_Body, body)
        if not (messages := [given.message] if given.message else given.messages):
            raise UsageError("messages: give a list that has a user message")
        message = _last_user_message(messages)
        conversation = requests.check_conversation("id", given.id)
        kept = [each.id for each in messages if each.role == "user"]
        if given.trigger == "regenerate-message":
            is_the_last = given.message_id is None
            return ChatRequest(
                conversation, message, replaces="answer", kept=None if is_the_last else kept
            )
        named = next((each for each in messages if each.id == given.message_id), messages[-1])
        if named.role == "assistant" and (answers := self._answers(named)):
            return ChatRequest(conversation, None, answers=answers)
        if message is not None and message.id == given.message_id:
            return ChatRequest(conversation, message, replaces="message", kept=kept)
        return ChatRequest(conversation, message)

    def _answers(self, message: _Message) -> list[PageAnswer]:
        answers = []
        for part in message.parts:
            is_a_question = is_ticket(id := part.tool_call_id or "") and part.approval is None
            if part.state == "approval-responded":
                if (given := part.approval) is None or given.approved is None:
                    raise UsageError("approval: an answer needs `approved`, as true or false")
                value = requests.approval(given.approved, note=given.reason)
                answers.append(PageAnswer(Ticket.read(given.id), value))
                self._own_approvals += [given.id] if part.tool_call_id == given.id else []
            elif is_a_question and part.state in ("output-available", "output-error"):
                answers.append(
                    PageAnswer(Ticket.read(id), part.output, part.state == "output-error")
                )
        return answers

    def _write(self, type: str, **fields: Any) -> None:
        chunk = {"type": type, **{to_camel(name): value for name, value in fields.items()}}
        self._frames.append(f"data: {as_json(chunk)}\n\n")

    def start(self, turn: Turn) -> None:
        self._write("start", message_id=turn.run)
        for id in self._own_approvals:
            if is_approved := (turn.answered or {}).get(id):
                self.result(id, "Approved.")
            else:
                self.no_result(id, "The question was no longer open.", is_approved is False)
        self._write("start-step")

    def _next_step(self) -> None:
        self.end_texts()
        self._write("finish-step")
        self._write("start-step")
        self._calls = {}

    def _leave_a_finished_step(self) -> None:
        if self._calls and not any(self._calls.values()):
            self._next_step()

    def _begin_text(self, text: Text) -> None:
        self._leave_a_finished_step()
        whose = {"provider_metadata": {"countermand": {"agent": text.agent}}} if text.agent else {}
        self._write(f"{_kind(text)}-start", id=text.id, **whose)

    def _add_text(self, text: Text, delta: str) -> None:
        self._write(f"{_kind(text)}-delta", id=text.id, delta=delta)

    def _end_text(self, text: Text) -> None:
        self._write(f"{_kind(text)}-end", id=text.id)

    def attach(self, source: str, part: Part) -> None:
        self._write("data-part", data={"source": source, "part": part.plain()})

    def call(self, id: str, name: str, arguments: Any) -> None:
        self._held[id] = name, arguments

    def _release(self, *ids: str) -> None:
        for id in ids:
            if id in self._held:
                self._begin_call(id, *self._held.pop(id))

    def _begin_call(self, id: str, name: str, arguments: Any) -> None:
        self._leave_a_finished_step()
        self._calls[id] = True
        # Without `providerExecuted` the page would be asked to run the tool.
        call = {"tool_call_id": id, "tool_name": name, "provider_executed": True}
        self._write("tool-input-start", **call)
        self._write("tool-input-available", **call, input=arguments)

    def result(self, id: str, value: Any) -> None:
        self._end_call("tool-output-available", id, output=value)

    def no_result(self, id: str, why: str, is_declined: bool) -> None:
        if is_declined:
            self._end_call("tool-output-denied", id)
        else:
            self._end_call("tool-output-error", id, error_text=why)

    def _end_call(self, type: str, id: str, **fields: Any) -> None:
        self._release(id)
        if id in self._calls:
            self._calls[id] = False
        self._write(type, tool_call_id=id, **fields)

    def status(self, work: Json) -> None:
        self._release(work.get("toolCallId", ""))
        self._write("data-status", data=work, transient=True)

    def ask(self, questions: list[Asked]) -> None:
        self.end_texts()
        of_calls = [
            each.call or "" for each in questions if each.is_approval and each.question.tool
        ]
        self._release(*(id for id in self._held if id not in of_calls))
        under_way = [id for id, is_open in self._calls.items() if is_open]
        if len(of_calls) == len(questions) and sorted(of_calls) == sorted(
            [*under_way, *self._held]
        ):
            self._release(*self._held)
            for each in questions:
                self._write("tool-approval-request", approval_id=each.id, tool_call_id=each.call)
        else:
            self._next_step()
            for each in questions:
                self._ask_in_a_new_part(each)
        self._finish("finish", finish_reason="tool-calls")

    def _ask_in_a_new_part(self, asked: Asked) -> None:
        question, id = asked.question, asked.id
        about = question.model_dump(mode="json", exclude={"name"})
        if not asked.is_approval:
            given = {to_camel(name): value for name, value in about.items()}
            self._write("tool-input-available", tool_call_id=id, tool_name="question", input=given)
            return
        if question.tool is None:
            self._begin_call(id, "approval", {"text": question.text})
        elif asked.call in self._held:
            self._release(id := asked.call)
        else:
            self._begin_call(id, question.tool, about.get("arguments"))
        self._write("tool-approval-request", approval_id=asked.id, tool_call_id=id)

    def settle(self, outcome: Json) -> None:
        self.end_texts()
        if self._calls:
            self._next_step()
        self._write("data-outcome", id=outcome["id"], data=outcome)
        if outcome["state"] == "completed":
            self._finish("finish", finish_reason="stop")
        elif outcome["state"] == "canceled":
            self._finish("abort", reason=outcome["reason"]["code"])
        else:
            self._finish("error", error_text=failure_of(outcome))

    def fail(self, message: str) -> None:
        self.end_texts()
        self._finish("error", error_text=message)

    def _finish(self, type: str, **fields: Any) -> None:
        self._write("finish-step")
        self._write(type, **fields)
        self._frames.append("data: [DONE]\n\n")


def _kind(text: Text) -> str:
    return "reasoning" if text.is_reasoning else "text"


def _last_user_message(messages: list[_Message]) -> UserMessage | None:
    if (last := next((each for each in reversed(messages) if each.role == "user"), None)) is None:
        return None
    text = "\n".join(part.text or "" for part in last.parts if part.type == "text")
    has_files = any(part.type == "file" for part in last.parts)
    return UserMessage(last.id, text, last is messages[-1], has_files)
