"""Reads a run's journal before its code is replayed, in a worker and in a Replayer."""

import contextlib
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable

from temporalio.api.common.v1 import Payload
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import WorkflowHistory
from temporalio.converter import DataConverter, WorkflowSerializationContext
from temporalio.worker import Replayer, Worker

from countermand.model import journal, names
from countermand.model.journal import Write
from countermand.model.ledger import Page
from countermand.saga import replays
from countermand.settings.converter import store_failure
from countermand.worker import _sdk, late_replays


def around_replays(worker: Worker) -> contextlib.AbstractAsyncContextManager[None]:
    config = worker.config(active_config=True)
    client = config["client"]
    delegations = {each.name for w in config["workflows"] if (each := vars(w).get("delegation"))}

    runs: dict[str, str] = {}
    """By execution, the id of each delegation that is in the worker's cache."""
    read_through: dict[str, int] = {}
    """And how many events of its history have been read."""

    def forget(execution: str) -> None:
        runs.pop(execution, None)
        read_through.pop(execution, None)

    async def with_journal(act: _sdk.Activation, proceed: Callable[[], Awaitable[None]]) -> None:
        if act.workflow_type in delegations:
            runs[act.execution] = act.workflow_id
        if act.is_eviction:
            forget(act.execution)
        # A cached run is replayed too, where another worker has taken it further.
        is_replay = act.execution in runs and act.is_replay
        if not is_replay or act.history_length <= read_through.get(act.execution, -1):
            return await proceed()
        run = client.get_workflow_handle(runs[act.execution], run_id=act.execution)

        async def events() -> AsyncIterator[HistoryEvent]:
            async for event in run.fetch_history_events(page_size=1000):
                read_through[act.execution] = event.event_id
                yield event

        writes = await _read(events(), client.data_converter, client.namespace, run.id)
        with replays.offering(act.execution, writes):
            return await proceed()

    _sdk.around_activations(worker, with_journal)
    return late_replays.keeping(worker, delegations, forget)


async def with_journals(
    replayer: Replayer, histories: AsyncIterator[WorkflowHistory], stack: contextlib.ExitStack
) -> AsyncIterator[WorkflowHistory]:
    """A Replayer takes the next history only when it has finished with the last."""
    config = replayer.config(active_config=True)
    async for history in histories:
        stack.close()
        events = _in_turn(history.events)
        writes = await _read(
            events, config["data_converter"], config["namespace"], history.workflow_id
        )
        stack.enter_context(replays.offering(history.run_id, writes))
        yield history


async def _in_turn(events: Iterable[HistoryEvent]) -> AsyncIterator[HistoryEvent]:
    for event in events:
        yield event


async def _read(
    events: AsyncIterable[HistoryEvent], converter: DataConverter, namespace: str, run: str
) -> replays.Journal:
    converter = converter.with_context(WorkflowSerializationContext(namespace, run))
    writes: list[Write] = []
    open_end: Page | None = None
    try:
        async for event in events:
            memo = event.workflow_properties_modified_event_attributes.upserted_memo.fields
            if names.ABRIDGED in memo:
                writes[-1].is_abridged = True
            if names.JOURNAL not in memo or names.ABRIDGED in memo:
                open_end = None
                continue
            page = journal.read(*await converter.decode([memo[names.JOURNAL]]))
            if open_end is not None and journal.goes_on(open_end, page):
                writes[-1] = Write([*writes[-1].pages, page], is_large=True)
            else:
                writes.append(Write([page], journal.is_large(page)))
            open_end = page if len(memo) == 1 else None
            if names.VALUES in memo:
                await _put_back(page, memo[names.VALUES], converter)
    except Exception as error:
        return store_failure(error) or error
    return writes


async def _put_back(page: Page, values: Payload, converter: DataConverter) -> None:
    try:
        journal.put_back(page, journal.read(*await converter.decode([values])))
    except Exception as error:
        # No undo depends on output, and a result comes from its activity's own event.
        if not store_failure(error) or any("input" in each for each in page.apart.values()):
            raise
