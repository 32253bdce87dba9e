"""One task of a simulated agent: the work itself, apart from any protocol."""

import asyncio
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from countermand.model.values import Part
from countermand.testing.a2a.behaviour import Behaviour
from countermand.testing.a2a.log import Kind, Log

_ENDS: dict[str, Kind] = {
    "completed": "completed",
    "canceled": "canceled",
    "failed": "failed",
    "rejected": "failed",
}
_IDLE_PACE = 0.05


@dataclass(frozen=True)
class Message:
    """A message from the client."""

    id: str
    parts: list[Part]
    context_id: str | None
    task_id: str | None
    metadata: Any

    @property
    def text(self) -> str:
        """Its text, with data parts as JSON and files by name."""
        return "".join(
            part.text or part.filename or part.url or part.model_dump_json() for part in self.parts
        )


@dataclass(frozen=True)
class Status:
    state: str
    note: str | None
    metadata: dict[str, Any]
    time: float

    @property
    def resting(self) -> bool:
        return self.state != "working"


@dataclass(frozen=True)
class Written:
    index: int
    part: Part
    last: bool


class SimulatedTask:
    """What the agent really did for one message, whatever it told the client."""

    def __init__(self, message: Message, behaviour: Behaviour, log: Log) -> None:
        self.id = f"task-{uuid.uuid4().hex[:16]}"
        self.context_id = message.context_id or f"context-{uuid.uuid4().hex[:16]}"
        self.message = message.text
        self.messages = [message]
        self.behaviour = behaviour
        self.chunks: list[Part] = []
        self.cancels: list[Any] = []
        """The metadata of each cancel that came."""
        self.status = Status("working", None, {}, time.time())
        self.first_status = self.status
        self.session: str | None = None
        self.started_at = time.monotonic()
        self.streams: set[asyncio.Queue[Status | Written]] = set()
        self.may_reply = asyncio.Event()
        self._log = log
        self._abandoned = False
        self._released = asyncio.Event()
        self._answers: asyncio.Queue[str] = asyncio.Queue()
        self._timer: asyncio.TimerHandle | None = None
        self.note("started")
        self.work = asyncio.create_task(self._work())
        self.work.add_done_callback(lambda _: self.note("stopped"))

    @property
    def state(self) -> str:
        """The state that a read shows, spelt as in A2A 0.3."""
        return self.status.state

    @property
    def ended(self) -> bool:
        return self.state in _ENDS

    @property
    def working(self) -> bool:
        """Whether work is really going on."""
        return not (self.work.done() or self._abandoned)

    @property
    def output(self) -> str:
        return "".join(part.text or "" for part in self.chunks)

    def release(self) -> None:
        """Let a task that waits or runs complete."""
        self._released.set()
        if self.state == "auth-required":
            self._answers.put_nowait("signed in")
            self._set("working")

    def note(self, kind: Kind, detail: Any = None) -> None:
        self._log.add(kind, self.id, self.message, detail)

    def answer(self, message: Message) -> None:
        self.messages.append(message)
        self.note("answered", message.text)
        self._answers.put_nowait(message.text)
        self._set("working")

    def stop(self, state: str = "canceled", after: float = 0) -> None:
        """End the work, now or later."""
        if not after:
            self.abandon()
            self.show(state)
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(after, self.stop, state)

    def abandon(self) -> None:
        """End the work and tell nobody."""
        self._abandoned = True
        self.work.cancel()
        if self._timer:
            self._timer.cancel()

    def show(self, state: str, note: str | None = None) -> None:
        """Show an end, unless one is shown already."""
        if not self.ended:
            self._set(state, note)
            self.note(_ENDS[state])

    async def _work(self) -> None:
        plan = self.behaviour
        if plan.progress:
            self._set("working", plan.progress)
        for index in range(plan.count):
            if plan.pace or index % 100 == 0:
                await asyncio.sleep(plan.pace)
            self._write(plan.chunk(index), plan.then == "complete" and index == plan.count - 1)
        if plan.then in ("fail", "reject"):
            state = "failed" if plan.then == "fail" else "rejected"
            return self.show(state, "the simulated agent gave up")
        if plan.then in ("ask", "ask-auth"):
            self._set("input-required" if plan.then == "ask" else "auth-required", plan.question)
            self.note("asked")
            self._write(Part(text=await self._answers.get()), last=True)
        elif plan.then == "wait":
            await self._released.wait()
        while plan.then == "run" and not self._released.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(plan.pace or _IDLE_PACE):
                    await self._released.wait()
            self._write(plan.chunk(len(self.chunks)), last=False)
        return self.show("completed", "Task completed successfully" * (plan.output == "history"))

    def _write(self, part: Part, last: bool) -> None:
        self.note("chunk", part.text)
        if self.ended:
            return
        self.chunks.append(part)
        self._publish(Written(len(self.chunks) - 1, part, last))
        if self.behaviour.usd is not None or self.behaviour.tokens is not None:
            self._set("working")

    def _set(self, state: str, note: str | None = None) -> None:
        plan, count = self.behaviour, len(self.chunks)
        ours: dict[str, Any] = {}
        if plan.usd is not None:
            ours["usage"] = {"usd": format(Decimal(plan.usd) * count, "f")}
        if plan.tokens is not None:
            ours.setdefault("usage", {})["tokens"] = plan.tokens * count
        if plan.unclean and state in _ENDS:
            ours |= {"clean": False, "detail": plan.unclean}
        self.status = Status(state, note, {"countermand": ours} if ours else {}, time.time())
        self._publish(self.status)

    def _publish(self, event: Status | Written) -> None:
        for stream in self.streams:
            stream.put_nowait(event)
