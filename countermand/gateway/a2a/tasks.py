"""Finds the runs that a caller may see, one by one or a page at a time."""

import base64
import hashlib
import re
import uuid
from dataclasses import dataclass

from a2a.types import ListTasksRequest, TaskState
from a2a.utils.errors import TaskNotFoundError
from temporalio.client import WorkflowExecution, WorkflowExecutionDescription
from temporalio.service import RPCError, RPCStatusCode

from countermand.client.history.executions import NOT_CONTINUED
from countermand.client.rpc import check_id
from countermand.gateway.a2a.context import RequestContext
from countermand.gateway.a2a.inputs import invalid
from countermand.gateway.callers import Caller
from countermand.gateway.runs import Runs
from countermand.model import names
from countermand.model.errors import UsageError, clip
from countermand.settings import visibility_reads

_PAGE = 50
_DERIVED = re.compile(r"-[0-9a-f]{16}-[0-9a-f]{24}$")
_PASSING = (
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.RESOURCE_EXHAUSTED,
    RPCStatusCode.DEADLINE_EXCEEDED,
)
_RUNNING = "ExecutionStatus = 'Running'"
_STATUSES = {
    TaskState.TASK_STATE_WORKING: _RUNNING,
    TaskState.TASK_STATE_INPUT_REQUIRED: _RUNNING,
    TaskState.TASK_STATE_COMPLETED: "ExecutionStatus = 'Completed'",
    TaskState.TASK_STATE_CANCELED: "ExecutionStatus = 'Canceled'",
    TaskState.TASK_STATE_FAILED: "ExecutionStatus IN ('Failed', 'Terminated', 'TimedOut')",
}


@dataclass
class Page:
    ids: list[str]
    size: int
    total: int = 0
    next_token: str = ""


def digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()


def context_term(context: str) -> str:
    """It goes among a run's labels in the search attribute, and with no `=` is none of them."""
    return f"context:{digest(context)[:16]}"


def check_chosen(id: str, field: str) -> str:
    """An id of the caller's choice must not take one that a child or another caller will need."""
    try:
        check_id(id)
    except UsageError as error:
        raise invalid(field, str(error)) from None
    if "/" in id or id.startswith((names.PREFIX, "fanout-undo-")) or _DERIVED.search(id):
        raise invalid(field, "ids with a '/', or shaped like Countermand's own, cannot be chosen")
    return id


class Tasks:
    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._client = runs.client

    def new_id(self, name: str, caller: Caller, context: str, message: str | None = None) -> str:
        """The same for the same caller, context and message. It begins with the context's mark."""
        unique = digest(caller.principal, context, message or uuid.uuid4().hex)
        return self._prefix(name, context) + unique[:24]

    async def describe(self, id: str) -> WorkflowExecutionDescription | None:
        try:
            return await self._runs.describe(id)
        except UsageError:
            return None

    async def find(self, exchange: RequestContext, id: str) -> WorkflowExecutionDescription:
        """Raises in the same words whether the task is another's or nobody's."""
        run = await self.describe(id)
        if run is None or not await self.is_visible(exchange, run):
            raise TaskNotFoundError(f"there is no task {clip(id, 200)!r} of yours at this agent")
        return run

    async def is_visible(self, exchange: RequestContext, run: WorkflowExecution) -> bool:
        """An id that was cancelled before its start is nobody's, so only an admin sees it."""
        types = [exchange.delegation.name, *[names.WITHDRAWN] * exchange.caller.is_admin]
        return await self._runs.is_visible(exchange.caller, run, types)

    async def page(self, exchange: RequestContext, request: ListTasksRequest) -> Page:
        size = request.page_size if request.HasField("page_size") else _PAGE
        if not 1 <= size <= 100:
            raise invalid("pageSize", "give 1 to 100")
        if request.status and request.status not in _STATUSES:
            return Page([], size)
        temporal = self._client.temporal
        query, exact = await self._query(exchange, request)
        bad_token = invalid("pageToken", "give the nextPageToken of an earlier page")
        try:
            token = base64.b64decode(request.page_token, b"-_", validate=True)
            listing = temporal.list_workflows(query, page_size=size, next_page_token=token or None)
            page = await visibility_reads.next_page(listing)
        except ValueError:
            raise bad_token from None
        except RPCError as error:
            if request.page_token and error.status not in _PASSING:
                raise bad_token from None
            raise

        async def is_wanted(run: WorkflowExecution) -> bool:
            if not await self.is_visible(exchange, run):
                return False
            origin = await run.memo_value(names.A2A_ORIGIN, {}) if request.context_id else {}
            return request.context_id in ("", origin.get("context_id"))

        ids = [run.id for run in page if await is_wanted(run)]
        if exact:
            total = await visibility_reads.count(temporal, query)
        else:
            runs = visibility_reads.workflows(temporal, query)
            total = sum([await is_wanted(run) async for run in runs])
        # Temporal gives a token with any full page, even the last.
        whole = not token and total <= len(ids)
        more = b"" if whole else listing.next_page_token or b""
        return Page(ids, size, total, base64.urlsafe_b64encode(more).decode())

    async def _query(self, exchange: RequestContext, request: ListTasksRequest) -> tuple[str, bool]:
        """The search, and whether all that it finds is the caller's to see."""
        searchable = await self._client.searchable()
        terms = [
            _matching("WorkflowType =", exchange.delegation.name),
            _matching("TaskQueue =", self._client.task_queue),
            "ParentWorkflowId IS NULL",
            NOT_CONTINUED,
        ]
        if request.context_id:
            derived = _matching(
                "WorkflowId STARTS_WITH", self._prefix(exchange.delegation.name, request.context_id)
            )
            chosen = f"{names.LABELS} = '{context_term(request.context_id)}'"
            can_ask = derived and await self._client.searchable(labels=True)
            terms.append(f"({derived} OR {chosen})" if can_ask else None)
        if request.status:
            terms.append(_STATUSES[request.status])
        if request.HasField("status_timestamp_after"):
            since = f">= '{request.status_timestamp_after.ToJsonString()}'"
            times = [f"StartTime {since}", f"(ExecutionStatus != 'Running' AND CloseTime {since})"]
            times += [f"{names.CANCELING_SINCE} {since}"] if searchable else []
            terms.append(f"({' OR '.join(times)})")
        query, exact = " AND ".join(filter(None, terms)), None not in terms
        wanted = _by_attributes(exchange, request)
        if not searchable or not any(wanted):
            return query, exact and exchange.caller.is_admin
        narrowing = " AND ".join(filter(None, wanted))
        # A run that began before the attributes were registered has none of them.
        without = f"{names.STATE} IS NULL"
        if await visibility_reads.count(self._client.temporal, f"{query} AND {without}"):
            return f"{query} AND (({narrowing}) OR {without})", False
        return f"{query} AND {narrowing}", exact and None not in wanted

    def _prefix(self, name: str, context: str) -> str:
        return f"{name}-{digest(self._client.task_queue, name, context)[:16]}-"


def _by_attributes(exchange: RequestContext, request: ListTasksRequest) -> list[str | None]:
    """The terms of a search that need our search attributes."""
    terms: list[str | None] = []
    if _STATUSES.get(request.status) == _RUNNING:
        asking = request.status == TaskState.TASK_STATE_INPUT_REQUIRED
        terms.append(f"{names.STATE} {'=' if asking else '!='} 'input-required'")
    if not exchange.caller.is_admin:
        who = exchange.caller.principal
        terms.append(
            _matching(f"{names.PRINCIPAL} =", who) if who else f"{names.PRINCIPAL} IS NULL"
        )
    return terms


def _matching(comparison: str, text: str) -> str | None:
    """None if it cannot be asked: Temporal's SQL stores escape these characters a second time."""
    if "\\" in text or '"' in text:
        return None
    return f'{comparison} "{text}"'
