"""Puts a run's open questions to the editor, as permission requests or as forms."""

import asyncio
from contextlib import suppress

from acp import RequestError

from countermand.agents.runtime.json_values import Json, fields
from countermand.client.run import Run
from countermand.gateway.acp.editor import Editor
from countermand.gateway.acp.updates import UpdateSender
from countermand.gateway.questions import REFUSALS, answer_command, form_schema
from countermand.model.errors import CountermandError, TooLate
from countermand.model.questions import APPROVAL
from countermand.model.views.events import Event


class Questions:
    def __init__(self, editor: Editor, story: UpdateSender, run: Run, by: str | None) -> None:
        self.open: dict[str, Event] = {}
        self._editor = editor
        self._updates = story
        self._run = run
        self._by = by
        self._asking: dict[str, asyncio.Task[None]] = {}
        self._muted = False

    async def ask(self, question: Event) -> None:
        await self.close(question.source)
        self.open[question.source] = question
        if not self._muted:
            self._put(question)

    async def close(self, source: str) -> None:
        """It was answered, here or elsewhere, or is no longer asked."""
        self.open.pop(source, None)
        if task := self._asking.pop(source, None):
            task.cancel()
            await asyncio.wait([task])

    async def close_all(self) -> None:
        for source in list(self.open):
            await self.close(source)

    def mute(self) -> None:
        """Withdraw every request at once, so that an answer after a cancel resumes nothing."""
        self._muted = True
        for task in self._asking.values():
            task.cancel()

    def unmute(self) -> None:
        """The cancel came too late, and the run still needs its answers."""
        if self._muted:
            self._muted = False
            for question in self.open.values():
                self._put(question)

    def _put(self, question: Event) -> None:
        self._asking[question.source] = asyncio.create_task(self._relay(question))

    async def _relay(self, question: Event) -> None:
        answer, trouble = None, ""
        with suppress(RequestError, ConnectionError):
            answer = await self._request(question)
        try:
            if answer is not None:
                await self._run.answer(
                    answer, to=question.source, by=self._by, question=question.text
                )
                return
        except TooLate:
            await self._updates.say(f"The answer to {question.source} came too late to count.")
            return
        except CountermandError as error:
            trouble = f"The answer was not confirmed: {error}\n"
        # Dismissing one request decides nothing, so the question stays open.
        command = answer_command(self._run.id, question.source)
        await self._updates.say(
            f"{trouble}{question.text}\nThe run waits for this. Answer with `{command}`, or cancel."
        )

    async def _request(self, question: Event) -> str | None:
        choices = question.choices
        # After these two come an agent's own options, of which we cannot say what they grant.
        permission = [word for word in choices[:2] if word in ("allow", "deny")]
        if "deny" in permission:
            return await self._permission(question, permission)
        if choices == APPROVAL or (choices and not self._editor.forms):
            return await self._permission(question, choices)
        return await self._form(question) if self._editor.forms else None

    async def _permission(self, question: Event, choices: list[str]) -> str | None:
        options = [
            {"optionId": c, "name": c, "kind": "reject_once" if c in REFUSALS else "allow_once"}
            for c in choices
        ]
        call = {"toolCallId": self._updates.call_id(question.source)}
        about: Json = {"title": question.text, "subject": {"type": "tool_call", "toolCall": call}}
        if self._editor.version == 1:
            about = {"toolCall": {**call, "title": question.text}}
        params = {"options": options, **about}
        match (await self._editor.request("session/request_permission", params)).get("outcome"):
            case {"outcome": "selected", "optionId": str(choice)} if choice in choices:
                return choice
        return None

    async def _form(self, question: Event) -> str | None:
        params = {
            "mode": "form",
            "message": question.text,
            "toolCallId": self._updates.call_id(question.source),
            "requestedSchema": form_schema(question.choices),
        }
        response = await self._editor.request("elicitation/create", params)
        answer = fields(response.get("content")).get("answer")
        return answer if response.get("action") == "accept" and isinstance(answer, str) else None
