"""Finds every value in the store that anything retained in a namespace refers to.

A reference is either a whole payload, which Temporal's SDK put in the place of a large one, or the
`ref` of a Part. The second kind is text inside another value, which may itself be in the store and
may have gone through a codec. So every payload is opened, and every reference followed.
A value that is in segments is put together first, for a `ref` may lie across two of them.
"""

import base64
import hashlib
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.message import Message
from pydantic_core import from_json
from temporalio.api.common.v1 import Payload
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflowservice.v1 import DescribeActivityExecutionRequest
from temporalio.client import ActivityExecution, Client, WorkflowExecution
from temporalio.converter import (
    ActivitySerializationContext,
    PayloadCodec,
    SerializationContext,
    WithSerializationContext,
    WorkflowSerializationContext,
)
from temporalio.service import RPCError, RPCStatusCode

from countermand.client import listing_lag
from countermand.client.history.reader import kind
from countermand.client.repairs import orphans
from countermand.client.rpc import in_parallel, is_gone
from countermand.model import names
from countermand.model.errors import Unavailable
from countermand.settings import visibility_reads
from countermand.settings.store.content import DIGEST, ContentStore, Namespace
from countermand.settings.store.folder import SET_FOLDER, Folder
from countermand.settings.store.recent import Recent
from countermand.settings.store.segments import SUFFIX, Recipe
from countermand.settings.store.temporal import InTemporal

# Every `ref` is a reference payload in base64, and so begins with that payload's encoding.
_REF_START = Payload(metadata={"encoding": b"json/protobuf"}).SerializeToString()
_REF = re.compile(base64.urlsafe_b64encode(_REF_START) + rb"[\w-]{1,1000}")
_DRIVER = re.compile(r'"(countermand\.\w+)"')
_BINARY = (None, b"binary/null", b"binary/plain", b"binary/protobuf")
_AT_ONCE = 8


@dataclass
class _Holder:
    """What a payload was found in."""

    name: str
    is_ours: bool
    contexts: list[SerializationContext] = field(default_factory=list)
    """A codec may bind a payload to the workflow or the activity that it was meant for."""


class References:
    """Raises Unavailable at anything that may hold a reference, and cannot be read."""

    def __init__(self, stores: Sequence[ContentStore], codecs: Sequence[PayloadCodec]) -> None:
        self.digests: set[str] = set()
        self.workflows = 0
        self._stores = {store.name(): store for store in stores}
        self._is_default = isinstance(stores[-1], InTemporal)
        self._codecs = codecs
        self._followed: set[tuple[str, str]] = set()
        self._segments = Recent()

    async def read_namespace(self, client: Client) -> None:
        # Each namespace has a store of its own in Temporal, where one value may refer to another.
        there = Namespace(client.namespace, client.service_client)
        self._stores = {name: store.used_from(there) for name, store in self._stores.items()}
        self._followed.clear()
        await listing_lag.catch_up_to_now(client)
        listing = client.list_workflows(f"WorkflowType != '{names.VALUE}'", page_size=500)
        async for runs in visibility_reads.pages(listing):
            await in_parallel(lambda run: self._read_run(client, run), runs, _AT_ONCE)
        async for schedules in visibility_reads.pages(await client.list_schedules()):
            for schedule in schedules:
                await self._read_schedule(client, schedule.id)
        try:
            pages = visibility_reads.pages(client.list_activities(""))
            activities = [each async for page in pages for each in page]
        except RPCError as error:
            if error.status != RPCStatusCode.UNIMPLEMENTED:
                raise
            activities = []  # This server runs none outside a workflow.
        await in_parallel(lambda each: self._read_activity(client, each), activities, _AT_ONCE)

    async def _read_activity(self, client: Client, activity: ActivityExecution) -> None:
        request = DescribeActivityExecutionRequest(
            namespace=client.namespace,
            activity_id=activity.activity_id,
            run_id=activity.activity_run_id or "",
            include_input=True,
            include_outcome=True,
            include_heartbeat_details=True,
            include_last_failure=True,
        )
        try:
            found = await client.workflow_service.describe_activity_execution(request, retry=True)
        except RPCError as error:
            if is_gone(error):
                return
            raise
        context = ActivitySerializationContext(
            namespace=client.namespace,
            activity_id=activity.activity_id,
            activity_type=activity.activity_type,
            activity_task_queue=activity.task_queue,
            workflow_id=None,
            workflow_type=None,
            is_local=False,
        )
        await self._read(found, _Holder(f"the activity {activity.activity_id}", False, [context]))

    async def _read_run(self, client: Client, run: WorkflowExecution) -> None:
        handle, contexts = client.get_workflow_handle(run.id, run_id=run.run_id), _Contexts(run)
        try:
            now = await handle.describe()
            is_ours = orphans.is_ours(now) or run.workflow_type.startswith(names.PREFIX)
            name = f"{run.id} on the task queue {run.task_queue}"
            async for event in handle.fetch_history_events(page_size=1000):
                await self._read(event, _Holder(name, is_ours, contexts.of_event(event)))
        except RPCError as error:
            if is_gone(error):
                return  # Temporal's index still has what its retention has removed.
            raise
        # The last heartbeat of an activity is in no event.
        for pending in now.raw_description.pending_activities:
            its = contexts.of_activity(pending.activity_id)
            await self._read(pending, _Holder(name, is_ours, its))
        self.workflows += 1

    async def _read_schedule(self, client: Client, id: str) -> None:
        try:
            schedule = (await client.get_schedule_handle(id).describe()).raw_description
        except RPCError as error:
            if is_gone(error):
                return
            raise
        start = schedule.schedule.action.start_workflow
        context = WorkflowSerializationContext(client.namespace, start.workflow_id)
        await self._read(schedule, _Holder(f"the schedule {id}", False, [context]))

    async def _read(self, message: Message, holder: _Holder) -> None:
        for payload in _payloads(message):
            await self._read_payload(payload, holder)

    async def _read_payload(self, payload: Payload, holder: _Holder) -> None:
        plain = payload if _is_plain(payload) else await self._decode(payload, holder)
        if plain is None:
            if holder.is_ours or payload.external_payloads:
                raise Unavailable(
                    f"no codec that was given decodes {holder.name}, so what it refers to is not "
                    "known; give its workers' codec with --codec"
                )
        elif _is_reference(plain) and _is_segmented(reference := from_json(plain.data)):
            await self._follow_segments(reference, holder)
        elif _is_reference(plain):
            await self._follow(plain.data, holder)
        else:
            for ref in set(_REF.findall(plain.data)):
                await self._follow(base64.urlsafe_b64decode(ref[: len(ref) // 4 * 4]), holder)

    async def _follow(self, reference: bytes, holder: _Holder) -> None:
        text = reference.decode(errors="replace")
        driver, digest = _DRIVER.search(text), DIGEST.search(text)
        if driver is None or digest is None or (driver[1], digest[0]) in self._followed:
            return
        if (content := await self._find(driver[1], digest[0], SET_FOLDER in text, holder)) is None:
            return
        await self._read_stored(Payload.FromString(content), holder)
        self._followed.add((driver[1], digest[0]))

    async def _follow_segments(self, reference: dict[str, Any], holder: _Holder) -> None:
        driver, claim = reference["driverName"].removesuffix(SUFFIX), reference["claimData"]
        recipe, segments = Recipe.of(claim), dict[str, bytes]()
        for digest in recipe.digests:
            # The turns of a conversation are read in a row, and have most segments in common.
            if (segment := self._segments.get(name := f"{driver}/{digest}")) is None:
                content = await self._find(driver, digest, SET_FOLDER in claim, holder)
                if content is None:
                    continue
                self._segments.add(name, segment := zlib.decompress(content))
            segments[digest] = segment
        if len(segments) == len(recipe.digests):
            await self._read_stored(recipe.payload(segments), holder)

    async def _read_stored(self, payload: Payload, holder: _Holder) -> None:
        """Whoever holds a value of ours, what is inside it must be known."""
        await self._read_payload(payload, _Holder(holder.name, True, holder.contexts))

    async def _find(
        self, driver: str, digest: str, is_in_set_folder: bool, holder: _Holder
    ) -> bytes | None:
        """Notes that it is in use. None if it is lost, or is in the store of another fleet."""
        self.digests.add(digest)
        if (store := self._stores.get(driver)) is None:
            raise Unavailable(
                f"{holder.name} has values in a bucket, which may refer to this store; "
                "use the config that has `store.s3`"
            )
        try:
            content = await store.find(digest)
        except Exception as error:
            if not store.is_missing(error):
                raise
            if isinstance(store, Folder) and is_in_set_folder and self._is_default:
                raise Unavailable(
                    f"{holder.name} has values in a folder, which may refer to this store; "
                    "use the config that has `store.folder`"
                ) from None
            return None
        if hashlib.sha256(content).hexdigest() != digest:
            raise Unavailable(f"{digest} in {store} is damaged; restore it, or delete it")
        return content

    async def _decode(self, payload: Payload, holder: _Holder) -> Payload | None:
        for codec in self._codecs:
            bound = []
            if isinstance(codec, WithSerializationContext):
                bound = [codec.with_context(context) for context in holder.contexts]
            for each in (*bound, codec):
                try:
                    [decoded] = await each.decode([payload])
                except Exception:
                    continue
                if decoded.metadata.get("encoding") and _is_plain(decoded):
                    return decoded
        return None


class _Contexts:
    """The contexts in which the payloads of one workflow may have been encoded."""

    def __init__(self, run: WorkflowExecution) -> None:
        self._run = run
        self._own = WorkflowSerializationContext(run.namespace, run.id)
        self._activities: dict[int | str, SerializationContext] = {}
        """By the id of the event that scheduled each, and by its own."""

    def of_activity(self, id: int | str) -> list[SerializationContext]:
        return [self._activities[id], self._own] if id in self._activities else [self._own]

    def of_event(self, event: HistoryEvent) -> list[SerializationContext]:
        details: Any = getattr(event, kind(event), None)
        if event.HasField("activity_task_scheduled_event_attributes"):
            id, name = details.activity_id, details.activity_type.name
            context = self._activity(id, name, details.task_queue.name, is_local=False)
            self._activities[event.event_id] = self._activities[id] = context
        elif getattr(details, "marker_name", None) == "core_local_activity":
            about = json.loads(details.details["data"].payloads[0].data)
            id, name = about["activity_id"], about["activity_type"]
            return [self._activity(id, name, self._run.task_queue, is_local=True), self._own]
        elif parent := getattr(details, "parent_workflow_execution", None):
            # The SDK encodes a child's summary for its parent.
            context = WorkflowSerializationContext(self._run.namespace, parent.workflow_id)
            return [self._own, context]
        elif other := getattr(getattr(details, "workflow_execution", details), "workflow_id", ""):
            return [WorkflowSerializationContext(self._run.namespace, other), self._own]
        return self.of_activity(getattr(details, "scheduled_event_id", event.event_id))

    def _activity(self, id: str, name: str, queue: str, is_local: bool) -> SerializationContext:
        return ActivitySerializationContext(
            namespace=self._run.namespace,
            activity_id=id,
            activity_type=name,
            activity_task_queue=queue,
            workflow_id=self._run.id,
            workflow_type=self._run.workflow_type,
            is_local=is_local,
        )


def _payloads(message: Message) -> Iterator[Payload]:
    if isinstance(message, Payload):
        yield message
        return
    for declared, value in message.ListFields():
        if declared.message_type is None:
            continue
        if declared.message_type.GetOptions().map_entry:
            value = value.values()
        for each in [value] if isinstance(value, Message) else value:
            if isinstance(each, Message):
                yield from _payloads(each)


def _is_reference(payload: Payload) -> bool:
    return payload.metadata.get("messageType", b"").endswith(b".ExternalStorageReference")


def _is_segmented(reference: dict[str, Any]) -> bool:
    driver: str = reference.get("driverName", "")
    return driver.startswith(names.PREFIX) and driver.endswith(SUFFIX)


def _is_plain(payload: Payload) -> bool:
    """A codec may keep the name of the encoding, so JSON must also parse."""
    encoding = payload.metadata.get("encoding")
    if encoding not in (b"json/plain", b"json/protobuf"):
        return encoding in _BINARY
    try:
        from_json(payload.data)
    except ValueError:
        return False
    return True
