"""Lets an activity wait for days with few heartbeats, and still be taken over if its worker dies.

An activity that lasts is leased. The worker lists it in the one heartbeat that it sends for all of
them, to its liveness workflow, and then lengthens the activity's own heartbeat time-out. If the
worker falls silent, that workflow puts the short time-out back, which has long since passed.
"""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import Coroutine
from datetime import timedelta
from typing import Any, TypeVar

from temporalio import activity
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import UpdateActivityOptionsRequest
from temporalio.client import AsyncActivityCancelledError, AsyncActivityHandle, Client
from temporalio.converter import ActivitySerializationContext
from temporalio.service import RPCError, RPCStatusCode

from countermand.client.rpc import in_parallel, is_gone
from countermand.model import names
from countermand.model.errors import describe
from countermand.model.messages import Lease
from countermand.settings.converter import bypassing_store
from countermand.step.context import heartbeats
from countermand.worker import send_records

T = TypeVar("T")

LEASE_AFTER = 5.0
WORKER_HEARTBEAT = 6.0
_OWN_HEARTBEAT = 300.0
"""A leased activity learns from its own that its run has closed."""
_OWN_SILENCE = timedelta(seconds=3 * _OWN_HEARTBEAT)
_LIST_BYTES = 450_000
"""Temporal warns of a heartbeat over 512 KB. Activities that do not fit go on heartbeating."""
_REFUSED = (RPCStatusCode.UNIMPLEMENTED, RPCStatusCode.PERMISSION_DENIED)

logger = logging.getLogger(__name__)


class Leases:
    def __init__(self, client: Client, task_queue: str, worker_queue: str) -> None:
        self._client = client
        self._task_queue, self._worker_queue = task_queue, worker_queue
        self._listed: dict[asyncio.Task[Any], Lease] = {}
        self._bytes = 0
        self._offered = True
        """False once the server has refused to change a time-out."""
        self._turns = asyncio.Semaphore(8)
        self._reporter: asyncio.Task[None] | None = None
        self._liveness: asyncio.Future[AsyncActivityHandle] | None = None
        self._unrecorded: list[asyncio.Event] = []
        """Each is set once a heartbeat that lists its lease has been recorded."""
        self._keepers: dict[asyncio.Task[None], asyncio.Task[Any]] = {}
        self._lapsed = asyncio.Event()

    async def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run an activity's body. Once it is leased, it is completed through the client."""
        work = asyncio.create_task(coroutine)
        leasing = asyncio.create_task(self._lease(work))
        with heartbeats(send_records.DETAILS):
            while not (work.done() or (leasing.done() and leasing.result())):
                try:
                    pending = [task for task in (work, leasing) if not task.done()]
                    await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                except asyncio.CancelledError:
                    work.cancel()
        if not work.done():
            self._keepers[keeper := asyncio.create_task(self._keep(work))] = work
            keeper.add_done_callback(self._keepers.pop)
            activity.raise_complete_async()
        leasing.cancel()
        self._unlist(work)
        return work.result()

    async def drain(self, patience: timedelta) -> None:
        """As the worker shuts down: what has not ended by itself in time is cancelled."""
        for timeout in (patience.total_seconds(), 0.5, 5):
            if self._keepers:
                await asyncio.wait(self._keepers, timeout=timeout)
            for work in self._keepers.values():
                work.cancel()
        for task in filter(None, (*self._keepers, self._reporter)):
            task.cancel()

    @activity.defn(name=names.LIST_LEASES)
    async def list_leases(self) -> None:
        if self._liveness is not None and not self._liveness.done():
            self._liveness.set_result(handle_of_activity(bypassing_store(self._client)))
            activity.raise_complete_async()

    @activity.defn(name=names.END_LEASES)
    async def end_leases(self, listed: list[dict[str, Any]]) -> None:
        async def end(lease: Lease) -> None:
            request = self._request(lease)
            request.restore_original = True
            try:
                await self._client.workflow_service.update_activity_options(request, retry=True)
            except RPCError as error:
                if not is_gone(error):
                    raise

        with heartbeats():
            await in_parallel(end, map(Lease.model_validate, listed))

    async def _lease(self, work: asyncio.Task[Any]) -> bool:
        info = activity.info()
        lease = Lease(
            run=info.workflow_id or "",
            execution=info.workflow_run_id or "",
            activity=info.activity_id,
        )
        await asyncio.sleep(LEASE_AFTER)
        while self._offered:
            if self._bytes < _LIST_BYTES:
                await self._list(work, lease)
                with contextlib.suppress(RPCError):
                    return await self._lengthen(lease)
            await asyncio.sleep(WORKER_HEARTBEAT)
        self._unlist(work)
        return False

    async def _list(self, work: asyncio.Task[Any], lease: Lease) -> None:
        if work not in self._listed:
            self._listed[work] = lease
            self._bytes += len(lease.model_dump_json())
        self._unrecorded.append(recorded := asyncio.Event())
        if self._reporter is None or self._reporter.done():
            self._reporter = asyncio.create_task(self._report())
        await recorded.wait()

    def _unlist(self, work: asyncio.Task[Any]) -> None:
        if (lease := self._listed.pop(work, None)) is not None:
            self._bytes -= len(lease.model_dump_json())

    async def _lengthen(self, lease: Lease) -> bool:
        request = self._request(lease)
        request.activity_options.heartbeat_timeout.FromTimedelta(_OWN_SILENCE)
        request.update_mask.paths.append("heartbeat_timeout")
        try:
            async with self._turns:
                await self._client.workflow_service.update_activity_options(request)
        except RPCError as error:
            if error.status in _REFUSED and self._offered:
                self._offered = False
                _warn("each waiting run must heartbeat by itself on this server", error)
            raise
        return True

    def _request(self, lease: Lease) -> UpdateActivityOptionsRequest:
        return UpdateActivityOptionsRequest(
            namespace=self._client.namespace,
            execution=WorkflowExecution(workflow_id=lease.run, run_id=lease.execution),
            identity=self._client.identity,
            id=lease.activity,
        )

    async def _keep(self, work: asyncio.Task[Any]) -> None:
        """Do for a leased activity what the SDK would have done."""
        handle = handle_of_activity(self._client)
        beating = asyncio.create_task(self._beat(handle, work))
        try:
            await asyncio.wait([work])
            await _complete(handle, work)
        finally:
            beating.cancel()
            self._unlist(work)

    async def _beat(self, handle: AsyncActivityHandle, work: asyncio.Task[Any]) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._lapsed.wait(), _OWN_HEARTBEAT)
            try:
                async with self._turns:
                    await handle.heartbeat(*send_records.DETAILS)
            except AsyncActivityCancelledError:
                pass  # That was meant for a send which was still in the queue.
            except RPCError as error:
                if is_gone(error):
                    work.cancel()
                    return

    async def _report(self) -> None:
        """Heartbeat the list, for as long as anything is on it."""
        liveness: AsyncActivityHandle | None = None
        while self._listed or liveness:
            try:
                if not self._listed and liveness:
                    done, liveness = liveness, None
                    await done.complete()
                    continue
                liveness = liveness or await self._begin()
                count = len(self._unrecorded)
                await liveness.heartbeat([lease.plain() for lease in self._listed.values()])
            except Exception as error:
                if liveness and isinstance(error, RPCError) and is_gone(error):
                    _warn("this worker was taken for dead", error)
                    liveness = None
                    asyncio.get_running_loop().call_later(WORKER_HEARTBEAT, self._check_all)
                await asyncio.sleep(1)
            else:
                for recorded in self._unrecorded[:count]:
                    recorded.set()
                del self._unrecorded[:count]
                await asyncio.sleep(WORKER_HEARTBEAT)

    def _check_all(self) -> None:
        lapsed, self._lapsed = self._lapsed, asyncio.Event()
        lapsed.set()

    async def _begin(self) -> AsyncActivityHandle:
        self._liveness = asyncio.get_running_loop().create_future()
        await self._client.start_workflow(
            names.LIVENESS,
            self._worker_queue,
            id=f"{names.LIVENESS}/{uuid.uuid4()}",
            task_queue=names.control_queue(self._task_queue),
        )
        return await asyncio.wait_for(self._liveness, 30)


def handle_of_activity(client: Client) -> AsyncActivityHandle:
    info = activity.info()
    context = ActivitySerializationContext(
        namespace=info.namespace,
        activity_id=info.activity_id,
        activity_type=info.activity_type,
        activity_task_queue=info.task_queue,
        workflow_id=info.workflow_id,
        workflow_type=info.workflow_type,
        is_local=False,
    )
    return client.get_async_activity_handle(task_token=info.task_token).with_context(context)


async def _complete(handle: AsyncActivityHandle, work: asyncio.Task[Any]) -> None:
    error = InterruptedError("the worker has stopped") if work.cancelled() else work.exception()
    assert error is None or isinstance(error, Exception)
    while True:
        try:
            return await (handle.fail(error) if error else handle.complete(work.result()))
        except RPCError as failure:
            if is_gone(failure):
                return None
        except Exception as failure:  # The store cannot take the result.
            error = failure
        await asyncio.sleep(1)


def _warn(what: str, error: Exception) -> None:
    logger.warning(what, extra={"fields": {"error": describe(error)}})
