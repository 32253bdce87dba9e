"""Connects what a step's code says through `current_step()` to its run."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from temporalio import activity
from temporalio.api.enums.v1 import PendingActivityState
from temporalio.client import Client
from temporalio.service import RPCError

from countermand.client.history.attempts import find_pending
from countermand.model.calls import Report
from countermand.model.messages import StepHeader
from countermand.step import running_step
from countermand.worker.reports import ReportBuffer

_ASK_EVERY = 1.0


class StepReports:
    """An attempt that never calls `current_step()` costs its run nothing."""

    def __init__(
        self,
        client: Client,
        header: StepHeader,
        buffer: ReportBuffer,
        heard_cancel: Callable[[], bool],
    ) -> None:
        self._client, self._header, self._buffer = client, header, buffer
        self._info = activity.info()
        self._loop = asyncio.get_running_loop()
        self._used = self._cancelled = self._ended = False
        self._asking: asyncio.Task[None] | None = None
        root = header.lineage and header.lineage.root
        self._step = running_step.RunningStep(
            self._info.activity_id,
            root.principal if root else None,
            root.labels if root else None,
            send=lambda report: self._loop.call_soon_threadsafe(self._put, report),
            is_cancelled=lambda: self._cancelled or self._ended or heard_cancel(),
        )

    @contextlib.asynccontextmanager
    async def relayed(self) -> AsyncIterator[None]:
        """The run has all that the attempt said before it learns of the attempt's end."""
        running_step.current.set(self._use)
        succeeded = False
        try:
            yield
            succeeded = True
        finally:
            self._ended = True
            if self._asking is not None:
                self._asking.cancel()
            if self._used:
                await self._step._cancel_tasks()
                self._step._end(succeeded)
                sending = asyncio.create_task(self._buffer.flush())
                while not sending.done():
                    with contextlib.suppress(asyncio.CancelledError):
                        await asyncio.wait([sending])

    def _use(self) -> running_step.RunningStep:
        if not self._used and self._header.on_cancel != "interrupt" and not self._info.is_local:
            self._loop.call_soon_threadsafe(self._begin_asking)
        self._used = True
        return self._step

    def _put(self, report: Report) -> None:
        report.key, report.turn = self._header.key, self._info.attempt
        self._buffer.put(report)

    def _begin_asking(self) -> None:
        if not self._ended:
            self._asking = self._asking or asyncio.create_task(self._ask())

    async def _ask(self) -> None:
        """Not every stop is in the feed, and a heartbeat that learned of one would end the step."""
        info = self._info
        run = self._client.get_workflow_handle(info.workflow_id or "", run_id=info.workflow_run_id)
        while not self._cancelled:
            await asyncio.sleep(_ASK_EVERY)
            with contextlib.suppress(RPCError):
                described = await run.describe()
                pending = find_pending(described, info.activity_id)
                self._cancelled = (
                    described.close_time is not None
                    or pending is None
                    or pending.state == PendingActivityState.PENDING_ACTIVITY_STATE_CANCEL_REQUESTED
                )
