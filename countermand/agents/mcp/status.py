"""How one tool call stands, with the question that it waits on."""

import asyncio
from collections.abc import AsyncIterator

from countermand.adapters import NoEvidence, Task
from countermand.agents.runtime.forms import Form
from countermand.agents.runtime.json_values import Json, fields, string


class Status:
    def __init__(self) -> None:
        self._task = Task(state="working")
        self._doubt: str | None = None
        self._listeners: set[asyncio.Queue[Task | None]] = set()
        self._one_question = asyncio.Lock()
        self._answers: asyncio.Queue[object] = asyncio.Queue()
        self.is_stopping = False
        self.is_off = asyncio.Event()
        """It has ended or is stopping, and so puts no more questions."""

    @property
    def is_in_doubt(self) -> bool:
        return self._doubt is not None

    @property
    def has_ended(self) -> bool:
        return self._task.state not in ("working", "input-required")

    @property
    def is_asking(self) -> bool:
        return self._task.state == "input-required"

    def read(self) -> Task:
        if self._doubt:
            raise NoEvidence(self._doubt)
        return self._task

    async def changes(self) -> AsyncIterator[Task]:
        self._listeners.add(queue := asyncio.Queue[Task | None]())
        try:
            task: Task | None = self._task
            while task and not self._doubt:
                yield task
                task = None if task is self._task and self.has_ended else await queue.get()
        finally:
            self._listeners.remove(queue)

    def progress(self, text: str | None) -> None:
        if self._task.state == "working" and text and text != self._task.detail:
            self._set(Task(state="working", detail=text))

    def stopping(self) -> bool:
        """Withdraws its question, if it had one. The server gets no answer to go on with."""
        self.is_stopping, was_asking = True, self.is_asking
        self.is_off.set()
        if not self.has_ended:
            self._set(Task(state="working"))
        return was_asking

    def end(self, task: Task) -> None:
        self._doubt = None
        self._set(task)
        self.is_off.set()

    def doubt(self, why: str) -> None:
        self._doubt = why
        for queue in self._listeners:
            queue.put_nowait(None)

    async def ask(self, request: Json) -> Json:
        """Put an elicitation to a person, until the answer fits its form."""
        form = Form(string(request.get("message")), fields(request.get("requestedSchema")))
        complaint = ""
        async with self._one_question:
            while not self.is_stopping:
                text = form.text + complaint
                self._set(Task(state="input-required", detail=text, choices=form.choices))
                try:
                    return form.by_person(await self._answers.get())
                except ValueError as error:
                    complaint = f"\nThat answer does not fit: {error}."
                finally:
                    if not self.has_ended:
                        self._set(Task(state="working"))
        return await asyncio.Future()

    async def answer(self, value: object) -> None:
        """Waits for the question, since a worker that has taken a task over may not have it yet."""
        async for task in self.changes():
            if task.state == "input-required":
                return self._answers.put_nowait(value)
        return None

    def _set(self, task: Task) -> None:
        self._task = task
        for queue in self._listeners:
            queue.put_nowait(task)
