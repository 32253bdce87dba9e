"""Gets reports for an execution that has closed to whoever answers for it now.

That is the execution that it continued as or was reset to, or else its follow-up.
"""

from temporalio.client import Client
from temporalio.service import RPCError

from countermand.client.history.executions import successor_of
from countermand.client.history.reader import History
from countermand.client.repairs import orders, orphans
from countermand.client.rpc import describe, follow_up_id, is_gone
from countermand.model import names
from countermand.model.calls import ENDED, Report
from countermand.model.ledger import Ledger
from countermand.model.messages import Execution
from countermand.saga import priorities


async def deliver(client: Client, run: Execution, reports: list[Report]) -> bool:
    """False if they must wait: it was reset, and has yet to take over what that cut off."""
    execution = run.execution
    while (found := await describe(client, run.run, execution)) is not None:
        if found.close_time is None:
            history = await History(client, run.run, execution).read()
            if history.is_cut_off:
                return False
            news = [each for r in reports if (each := _for_successor(history.ledger, r))]
            if await signal(client, run.run, execution, news):
                return True
        elif successor := await successor_of(client, found):
            execution = successor
        elif orphans.is_orphan(found) and found.workflow_type != names.FOLLOW_UP:
            orphan = Execution(run=run.run, execution=execution)
            first = (names.REPORTS, [report.plain() for report in reports])
            await orders.follow_up(client, orphan, found.task_queue, signal=first)
            return True
        else:
            break
    # With no follow-up open, the run is clean, and its Outcome is final.
    await signal(client, await follow_up_id(client, run.run, execution), None, reports)
    return True


async def send_by_courier(client: Client, run: Execution, reports: list[Report]) -> None:
    """Leave them with a workflow that delivers them in order, and outlasts this worker."""
    if (found := await describe(client, run.run, run.execution)) is not None:
        await client.start_workflow(
            names.COURIER,
            run.plain(),
            id=f"{names.COURIER}/{run.execution}",
            task_queue=names.control_queue(found.task_queue),
            start_signal=names.REPORTS,
            start_signal_args=[[report.plain() for report in reports]],
            priority=priorities.like(found),
        )


async def signal(client: Client, id: str, execution: str | None, reports: list[Report]) -> bool:
    """False if that workflow is not open."""
    handle = client.get_workflow_handle(id, run_id=execution)
    try:
        await handle.signal(names.REPORTS, [report.plain() for report in reports])
    except RPCError as error:
        if is_gone(error):
            return False
        raise
    return True


def _for_successor(ledger: Ledger, report: Report) -> Report | None:
    """Work that the successor still wants is in other hands, so only lasting facts count."""
    entry = ledger.entries.get(report.key)
    if entry is None or not entry.live or entry.reason is not None:
        return report
    if report.attempt is not None:
        return None  # The step runs again, and its attempts have the same numbers.
    has_ended = report.state in ENDED
    return report if has_ended else report.model_copy(update={"state": None, "fault": None})
