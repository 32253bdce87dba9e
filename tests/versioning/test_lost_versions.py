"""A run that is pinned to a version whose workers are gone is stranded, and can be rescued."""

import asyncio

import pytest
from google.protobuf.field_mask_pb2 import FieldMask
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflow.v1 import WorkflowExecutionOptions
from temporalio.api.workflowservice.v1 import UpdateWorkflowExecutionOptionsRequest
from temporalio.common import PinnedVersioningOverride

from countermand import UsageError
from countermand.client import versions
from countermand.model import names
from tests.support.fleet import eventually, shown
from tests.versioning.test_deploys import asking, checks, until_none_is_pinned

pytestmark = [pytest.mark.heavy, pytest.mark.rare]


def forget(gone, monkeypatch):
    workers = versions.Routing.workers

    def without_waiting(self, version, *more):
        """Temporal goes on listing a worker that has stopped, and we believe it for 75 s."""
        return [] if version == gone else workers(self, version, *more)

    monkeypatch.setattr(versions.Routing, "workers", without_waiting)


async def pin(client, id, version):
    override = PinnedVersioningOverride(version)._to_proto()
    await client.temporal.workflow_service.update_workflow_execution_options(
        UpdateWorkflowExecutionOptionsRequest(
            namespace=client.temporal.namespace,
            workflow_execution=WorkflowExecution(workflow_id=id),
            workflow_execution_options=WorkflowExecutionOptions(versioning_override=override),
            update_mask=FieldMask(paths=["versioning_override"]),
        )
    )


@pytest.fixture
async def lost(fleet, deployment, agent, monkeypatch, request):
    """A run of v1, whose child has a task at work. v2 is current, and v1 has stopped."""
    door = getattr(request.node, "callspec", None) and request.node.callspec.params["door"]
    fleet.config["sweep_every"] = int(door == "temporal")  # Only then must a worker find it.
    client = await fleet.client()
    await deployment.deploy("v1")
    run = await asking(client, "trip", "a")
    await run.answer("yes")
    await shown(run, lambda outcome: outcome.artifacts)
    await deployment.deploy("v2")
    with pytest.raises(UsageError, match="is not stranded"):
        await run.wind_down()
    await deployment.stop("v1")
    forget(deployment.version("v1"), monkeypatch)
    return run


async def test_resume_takes_it_to_the_current_version(fleet, deployment, lost, agent, book):
    outcome = await lost.show()
    assert lost.id in outcome.stranded
    assert f"pinned to the version {deployment.name}:v1, which has no worker" in outcome.warnings[0]
    assert not (await checks(await fleet.client()))["open runs"].ok
    resumed = await lost.resume()
    assert not agent.working
    await book.reached("+a.check v2")
    await resumed.cancel()
    assert (await resumed.outcome()).clean
    undone = [line for line in book.log if line[0] == "-"]
    assert {"-a v2", "-a.seat v2", "-a.file v2"} <= set(undone)
    assert sorted(line[1:-3] for line in undone) == sorted(
        line[1:-3] for line in book.log if line[0] == "+"
    )


@pytest.mark.parametrize("door", ["client", "temporal", None])
async def test_a_cancel_stops_its_agents_and_wind_down_runs_its_undos(
    fleet, lost, agent, book, door
):
    if door is not None:
        await (lost if door == "client" else await fleet.handle(lost)).cancel()
        await eventually(lambda: not agent.working)
    outcome = await lost.show()
    assert not outcome.clean and not outcome.settled and len(book.log) == 3
    await lost.wind_down()
    await shown(lost, lambda outcome: outcome.clean)
    assert book.log[3:] == ["-a.file v2", "-a.seat v2", "-a v2"] and not agent.working


async def test_it_goes_on_when_a_worker_of_its_version_is_back(
    deployment, lost, agent, book, monkeypatch
):
    await lost.cancel()
    await eventually(lambda: not agent.working)
    monkeypatch.undo()
    await deployment.start("v1")
    assert (await lost.outcome()).clean
    assert book.log[3:] == ["-a.file v1", "-a.seat v1", "-a v1"]


async def test_the_follow_up_of_a_run_that_was_moved_by_hand_is_not_pinned(fleet, deployment, book):
    client = await fleet.client()
    await deployment.deploy("v1")
    run = await asking(client, "errand", "a")
    await deployment.deploy("v2")
    await pin(client, run.id, deployment.version("v1"))
    book.failing.add("-a v1")
    await run.cancel()
    assert not (await run.outcome()).clean and "-a v1" in book.begun
    assert (await run.retry()).clean and book.log == ["+a v1", "-a v2"]
    await until_none_is_pinned(client, deployment.version("v1"))


async def test_a_follow_up_does_not_stay_with_a_version_that_has_no_worker(
    fleet, deployment, book, monkeypatch
):
    fleet.config["sweep_every"] = 1
    client = await fleet.client()
    await deployment.deploy("v1")
    run = await asking(client, "trip", "a")
    book.failing.add("-a v1")
    await run.cancel()
    await run.outcome()
    assert not (await run.retry()).clean
    execution = (await (await fleet.handle(run)).describe()).run_id
    await pin(client, names.follow_up_id(run.id, execution), deployment.version("v1"))
    await deployment.deploy("v2")
    assert not (await run.retry()).clean and "-a v2" not in book.begun
    await deployment.stop("v1")
    forget(deployment.version("v1"), monkeypatch)
    async with asyncio.timeout(60):
        assert (await run.retry()).clean and book.log == ["+a v1", "-a v2"]
