"""Ends each session that a worker holds, once neither its run nor an undo can use it.

The worker watches for that itself, because a run that is terminated could not say so.
"""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from temporalio.client import Client, WorkflowExecutionDescription

from countermand.agents.base import KeepsSessions
from countermand.agents.runtime.concurrency import cancel_all
from countermand.client import rpc
from countermand.client.history.executions import successor_of
from countermand.client.history.reader import History
from countermand.client.repairs import orphans
from countermand.model import sessions
from countermand.model.errors import describe
from countermand.model.messages import Execution
from countermand.model.values import Session

_LONG_POLLS = 100
"""A namespace allows only so many. The runs of further sessions are asked after now and then."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 10.0

logger = logging.getLogger(__name__)


class SessionKeeper:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._keeping: dict[str, asyncio.Task[None]] = {}
        self._long_polls = asyncio.Semaphore(_LONG_POLLS)

    def keep(
        self,
        agent: KeepsSessions,
        session: Session,
        run: Execution,
        holding: contextlib.AbstractContextManager[object],
    ) -> None:
        """`holding` keeps the agent itself from being closed meanwhile."""

        async def keep() -> None:
            with holding:
                while True:
                    try:
                        await self._until_unneeded(session, run, agent.keeps_sessions_for or 0)
                        break
                    except Exception as error:
                        fields = {"run": run.run, "error": describe(error)}
                        logger.warning("a session's run cannot be read", extra={"fields": fields})
                        await asyncio.sleep(_LONGEST_PAUSE)
                await agent.end_session(session.id)

        if session.id not in self._keeping:
            task = self._keeping[session.id] = asyncio.create_task(keep())
            task.add_done_callback(lambda _: self._keeping.pop(session.id))

    async def aclose(self) -> None:
        await cancel_all(self._keeping.values())

    async def _until_unneeded(self, session: Session, run: Execution, limit: float) -> None:
        own = run
        while closed := await self._last_execution(run):
            history = await History(self._client, closed.id, closed.run_id).read()
            left = sessions.not_undone(history.ledger, session.id)
            is_orphan = orphans.is_orphan(closed)
            if any(each.reason for each in left) or (is_orphan and (left or run is not own)):
                await self._outlast_follow_up(closed, limit)
            may_pass_up = session.is_adoptable and history.ledger.root.committed is None
            is_standing = any(each.reason is None for each in left)
            if is_orphan or not (is_standing and may_pass_up and history.parent):
                return
            run = history.parent

    async def _last_execution(self, run: Execution) -> WorkflowExecutionDescription | None:
        """Waits until the run has closed, through each reset and each new history."""
        execution = run.execution
        while found := await rpc.describe(self._client, run.run, execution):
            if found.close_time is not None:
                if (successor := await successor_of(self._client, found)) is None:
                    break
                execution = successor
            elif self._long_polls.locked():
                await asyncio.sleep(_LONGEST_PAUSE)
            else:
                async with self._long_polls:
                    handle = self._client.get_workflow_handle(run.run, run_id=execution)
                    await rpc.until_closed(handle)
        return found

    async def _outlast_follow_up(self, closed: WorkflowExecutionDescription, limit: float) -> None:
        """An orphan has none until the sweep has found it."""
        id = await rpc.follow_up_id(self._client, closed.id, closed.run_id)

        async def has_closed() -> bool:
            found = await rpc.describe(self._client, id)
            return found is not None and found.close_time is not None

        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(_until(has_closed), limit)


async def _until(holds: Callable[[], Awaitable[bool]]) -> None:
    pause = _FIRST_PAUSE
    while not await holds():
        await asyncio.sleep(pause := min(1.2 * pause, _LONGEST_PAUSE))
