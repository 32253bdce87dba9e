"""An undo message goes where its call went, and what it spends is counted."""

from decimal import Decimal

import pytest
from temporalio import activity

from countermand import Reply, Saga, Undo, delegation, send_undo
from countermand.model import names
from countermand.testing import Behaviour, SimulatedACPAgent
from tests.support.fleet import shown
from tests.support.steps import act


@activity.defn
async def take_back(undo: Undo[str, Reply]) -> None:
    await send_undo(undo, "coder", "write:by-activity=undone")


@activity.defn
async def tell(undo: Undo[str, str]) -> None:
    await send_undo(undo, "agent", "release")


@delegation
async def pinned(saga: Saga, host: str) -> None:
    await saga.step(act, "step", undo=tell, host=host)
    await saga.delegate("agent", "book", undo={"release": 1}, host=host)
    await saga.ask("Go on?")


@delegation
async def coding(saga: Saga, folder: str) -> None:
    host = await saga.host()
    await saga.delegate("coder", "say:one", undo={"take back": 1}, cwd=folder, host=host)
    await saga.delegate("coder", "say:two", undo=take_back, cwd=folder, host=host)
    await saga.ask("Go on?")


async def cancelled(run):
    await shown(run, lambda outcome: outcome.questions)
    await run.cancel()
    return await shown(run, lambda outcome: outcome.settled)


@pytest.mark.parametrize("host", ["here", "é" * 200], ids=["short", "shortened"])
async def test_an_undo_message_is_sent_from_the_host_of_its_call(fleet, agent, book, host):
    fleet.config["host"] = host
    outcome = await cancelled(await fleet.start(pinned, host))
    sent = [entry.message for entry in agent.entries("started")]
    assert (outcome.clean, sent) == (True, ["book", '{"data":{"release":1}}', "release"])
    temporal, watch = (await fleet.client()).temporal, names.watch_queue(fleet.queue)
    events = (await temporal.get_workflow_handle(outcome.id).fetch_history()).events
    for event in events:
        scheduled = event.activity_task_scheduled_event_attributes
        if scheduled.activity_type.name == names.FANOUT_UNDO:
            id = f"fanout-undo-{scheduled.activity_id.removesuffix('.undo')}-1"
    events = (await temporal.get_workflow_handle(id).fetch_history()).events
    queues = {event.activity_task_scheduled_event_attributes.task_queue.name for event in events}
    assert queues == {"", names.host_queue(watch, host)}


@pytest.mark.heavy
async def test_an_acp_agent_gets_an_undo_message_in_the_folder_of_its_call(fleet, tmp_path):
    (folder := tmp_path / "tree").mkdir()
    coder = SimulatedACPAgent(tmp_path / "log")
    noting = ["/bin/sh", "-c", f'pwd -P >> {tmp_path}/folders; exec "$@"', "sh"]
    fleet.config["agents"]["coder"] = {"acp": [*noting, *coder.command], "late_output": 0}
    assert (await cancelled(await fleet.start(coding, str(folder)))).clean
    assert (tmp_path / "folders").read_text().split() == [str(folder.resolve())] * 4


async def test_an_undo_run_that_was_left_on_a_hosts_queue_is_replaced(fleet, agent, book):
    fleet.config["host"] = "here"
    run = await fleet.start(pinned, "here")
    await shown(run, lambda outcome: outcome.questions)
    client, execution = await fleet.client(), (await (await fleet.handle(run)).describe()).run_id
    job = {"calls": [{"agent": "agent", "message": {"release": 1}}]}
    queue = names.host_queue(fleet.queue, "here")
    stuck = await client.temporal.start_workflow(
        "fanout", job, id=f"fanout-undo-{execution}.2-1", task_queue=queue
    )
    assert (await cancelled(run)).clean
    assert (await stuck.describe()).close_time and len(agent.entries("started", "release")) == 2


@pytest.mark.parametrize(("usd", "total", "unreported"), [("2", 3, []), (None, 1, ["agent"])])
async def test_what_an_undo_message_spends_is_in_the_outcome(fleet, agent, usd, total, unreported):
    agent.when = {
        "book": Behaviour(chunks=1, usd="1", then="fail"),
        "release": Behaviour(chunks=1, usd=usd),
    }
    await fleet.serve()
    job = {"calls": [{"agent": "agent", "message": "book", "undo": "release"}]}
    run = await fleet.start("fanout", job)
    for outcome in (await run.outcome(), await run.show()):
        assert (outcome.spend.usd, outcome.spend.unreported) == (Decimal(total), unreported)
