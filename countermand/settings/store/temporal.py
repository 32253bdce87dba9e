"""A store in Temporal itself. Each piece of a value is the input of a workflow that never runs.

Such a workflow stays open, so retention does not reach it. Its id is the value's hash, so a write
that is repeated, raced or cut short makes only the pieces that are not there yet.
"""

import contextlib
import uuid
from collections.abc import Iterator
from datetime import timedelta

from temporalio.api.common.v1 import Payload, WorkflowExecution, WorkflowType
from temporalio.api.enums.v1 import WorkflowIdConflictPolicy
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import (
    DeleteWorkflowExecutionRequest,
    GetWorkflowExecutionHistoryRequest,
    StartWorkflowExecutionRequest,
)
from temporalio.service import RPCError, RPCStatusCode

from countermand.model import limits, names
from countermand.settings import visibility_reads
from countermand.settings.store.content import Area, ContentStore, Stored, for_each
from countermand.settings.temporal_errors import is_gone

PIECE_BYTES = 500_000
"""Temporal logs a warning for a payload over 512 KiB. Stored values depend on this number."""
_LENGTH_BYTES = 8
"""The first piece begins with the length of the value."""
_NEVER = timedelta(days=36_500)
"""With a start this late, no task waits on a queue."""
_DIVISION = "TemporalNamespaceDivision"
"""Only a query that names it finds a workflow that has it. So the pieces are in nobody's list,
and a batch that terminates all open workflows spares them."""


class InTemporal(ContentStore):
    def __str__(self) -> str:
        return "the store in Temporal"

    def name(self) -> str:
        return "countermand.temporal"

    def is_missing(self, error: Exception) -> bool:
        return isinstance(error, RPCError) and is_gone(error)

    async def keep(self, digest: str, content: bytes) -> None:
        whole = len(content).to_bytes(_LENGTH_BYTES) + content

        async def write(number: int) -> None:
            name, start = _piece(digest, number), number * PIECE_BYTES
            piece = whole[start : start + PIECE_BYTES]
            # Asking is far cheaper than sending, so a write that ran out of time gets further.
            if len(whole) <= PIECE_BYTES or not await self._is_open(name):
                await self.put(name, piece)
            if len(content) >= limits.INLINE_BYTES:  # `doctor` must really read its value back.
                self.recent.add(name, piece)

        await for_each(range(_count(len(content))), write)

    async def find(self, digest: str) -> bytes:
        first = await self._read(digest)
        numbers = range(1, _count(int.from_bytes(first[:_LENGTH_BYTES])))
        rest = await for_each(numbers, lambda n: self._read(_piece(digest, n)))
        return b"".join([first[_LENGTH_BYTES:], *rest])

    async def _read(self, name: str) -> bytes:
        if (piece := self.recent.get(name)) is None:
            self.recent.add(name, piece := await self._from_any_area(name))
        return piece

    async def put(self, name: str, content: bytes, area: Area = "") -> None:
        client = await self.namespace.client()
        request = StartWorkflowExecutionRequest(
            namespace=client.namespace,
            workflow_id=_id(name, area),
            workflow_type=WorkflowType(name=names.VALUE),
            task_queue=TaskQueue(name=names.VALUE),
            identity=client.identity,
            request_id=str(uuid.uuid4()),
            workflow_id_conflict_policy=(
                WorkflowIdConflictPolicy.WORKFLOW_ID_CONFLICT_POLICY_USE_EXISTING
            ),
        )
        request.workflow_start_delay.FromTimedelta(_NEVER)
        request.input.payloads.add(metadata={"encoding": b"binary/plain"}, data=content)
        request.memo.fields["bytes"].CopyFrom(_json(str(len(content))))
        request.search_attributes.indexed_fields[_DIVISION].CopyFrom(_json(f'"{names.VALUE}"'))
        try:
            await client.workflow_service.start_workflow_execution(request, retry=True)
        except RPCError as error:
            if error.status != RPCStatusCode.INVALID_ARGUMENT:
                raise
            request.ClearField("search_attributes")  # A server may keep it for its own use.
            await client.workflow_service.start_workflow_execution(request, retry=True)

    async def get(self, name: str, area: Area = "") -> bytes:
        client = await self.namespace.client()
        request = GetWorkflowExecutionHistoryRequest(
            namespace=client.namespace,
            execution=WorkflowExecution(workflow_id=_id(name, area)),
            maximum_page_size=1,
            skip_archival=True,
        )
        reply = await client.workflow_service.get_workflow_execution_history(request, retry=True)
        started = reply.history.events[0].workflow_execution_started_event_attributes
        return started.input.payloads[0].data

    async def contents(self, area: Area) -> list[Stored]:
        return await self._list(area, "ExecutionStatus = 'Running'")

    async def terminated(self) -> list[Stored]:
        """The pieces that someone has ended, which Temporal's retention will remove."""
        ended = "ExecutionStatus != 'Running'"
        return [*await self._list("", ended), *await self._list("set-aside", ended)]

    async def renew(self, name: str) -> None:
        await self.put(name, await self._from_any_area(name))

    async def move(self, name: str, source: Area, target: Area) -> None:
        await self.put(name, await self.get(name, source), target)
        await self.delete(name, source)

    async def delete(self, name: str, area: Area) -> None:
        self.recent.remove(name)
        client = await self.namespace.client()
        request = DeleteWorkflowExecutionRequest(
            namespace=client.namespace,
            workflow_execution=WorkflowExecution(workflow_id=_id(name, area)),
        )
        with self._unless_missing():
            await client.workflow_service.delete_workflow_execution(request, retry=True)

    async def _is_open(self, name: str) -> bool:
        handle = (await self.namespace.client()).get_workflow_handle(_id(name, ""))
        with self._unless_missing():
            return (await handle.describe()).close_time is None
        return False

    async def _list(self, area: Area, condition: str) -> list[Stored]:
        client, prefix = await self.namespace.client(), _id("", area)
        anywhere = f"({_DIVISION} = '{names.VALUE}' OR {_DIVISION} IS NULL)"
        query = f"WorkflowType = '{names.VALUE}' AND {anywhere} AND {condition}"
        return [
            Stored(
                each.id.removeprefix(prefix),
                await each.memo_value("bytes", 0),
                each.start_time.timestamp(),
            )
            async for each in visibility_reads.workflows(client, query)
            if each.id.startswith(prefix)
        ]

    @contextlib.contextmanager
    def _unless_missing(self) -> Iterator[None]:
        try:
            yield
        except RPCError as error:
            if not self.is_missing(error):
                raise


def _count(length: int) -> int:
    return -(-(length + _LENGTH_BYTES) // PIECE_BYTES)


def _piece(digest: str, number: int) -> str:
    return f"{digest}/{number}" if number else digest


def _id(name: str, area: Area) -> str:
    return f"{names.VALUE}{area and '.'}{area}/{name}"


def _json(text: str) -> Payload:
    return Payload(metadata={"encoding": b"json/plain"}, data=text.encode())
