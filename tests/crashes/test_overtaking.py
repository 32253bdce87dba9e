"""A root's word to a deep agent can overtake the cancel that comes down level by level."""

from countermand import Saga, delegation
from countermand.model import names
from countermand.testing import Behaviour
from tests.support.fleet import eventually
from tests.support.steps import act, ask, recall


@delegation
async def relay(saga: Saga, levels: int) -> None:
    if levels:
        await saga.delegate(relay, levels - 1, adopt=True)
        return
    await ask(saga, "draft", undo=recall)
    await saga.commit()
    await saga.step(act, "publish", irreversible=True)


async def test_a_task_that_a_cancel_cut_short_is_not_acted_on_as_a_success(fleet, agent, book):
    agent.behaviour = Behaviour(then="run", on_cancel="complete")
    run = await fleet.start(relay, 8)
    handle = await fleet.handle(run)

    async def root_knows_the_task():
        events = (await handle.fetch_history()).events
        signals = [e.workflow_execution_signaled_event_attributes.signal_name for e in events]
        return names.TIPS in signals

    await eventually(root_knows_the_task)
    await run.cancel()
    outcome = await run.outcome()
    assert (outcome.state, outcome.clean) == ("canceled", True)
    assert book.log == ["-draft"]
