"""A2A's operations, on runs."""

import asyncio
import base64
import contextlib
import time
from collections.abc import AsyncGenerator, Iterator
from datetime import UTC
from typing import Any, TypeVar

from a2a import types
from a2a.server.context import ServerCallContext
from a2a.server.events import Event
from a2a.server.request_handlers.request_handler import RequestHandler
from a2a.utils import errors
from a2a.utils.proto_utils import validate_proto_required_fields
from google.protobuf.json_format import ParseDict
from google.protobuf.message import Message

from countermand.agents.a2a.wire import Json
from countermand.client import a2a_task
from countermand.client.a2a_task import TaskView
from countermand.client.client import Client
from countermand.client.history import executions, memos
from countermand.gateway.a2a import inputs, webhooks
from countermand.gateway.a2a.context import RequestContext
from countermand.gateway.a2a.sends import Sends
from countermand.gateway.a2a.streams import Stream
from countermand.gateway.a2a.tasks import Tasks, check_chosen
from countermand.gateway.callers import masked
from countermand.gateway.runs import Runs
from countermand.model import names
from countermand.model.errors import UnknownRun, UsageError
from countermand.model.messages import CancelRequest
from countermand.model.values import Part, Reason
from countermand.settings.gateway import Scope

Proto = TypeVar("Proto", bound=Message)

_READS_AT_ONCE = 8
_AFTER_OUTAGE = (
    ", so the request may or may not have taken effect; "
    "repeat it with the same contextId and messageId"
)


class Handler(RequestHandler):
    def __init__(self, client: Client) -> None:
        self._client = client
        self._runs = Runs(client, "a2a")
        self._tasks = Tasks(self._runs)
        self._webhooks = webhooks.Webhooks(client)
        self._sends = Sends(client, self._tasks, self._webhooks)

    async def on_message_send(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> types.Task:
        with _serving(params, context, "agents:run") as exchange:
            history = _wants_history(params.configuration)
            blocking = not params.configuration.return_immediately
            if blocking:
                exchange.hold()
            taken = await self._sends.take(params, exchange)
            view = taken.fresh or await a2a_task.read(self._client, taken.run.id)
            if blocking:
                exchange.end_on_disconnect()
            while blocking and not view.resting:
                await a2a_task.at_rest(self._client, taken.run.id)
                view = await a2a_task.read(self._client, taken.run.id)
            return await self._task(view, exchange, history)

    async def on_message_send_stream(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event, None]:
        with _serving(params, context, "agents:run") as exchange:
            history, since = _wants_history(params.configuration), time.time()
            exchange.hold()
            taken = await self._sends.take(params, exchange)
            view = taken.fresh or await a2a_task.read(self._client, taken.run.id)
            yield await self._task(view, exchange, history)
            stream = Stream(self._client, view, 0 if taken.fresh else since)
            async with contextlib.aclosing(stream.updates(through_questions=False)) as updates:
                async for update in updates:
                    yield _event(update, exchange)

    async def on_subscribe_to_task(
        self, params: types.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event, None]:
        with _serving(params, context, "agents:read") as exchange:
            exchange.hold()
            since = time.time()
            run = await self._tasks.find(exchange, params.id)
            if run.close_time is not None:
                raise errors.UnsupportedOperationError("the task has ended; get it instead")
            view = await a2a_task.read(self._client, run.id)
            yield await self._task(view, exchange, history=True)
            stream = Stream(self._client, view, since)
            async with contextlib.aclosing(stream.updates(through_questions=True)) as updates:
                async for update in updates:
                    yield _event(update, exchange)

    async def on_get_task(
        self, params: types.GetTaskRequest, context: ServerCallContext
    ) -> types.Task:
        with _serving(params, context, "agents:read") as exchange:
            history = _wants_history(params)
            run = await self._tasks.find(exchange, params.id)
            return await self._task(await a2a_task.read(self._client, run.id), exchange, history)

    async def on_list_tasks(
        self, params: types.ListTasksRequest, context: ServerCallContext
    ) -> types.ListTasksResponse:
        with _serving(params, context, "agents:read") as exchange:
            history, turn = _wants_history(params), asyncio.Semaphore(_READS_AT_ONCE)

            async def read(id: str) -> types.Task | None:
                async with turn:
                    if await self._tasks.describe(id) is None:
                        return None  # Temporal's index still has what its retention has removed.
                    view = await a2a_task.read(self._client, id, params.include_artifacts)
                    if view.time < params.status_timestamp_after.ToDatetime(UTC):
                        return None  # Temporal's index gives the start of its latest execution.
                    return await self._task(view, exchange, history)

            page = await self._tasks.page(exchange, params)
            found = filter(None, await asyncio.gather(*map(read, page.ids)))
            return types.ListTasksResponse(
                tasks=[task for task in found if params.status in (0, task.status.state)],
                next_page_token=page.next_token,
                page_size=page.size,
                total_size=page.total,
            )

    async def on_cancel_task(
        self, params: types.CancelTaskRequest, context: ServerCallContext
    ) -> types.Task:
        with _serving(params, context, "agents:run") as exchange:
            before_start = exchange.ours("before_start") is True
            if before_start:
                exchange.caller.need("agents:admin")
            if before_start and await self._tasks.describe(params.id) is None:
                check_chosen(params.id, "id")
            else:
                await self._tasks.find(exchange, params.id)
            # Metadata that makes no sense must not cost the cancel.
            given = exchange.ours("reason")
            asked = CancelRequest.read({"code": given} if isinstance(given, str) else given)
            keep = inputs.keep(exchange)
            try:
                receipt = await self._runs.cancel(
                    self._client.run(params.id),
                    Reason(code=asked.code, by=exchange.caller.by(asked.by), note=asked.note),
                    keep=keep,
                    before_start=before_start,
                    stop_by=inputs.moment(exchange.ours("stop_by")),
                )
            except UsageError as error:
                if keep and type(error) is UsageError:
                    raise inputs.invalid(inputs.KEEP, str(error)) from None
                raise
            view = await a2a_task.read(self._client, params.id)
            if receipt.answer == "too-late":
                where = view.state if view.outcome.settled else "passed its point of no return"
                raise errors.TaskNotCancelableError(f"too late: the task has {where}")
            return await self._task(view, exchange, history=False)

    async def on_create_task_push_notification_config(
        self, params: types.TaskPushNotificationConfig, context: ServerCallContext
    ) -> types.TaskPushNotificationConfig:
        with _serving(params, context, "agents:run") as exchange:
            self._webhooks.check_offered()
            run = await self._tasks.find(exchange, params.task_id)
            target = self._webhooks.target(params, exchange.old)
            await self._webhooks.put(run, target)
            params.id = target.id
            return params

    async def on_get_task_push_notification_config(
        self, params: types.GetTaskPushNotificationConfigRequest, context: ServerCallContext
    ) -> types.TaskPushNotificationConfig:
        with _serving(params, context, "agents:read") as exchange:
            for config in await self._configs(exchange, params.task_id):
                if config.id == params.id:
                    return config
            raise errors.TaskNotFoundError("the task has no webhook with this id")

    async def on_list_task_push_notification_configs(
        self, params: types.ListTaskPushNotificationConfigsRequest, context: ServerCallContext
    ) -> types.ListTaskPushNotificationConfigsResponse:
        with _serving(params, context, "agents:read") as exchange:
            configs = await self._configs(exchange, params.task_id)
            return types.ListTaskPushNotificationConfigsResponse(configs=configs)

    async def on_delete_task_push_notification_config(
        self, params: types.DeleteTaskPushNotificationConfigRequest, context: ServerCallContext
    ) -> None:
        with _serving(params, context, "agents:run") as exchange:
            self._webhooks.check_offered()
            await self._webhooks.delete(await self._tasks.find(exchange, params.task_id), params.id)

    async def on_get_extended_agent_card(
        self, params: types.GetExtendedAgentCardRequest, context: ServerCallContext
    ) -> types.AgentCard:
        raise errors.UnsupportedOperationError("there is no extended card; read the public one")

    async def _configs(
        self, exchange: RequestContext, id: str
    ) -> list[types.TaskPushNotificationConfig]:
        self._webhooks.check_offered()
        targets = await self._webhooks.all(await self._tasks.find(exchange, id))
        return [webhooks.shown(id, target) for target in targets]

    async def _task(self, view: TaskView, exchange: RequestContext, history: bool) -> types.Task:
        task = view.task()
        first = None if view.outcome.resumed_from else view.origin.message_id
        if history and first and (parts := await self._first_message(view)):
            task["history"] = [view.message(first, "user", parts)]
        return _proto(task, types.Task(), exchange)

    async def _first_message(self, view: TaskView) -> list[Part] | None:
        """None if it was large, and the run's first history is past retention."""
        temporal = self._client.temporal
        run = await temporal.get_workflow_handle(view.outcome.id).describe()
        given = view.origin.input or await executions.first_input(temporal, run)
        if not given:
            return None
        return inputs.as_sent(given[0], await memos.given(temporal, run, names.A2A_PARTS))


@contextlib.contextmanager
def _serving(params: Message, context: ServerCallContext, scope: Scope) -> Iterator[RequestContext]:
    """The SDK would show a caller the text of any exception, and answer every one with a 200."""
    exchange: RequestContext = context.state["exchange"]
    try:
        exchange.caller.need(scope)
        _check_required(params)
        yield exchange
    except errors.A2AError:
        raise
    except UnknownRun:
        raise errors.TaskNotFoundError from None
    except Exception as error:
        exchange.refusal = masked(error, _AFTER_OUTAGE)
        raise errors.InternalError(str(exchange.refusal)) from None


def _check_required(params: Message) -> None:
    try:
        validate_proto_required_fields(params)
    except errors.InvalidParamsError as error:
        first, *rest = (error.data or {})["errors"][0]["field"].split("_")
        name = first + "".join(word[0].upper() + word[1:] for word in rest)
        raise inputs.invalid(name, "this field is missing, empty or unknown") from None


def _wants_history(request: Any) -> bool:
    if request.history_length < 0:
        raise inputs.invalid("historyLength", "it cannot be negative")
    return bool(request.history_length or not request.HasField("history_length"))


def _event(update: Json, exchange: RequestContext) -> Event:
    if "artifact" in update:
        return _proto(update, types.TaskArtifactUpdateEvent(), exchange)
    return _proto(update, types.TaskStatusUpdateEvent(), exchange)


def _proto(document: Json, message: Proto, exchange: RequestContext) -> Proto:
    def guarded(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(guarded, value)]
        if not isinstance(value, dict):
            return value
        if exchange.old and not isinstance(value.get("data", {}), dict):
            # A 0.3 data part holds only an object. This is how a2a-sdk wraps anything else.
            wrapped = {"data": {"value": value["data"]}, "metadata": {"data_part_compat": True}}
            value = value | wrapped
        # An agent's file need not be base64 at all, and one such must not spoil its task.
        if "raw" in value:
            return _file(value)
        return {
            key: exchange.keep(inner) if key in ("data", "metadata") else guarded(inner)
            for key, inner in value.items()
        }

    return ParseDict(guarded(document), message)


def _file(part: Json) -> Json:
    try:
        base64.urlsafe_b64decode(part["raw"] + "=" * (-len(part["raw"]) % 4))
    except ValueError:
        return {("text" if key == "raw" else key): value for key, value in part.items()}
    return part
