"""A gateway's part: it reports each stream for as long as that is open, and then how it closed."""

import asyncio
import logging
import time
import uuid
from datetime import timedelta

from temporalio.client import Client
from temporalio.service import RPCError

from countermand.addons.viewers import rules
from countermand.addons.viewers.rules import Presence, Viewers
from countermand.client import rpc
from countermand.client.connection import Connection
from countermand.client.history.reader import time_of
from countermand.model import names
from countermand.model.errors import describe
from countermand.model.messages import CancelRequest
from countermand.saga import priorities

_RETRY = 1.0
_LAST_TRIES = 600
_ONE_TRY = timedelta(seconds=3)

logger = logging.getLogger(__name__)
_reporting: set[asyncio.Task[None]] = set()
"""The event loop keeps no task alive, and a last report may outlast its request."""


class Viewer:
    """One stream of a run, from now on. The run gets `cancel` if this is its last, and drops."""

    def __init__(
        self, client: Connection, run: str, cancel: CancelRequest, principal: str | None
    ) -> None:
        self._client, self._run, self._cancel = client, run, cancel
        self._priority = priorities.of(principal)
        self._id = uuid.uuid4().hex
        self._last: asyncio.Future[Presence] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._report())
        _reporting.add(self._task)
        self._task.add_done_callback(_reporting.discard)

    def drop(self, seconds: float) -> None:
        """Somebody has this long to attach again. Only the first `drop` or `end` counts."""
        self._close(Presence(viewer=self._id, state="dropped", seconds=seconds, sent=time.time()))

    def end(self) -> None:
        self._close(Presence(viewer=self._id, state="ended"))

    async def recorded(self, within: float) -> None:
        """Wait until Temporal has the last report. Past the time, it is still being tried."""
        await asyncio.wait([self._task], timeout=within)

    def _close(self, last: Presence) -> None:
        if not self._last.done():
            self._last.set_result(last)

    async def _report(self) -> None:
        attached = Presence(viewer=self._id, state="attached", seconds=rules.SILENCE)
        while not self._last.done():
            pause = rules.RENEW if await self._send(attached) else _RETRY
            await asyncio.wait([self._last], timeout=pause)
        for _ in range(_LAST_TRIES):
            if await self._send(self._last.result()):
                return
            await asyncio.sleep(_RETRY)

    async def _send(self, news: Presence) -> bool:
        temporal, id = self._client.temporal, _id_for(self._run)
        try:
            if news.state == "ended":
                handle = temporal.get_workflow_handle(id)
                await handle.signal(names.PRESENCE, news.plain(), rpc_timeout=_ONE_TRY)
            else:
                await temporal.start_workflow(
                    names.VIEWERS,
                    Viewers(run=self._run).plain(),
                    id=id,
                    task_queue=self._client.task_queue,
                    start_signal=names.PRESENCE,
                    start_signal_args=[news.model_copy(update={"cancel": self._cancel}).plain()],
                    priority=self._priority,
                    rpc_timeout=_ONE_TRY,
                )
        except Exception as error:
            if isinstance(error, RPCError) and rpc.is_gone(error):
                return True
            logger.warning("a stream of %s is not recorded yet: %s", self._run, describe(error))
            return False
        return True


async def pending_cancel(client: Client, run: str) -> CancelRequest | None:
    """The cancel that is on its way, if every stream of the run has been dropped."""
    found = await rpc.describe(client, id := _id_for(run))
    if found is None or found.close_time is not None:
        return None
    viewers = Viewers(run=run)
    async for event in client.get_workflow_handle(id, run_id=found.run_id).fetch_history_events():
        started = event.workflow_execution_started_event_attributes
        signal = event.workflow_execution_signaled_event_attributes
        if started.input.payloads:
            viewers = Viewers.model_validate(
                await rpc.decode(client, id, started.input.payloads[0])
            )
        elif signal.signal_name == names.PRESENCE:
            news = Presence.model_validate(await rpc.decode(client, id, signal.input.payloads[0]))
            viewers.take(news, time_of(event))
    return viewers.cancel if viewers.until is not None and not viewers.attached else None


def _id_for(run: str) -> str:
    return names.fitted(f"{names.VIEWERS}/{run}")
