"""Small helpers around calls to Temporal. Above all, they turn its errors into ours."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar

from temporalio.api.common.v1 import Payload, WorkflowExecution
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflowservice.v1 import GetWorkflowExecutionHistoryReverseRequest
from temporalio.client import (
    Client,
    WorkflowExecutionDescription,
    WorkflowHandle,
    WorkflowHistoryEventFilterType,
    WorkflowUpdateRPCTimeoutOrCancelledError,
)
from temporalio.converter import WorkflowSerializationContext
from temporalio.exceptions import TemporalError
from temporalio.service import RPCError, RPCStatusCode

from countermand.model import errors, limits, names
from countermand.model.errors import (
    CountermandError,
    Unavailable,
    UnknownRun,
    UsageError,
    clip,
)
from countermand.model.inputs.durations import Duration, seconds
from countermand.settings.temporal_errors import (
    is_encoded,
    is_of_another_branch,
    is_refused,
    is_unconnected,
    is_unknown_namespace,
)
from countermand.settings.temporal_errors import is_gone as is_gone

_TRIES_AT_A_PAGE = 3

T = TypeVar("T")
R = TypeVar("R")


@contextmanager
def translated(client: Client, run: str | None = None) -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        if is_unknown_namespace(error):
            raise UsageError(f"{error.message} Check TEMPORAL_NAMESPACE.") from None
        if is_gone(error) and run is not None:
            raise UnknownRun(
                f"there is no run with the id {run!r} in the namespace {client.namespace!r}; "
                "`countermand ls` lists them"
            ) from None
        if error.status == RPCStatusCode.INVALID_ARGUMENT and not is_of_another_branch(error):
            raise UsageError(f"Temporal refused this: {clip(error.message, 500)}") from None
        address = client.service_client.config.target_host
        raise Unavailable(f"Temporal at {address} failed: {clip(error.message, 500)}") from error
    except WorkflowUpdateRPCTimeoutOrCancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError from error
        raise Unavailable("no worker answered in time; it may still take effect") from error
    except RuntimeError as error:
        if not is_unconnected(error):  # A lazy client connects when it is first used.
            raise
        raise unreachable(client.service_client.config.target_host, error) from None
    except KeyError as error:
        if not is_encoded(error):
            raise
        raise UsageError(f"{error.args[0]}: give the workers' `codec` in the config") from None
    except TemporalError as error:
        if isinstance(error.__cause__, CountermandError):  # The store's, which the SDK wrapped.
            raise error.__cause__ from None
        raise


@asynccontextmanager
async def within(timeout: Duration | None, complaint: str) -> AsyncIterator[None]:
    """A caller's time limit on the block."""
    try:
        limit = asyncio.timeout(None if timeout is None else seconds(timeout))
    except ValueError as error:
        raise UsageError(f"timeout: {error}") from None
    try:
        async with limit:
            yield
    except TimeoutError:
        if limit.expired():
            raise TimeoutError(f"{complaint} within the timeout") from None
        raise


def unreachable(address: str, error: Exception) -> Unavailable:
    cause = "connection refused" if is_refused(error) else clip(errors.describe(error), 200)
    return Unavailable(
        f"cannot reach Temporal at {address} ({cause}); "
        "start one with `countermand dev`, or set TEMPORAL_ADDRESS"
    )


def is_outage(error: BaseException) -> bool:
    return is_unconnected(error) or isinstance(error, Unavailable | RPCError)


async def describe(
    client: Client, id: str, execution: str | None = None
) -> WorkflowExecutionDescription | None:
    """None if there is no such workflow, or can be none because the id is too long."""
    try:
        return await client.get_workflow_handle(id, run_id=execution).describe()
    except RPCError as error:
        if is_gone(error) or (error.status == RPCStatusCode.INVALID_ARGUMENT and _is_long(id)):
            return None
        raise


async def describe_root(
    client: Client, id: str, execution: str | None
) -> WorkflowExecutionDescription | None:
    """The run at the top of this one's tree."""
    run = await describe(client, id, execution)
    is_child = run is not None and run.root_id not in (None, run.id)
    return await describe(client, run.root_id or "") if run and is_child else run


def _is_long(id: str) -> bool:
    return names.fitted(id) != id


async def follow_up_id(client: Client, run: str, execution: str) -> str:
    """The id that a run's follow-up has, or will have. 0.1.0 did not shorten it."""
    long = names.long_follow_up_id(run, execution)
    if _is_long(long) and await describe(client, long):
        return long
    return names.follow_up_id(run, execution)


async def decode(client: Client, workflow_id: str, payload: Payload) -> Any:
    """A value that was sent to this workflow, or that it wrote."""
    context = WorkflowSerializationContext(client.namespace, workflow_id)
    return (await client.data_converter.with_context(context).decode([payload]))[0]


async def in_parallel(
    function: Callable[[T], Awaitable[R]], items: Iterable[T], at_once: int = 16
) -> list[R]:
    """The results, in order. An error ends all the calls."""
    pending, results = enumerate(items), dict[int, R]()

    async def work() -> None:
        for index, item in pending:
            results[index] = await function(item)

    tasks = [asyncio.create_task(work()) for _ in range(at_once)]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    return [results[index] for index in range(len(results))]


async def history_events(run: WorkflowHandle[Any, Any], wait: bool) -> AsyncIterator[HistoryEvent]:
    """The SDK's iterator asks for the same page again after an error."""
    events, refusals = run.fetch_history_events(wait_new_event=wait, page_size=1000), 0
    while True:
        try:
            async for event in events:
                refusals = 0
                yield event
            return
        except RPCError as error:
            if not is_of_another_branch(error) or (refusals := refusals + 1) == _TRIES_AT_A_PAGE:
                raise


async def newest_first(client: Client, run: str, execution: str) -> AsyncIterator[HistoryEvent]:
    """In small pages, for one who wants something near the end of a history."""
    request = GetWorkflowExecutionHistoryReverseRequest(
        namespace=client.namespace,
        execution=WorkflowExecution(workflow_id=run, run_id=execution),
        maximum_page_size=4,
    )
    while True:
        page = await client.workflow_service.get_workflow_execution_history_reverse(
            request, retry=True
        )
        for event in page.history.events:
            yield event
        if not page.next_page_token:
            return
        request.next_page_token = page.next_page_token


async def until_closed(run: WorkflowHandle[Any, Any]) -> None:
    """A handle that names no execution is followed wherever it continues as new."""
    closing = WorkflowHistoryEventFilterType.CLOSE_EVENT
    while True:
        end = await anext(run.fetch_history_events(wait_new_event=True, event_filter_type=closing))
        if run.run_id or not end.HasField("workflow_execution_continued_as_new_event_attributes"):
            return


def check_id(run: object) -> str:
    if (
        not (isinstance(run, str) and run.strip() and run.isprintable())
        or len(run.encode()) > limits.ID_BYTES
    ):
        raise UsageError(
            f"{clip(repr(run), 80)} cannot be an id: use up to {limits.ID_BYTES} bytes of "
            "printable text"
        )
    return run
