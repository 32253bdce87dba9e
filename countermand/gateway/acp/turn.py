"""One prompt and its run, from the wait for its turn to the stop reason.

held       an earlier prompt is still at work; a cancel ends it with nothing started
inserted   it is in the conversation, and its run is started; a cancel winds the run down
ended      the run has settled, and the final updates have been sent

A run that completes is `end_turn`, and one that is canceled for any reason is `cancelled`. A
failure is error -32603 in version 1, and the stop reason `error` in version 2. None says whether
the run is clean, so the last message and `_meta.countermand` do.
"""

import asyncio
import logging
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from countermand.agents.runtime.json_values import Json
from countermand.client.client import Client
from countermand.client.rpc import translated
from countermand.gateway.acp.editor import Editor
from countermand.gateway.acp.questions import Questions
from countermand.gateway.acp.updates import UpdateSender
from countermand.gateway.callers import Caller
from countermand.gateway.runs import RETRY_SECONDS, Runs
from countermand.model.errors import CountermandError, Unavailable, describe
from countermand.model.messages import Options
from countermand.model.outcome import Outcome
from countermand.model.values import Reason
from countermand.model.views.events import Event
from countermand.saga.delegation import Delegation
from countermand.settings.converter import fetch

INTERNAL_ERROR = -32603

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Service:
    """What each prompt starts, and where."""

    client: Client
    delegation: Delegation[Any, Any]
    options: Options


class Turn:
    def __init__(
        self, service: Service, editor: Editor, blocks: list[Json], input: Any, by: str | None
    ) -> None:
        self._runs = Runs(service.client, "acp", service.options)
        self.run = self._runs.new(service.delegation, id_bytes=6)  # A person may have to type it.
        self.inserted = False
        self.decided = asyncio.Event()
        """It has been inserted, or never will be."""
        self.recorded = asyncio.Event()
        """Its run has ended, or Temporal has its cancel, so this process is no longer needed."""
        self.ended = asyncio.Event()
        self.ending: Json = {"stopReason": "cancelled"}
        self._service = service
        self._editor = editor
        self._blocks = blocks
        self._input = input
        self._updates = UpdateSender(editor, self.run.id)
        self._questions = Questions(editor, self._updates, self.run, by)
        self._reason: asyncio.Future[Reason] = asyncio.get_running_loop().create_future()

    def cancel(self, reason: Reason) -> None:
        if not self._reason.done():
            self._reason.set_result(reason)
            self._questions.mute()
        if not self.inserted:
            self._finish()

    async def perform(self) -> None:
        if self.ended.is_set():
            return
        self.inserted = True
        self.decided.set()
        if self._editor.version == 2:
            echo = {"messageId": self.run.id, "content": self._blocks}
            await self._editor.update("user_message", echo)
        await self._editor.enter("running")
        outcome, error = None, None
        try:
            outcome = await self._follow_to_end()
        except Exception as cause:
            if not isinstance(cause, CountermandError):
                logger.exception("a run could not be followed")
            error = await self._give_up(describe(cause))
        await self._questions.close_all()
        await self._updates.conclude(outcome, too_late=self._reason.done())
        self.ending = self._ending(outcome, error)
        await self._editor.enter("idle", self.ending)
        self._finish()

    def _finish(self) -> None:
        for event in (self.decided, self.recorded, self.ended):
            event.set()

    async def _follow_to_end(self) -> Outcome:
        await self._runs.start(self.run, self._service.delegation, self._input, Caller())
        helpers = [asyncio.create_task(work) for work in (self._pass_on(), self._look_for_worker())]
        offset = None
        try:
            while True:
                try:
                    async with aclosing(self.run.events(offset)) as events:
                        async for event in events:
                            if event.outcome is not None:
                                return event.outcome
                            await self._tell(event)
                            offset = event.offset
                except Unavailable as error:
                    await self._updates.progress("", f"{error}; trying again")
                    await asyncio.sleep(RETRY_SECONDS)
        finally:
            for helper in helpers:
                helper.cancel()

    async def _pass_on(self) -> None:
        """Record the cancel, once there is one."""
        reason = await asyncio.shield(self._reason)
        receipt = await self._runs.cancel_until_recorded(self.run, reason)
        self.recorded.set()
        if receipt.answer == "too-late":
            self._questions.unmute()

    async def _look_for_worker(self) -> None:
        if await self._runs.has_no_worker():
            await self._updates.progress(
                "",
                f"No worker is polling the task queue {self._service.client.task_queue!r}; "
                f"{self.run.id} goes on once `countermand worker` is up.",
            )

    async def _tell(self, event: Event) -> None:
        story, questions = self._updates, self._questions
        if event.type == "status":
            if event.state != "input-required":
                await questions.close(event.source)
            await story.status(event)
        elif event.type == "question":
            await questions.ask(event)
            if self._reason.done() and (await self.run.show()).committed:
                questions.unmute()  # A commit can beat a cancel that was accepted.
        elif event.type == "progress":
            await story.progress(event.source, event.text or "")
        elif event.type == "artifact" and event.chunk is not None:
            temporal = self._service.client.temporal
            with translated(temporal):
                parts = [await fetch(temporal.data_converter, part) for part in event.chunk.parts]
            await story.output(event.source, event.chunk.model_copy(update={"parts": parts}))
        elif event.type == "state" and event.state == "canceling":
            await questions.close_all()
        blocked = questions.open and not story.busy
        await self._editor.enter("requires_action" if blocked else "running")

    async def _give_up(self, cause: str) -> str:
        """Nobody will follow the run, so it must not go on, nor start late."""
        reason = Reason(code="orphaned", note=cause)
        try:
            await self._runs.cancel(self.run, reason, before_start=True)
        except CountermandError:
            error = f"{cause}. {self.run.id} may be running: `countermand cancel {self.run.id}`"
        else:
            error = f"{cause}. A cancel was sent: see `countermand show {self.run.id}`"
        await self._updates.say(error)
        return error

    def _ending(self, outcome: Outcome | None, error: str | None) -> Json:
        facts: Json = {"id": self.run.id, "clean": None}
        if outcome is not None:
            facts = outcome.model_dump(mode="json", include={"id", "state", "clean", "reason"})
        meta = {"countermand": facts}
        if outcome is not None and outcome.state == "completed":
            # Even after a cancel: `cancelled` would say that what is still in force had stopped.
            return {"stopReason": "end_turn", "_meta": meta}
        if self._reason.done() or (outcome is not None and outcome.state == "canceled"):
            return {"stopReason": "cancelled", "_meta": meta}
        message = (outcome.error if outcome else error) or "the run failed"
        failure = {"code": INTERNAL_ERROR, "message": message, "data": meta}
        return {"stopReason": "error", "error": failure, "_meta": meta}
