"""Where a production Temporal is stricter than the dev server."""

import asyncio
import contextlib
from datetime import timedelta

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import HistoryEventFilterType
from temporalio.api.workflowservice.v1 import GetWorkflowExecutionHistoryRequest
from temporalio.service import RPCError, RPCStatusCode

from countermand import Saga, delegation
from countermand.model import limits
from countermand.ops.doctor import add_command, run_checks
from countermand.saga.visibility import CLEAN, STATE
from countermand.testing import local_temporal
from tests.gateway.harness import Site, client
from tests.support.fleet import Fleet, eventually, shown
from tests.support.server import arguments


@contextlib.asynccontextmanager
async def fleet_on(tmp_path, *settings, **options):
    async with (
        local_temporal(ui_port=None, arguments=arguments(*settings), **options) as temporal,
        Fleet(temporal, tmp_path, {}) as fleet,
    ):
        yield fleet


async def failed_checks(fleet):
    checks = await run_checks((await fleet.client()).config, fleet.client, [])
    return {check.name: check.detail for check in checks if not check.ok}


@pytest.mark.heavy
async def test_on_a_first_boot_runs_are_listed_before_and_after_the_attributes_count(tmp_path):
    cached = "system.forceSearchAttributesCacheRefreshOnRead=false"
    async with (
        fleet_on(tmp_path, cached, searchable=False) as fleet,
        client() as http,
        contextlib.AsyncExitStack() as stack,
    ):
        site = Site(fleet, http, stack)
        await site.open(worker=False)
        caller, ours = site.caller("echo"), await fleet.client()
        await caller.send("one", wait=False)
        assert "search attributes" in await failed_checks(fleet)
        await fleet.serve("tests.gateway.delegations")
        await caller.lists(1)
        await eventually(ours.searchable, timeout=120)
        await caller.send("two")
        await caller.lists(2)


@delegation
async def curious(saga: Saga) -> None:
    while True:
        await saga.ask("And then?")


@delegation
async def wide(saga: Saga) -> None:
    await saga.gather(*(saga.delegate(curious) for _ in range(30)))


@pytest.mark.heavy
@pytest.mark.rare
async def test_watchers_of_a_wide_tree_leave_long_polls_for_others(tmp_path):
    # Each watcher holds 17, and 4 more for a moment as it reads. One for each child would be 62.
    async with fleet_on(tmp_path, "frontend.namespaceCount=50") as fleet:
        await fleet.serve(wide, curious)
        run, temporal = await fleet.start(wide), (await fleet.client()).temporal
        seen = [[], []]

        async def watch(events):
            async for event in run.events():
                events.append(event.type)

        watchers = asyncio.gather(*map(watch, seen))
        await eventually(lambda: all(events.count("question") == 30 for events in seen))
        request = GetWorkflowExecutionHistoryRequest(
            namespace=temporal.namespace,
            execution=WorkflowExecution(workflow_id=run.id),
            wait_new_event=True,
            history_event_filter_type=HistoryEventFilterType.HISTORY_EVENT_FILTER_TYPE_CLOSE_EVENT,
        )
        try:
            await temporal.workflow_service.get_workflow_execution_history(
                request, timeout=timedelta(seconds=3)
            )
        except RPCError as error:
            assert error.status != RPCStatusCode.RESOURCE_EXHAUSTED
        await run.cancel()
        await watchers
        assert [events[-1] for events in seen] == ["outcome"] * 2


async def test_a_run_winds_down_before_temporal_would_refuse_its_answers(fleet, monkeypatch):
    monkeypatch.setattr(limits, "UPDATES", 2)
    run = await fleet.start(curious)
    for _ in range(2):
        await shown(run, lambda outcome: outcome.questions)
        await run.answer("more")
    outcome = await run.outcome()
    assert outcome.clean and outcome.reason.code == "limit-exceeded"


@pytest.mark.heavy
async def test_doctor_does_not_count_a_worker_that_has_just_stopped(fleet):
    async def passes():
        return not await failed_checks(fleet)

    async with fleet.serving(curious):
        await eventually(passes)
    assert "no worker" in (await failed_checks(fleet))[f"activities on {fleet.queue}.control"]


def test_on_temporal_cloud_the_attributes_are_added_with_tcld():
    assert add_command("shop.a1b2c.tmprl.cloud:7233", "shop.a1b2c", [STATE, CLEAN]) == (
        "tcld namespace search-attributes add --namespace shop.a1b2c "
        "--search-attribute CountermandState=Keyword --search-attribute CountermandClean=Bool"
    )
