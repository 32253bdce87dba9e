"""Follows a run for as long as one call lasts: tells its progress, and puts its questions."""

import asyncio
import itertools
from contextlib import aclosing
from typing import Any

from mcp import MCPError, types
from pydantic import ValidationError

from countermand.client.run import Run
from countermand.gateway.mcp import questions
from countermand.gateway.mcp.host import Host
from countermand.gateway.mcp.rates import Rate
from countermand.gateway.runs import Runs
from countermand.model.errors import clip
from countermand.model.outcome import Outcome, Question
from countermand.model.views.events import Event

_LINES_A_SECOND = 20


class Follower:
    """It tells nothing that happened before `since`, and stops waiting once `closing` is set."""

    def __init__(
        self, runs: Runs, run: Run, host: Host, since: float, closing: asyncio.Event
    ) -> None:
        self._runs = runs
        self._run = run
        self._host = host
        self._since = since
        self._closing = closing
        self._changed = asyncio.Event()
        self._count = itertools.count(1)
        self._rate = Rate(_LINES_A_SECOND, 1)

    async def follow(self, seconds: float) -> Outcome:
        """The Outcome once the run has settled, or asks what we cannot put, or time is up."""
        watching = asyncio.create_task(self._watch())
        loop = asyncio.get_running_loop()
        until = loop.time() + seconds
        try:
            while True:
                changed = await self._change(watching, timeout=until - loop.time())
                outcome = await self._runs.read(self._run)
                if outcome.settled or not changed or self._closing.is_set():
                    return outcome
                if outcome.questions:
                    if self._host.is_stateless or not self._host.can_answer:
                        return outcome
                    if not await self._put(outcome.questions[0], watching):
                        return await self._runs.read(self._run)
                    self._changed.set()  # Another question may be open.
        finally:
            watching.cancel()

    async def _put(self, question: Question, watching: asyncio.Task[None]) -> bool:
        """False if it is still open. A form has no time limit, and goes when its question does."""
        asking = asyncio.create_task(self._elicit(question))
        try:
            while await self._change(watching, asking):
                if question not in (await self._runs.read(self._run)).questions:
                    return True
            if not asking.done():
                return False
            return await questions.take(
                self._runs, self._run, question, asking.result(), self._host
            )
        finally:
            if asking.cancel():
                # The host is told through this call's stream, so that must still be open.
                await asyncio.wait([asking])

    async def _elicit(self, question: Question) -> types.ElicitResult:
        context, form = self._host.context, questions.form(question)
        try:
            return await context.session.elicit_form(
                form.message, form.requested_schema, context.request_id
            )
        except (MCPError, ValidationError):
            return types.ElicitResult(action="cancel")

    async def _change(
        self, watching: asyncio.Task[None], *others: asyncio.Task[Any], timeout: float | None = None
    ) -> bool:
        """Wait until the run ends or its questions change. False if anything else came first."""
        events = [asyncio.create_task(each.wait()) for each in (self._changed, self._closing)]
        try:
            await asyncio.wait(
                [watching, *events, *others], timeout=timeout, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            for event in events:
                event.cancel()
        if watching.done():
            watching.result()
        changed = self._changed.is_set() or watching.done()
        self._changed.clear()
        return changed

    async def _watch(self) -> None:
        await self._say(f"run {self._run.id}")
        askers = set()
        async with aclosing(self._run.events()) as events:
            async for event in events:
                if event.time >= self._since and (words := _words(event)):
                    await self._say(f"{event.source}: {words}" if event.source else words)
                if event.type == "question":
                    askers.add(event.source)
                if event.type in ("question", "status") and event.source in askers:
                    self._changed.set()

    async def _say(self, message: str) -> None:
        if self._rate.allows():
            session = self._host.context.session
            await session.report_progress(next(self._count), None, clip(message))


def _words(event: Event) -> str | None:
    match event.type:
        case "progress":
            return event.text
        case "status":
            return event.stop or (event.effect if event.kind == "step" else event.state)
        case "state" if event.state == "canceling":
            return event.state
    return None
