"""Reads a conversation's turns: the latest copy of them, the runs since, and those that changed."""

from temporalio.client import Client, WorkflowExecutionDescription
from temporalio.converter import ActivitySerializationContext
from temporalio.service import RPCError

from countermand.addons.conversations import queues
from countermand.addons.conversations.rules import Earlier, Queue, Turn
from countermand.client import rpc
from countermand.client.history import executions, outcomes
from countermand.client.history.tree import RunTree, read_run
from countermand.client.repairs import decisions
from countermand.model import names
from countermand.model.conversation import messages, record
from countermand.model.errors import Lost
from countermand.model.messages import Execution
from countermand.model.outcome import is_clean
from countermand.settings.converter import store_failure


async def read(client: Client, queue: Queue, *, at_rest: bool = False) -> Earlier:
    """With `at_rest`, an undo that is under way is waited for."""
    waiting = await queues.members(client, queue, [each.run for each in queue.waiting])
    since = [Execution(run=each.id, execution=each.raw_info.first_run_id) for each in waiting]
    turns: dict[str, Turn] = {}
    for each in reversed([*queue.past, *since]):
        run = await _describe(client, each)
        if run is None or run.workflow_type != names.REWIND:
            turns[each.execution] = Turn(**dict(each), may_change=True)
        if run is not None and names.HAS_EARLIER in run.raw_info.memo.fields:
            turns |= {turn.execution: turn for turn in reversed((await copy_in(client, run)).turns)}
            break
    changed = {*queue.changed, *queue.changed_before}

    async def current(turn: Turn) -> Turn:
        is_stale = (turn.may_change or turn.run in changed) and not turn.is_rewound
        return await _read_turn(client, turn, at_rest) if is_stale else turn

    return Earlier(turns=await rpc.in_parallel(current, reversed(turns.values())))


async def copy_in(client: Client, run: WorkflowExecutionDescription) -> Earlier:
    """The earlier turns, as this run read them."""
    handle = client.get_workflow_handle(run.id, run_id=await executions.earliest(client, run))
    scheduled = {}
    try:
        async for event in handle.fetch_history_events(page_size=50):
            asked = event.activity_task_scheduled_event_attributes
            done = event.activity_task_completed_event_attributes
            if asked.activity_type.name == names.READ_EARLIER:
                scheduled[event.event_id] = asked
            elif done.scheduled_event_id in scheduled:
                asked = scheduled[done.scheduled_event_id]
                context = ActivitySerializationContext(
                    namespace=client.namespace,
                    activity_id=asked.activity_id,
                    activity_type=names.READ_EARLIER,
                    activity_task_queue=asked.task_queue.name,
                    workflow_id=run.id,
                    workflow_type=run.workflow_type,
                    is_local=False,
                )
                [copy] = await client.data_converter.with_context(context).decode(
                    done.result.payloads
                )
                return Earlier.model_validate(copy)
    except Exception as error:
        if not _is_lost(error):
            raise
    why = f"the turns before {run.id} are no longer in Temporal or the store"
    return Earlier(turns=[Turn(run="", execution=f"before-{run.run_id}", lost=why)])


async def _describe(client: Client, of: Execution) -> WorkflowExecutionDescription | None:
    run = await rpc.describe(client, of.run)
    return run if run is not None and run.raw_info.first_run_id == of.execution else None


async def _read_turn(client: Client, old: Turn, at_rest: bool) -> Turn:
    turn = Turn(run=old.run, execution=old.execution)
    run = await _describe(client, Execution(run=old.run, execution=old.execution))
    try:
        if run is not None and at_rest and run.close_time is not None:
            tree: RunTree | None = await decisions.at_rest(client, run)
        else:
            tree = await read_run(client, old.run, old.execution)
        if tree is None:
            turn.lost = f"Temporal no longer has its run {old.run}"
        elif tree.outage is not None:
            raise tree.outage
        elif tree.history.has_lost:
            turn.lost = f"the store has lost part of its run {old.run}"
        else:
            await _fill(client, turn, run, tree, old)
    except Exception as error:
        if not _is_lost(error):
            raise
        turn.lost = f"part of its run {old.run} is no longer in Temporal or the store"
    return turn


async def _fill(
    client: Client, turn: Turn, run: WorkflowExecutionDescription | None, tree: RunTree, old: Turn
) -> None:
    ledger, root = tree.ledger, tree.ledger.root
    turn.default, turn.time = record.default_in(ledger), root.settled_at or 0
    turn.may_change = not (tree.closed and is_clean(ledger, root))
    if not turn.may_change:
        followed = tree.followed[turn.run]
        id = await rpc.follow_up_id(client, followed.run, followed.execution)
        turn.may_change = await rpc.describe(client, id) is not None
    if root.resumed_by is not None:
        return  # That run has taken its place.
    scopes = [each for each in ledger.entries.values() if each.is_scope and each.origin is None]
    loops = [loop for scope in scopes for loop in record.loops_in(ledger, scope)]
    loops = sorted((each for each in loops if each.begun.rank is not None), key=record.Loop.place)
    input, result = old.values or (None, None)
    is_plain = not any(each.said for each in loops)
    if run is not None and (is_plain or len(loops) > 1):
        if root.verdict == "completed" and tree.closed:
            result = (await outcomes.read(client, run)).result
        if is_plain and (given := await executions.first_input(client, run)):
            input = given[0]
    if is_plain and input is None and run is None and old.values is None:
        raise Lost("its input")
    turn.values = (input, result) if turn.may_change and is_plain else None
    loops = messages.own_loops(loops, result)
    turn.format = messages.format_of(loops)
    turn.messages = messages.messages_of(ledger, root, loops, input=input, result=result)


def _is_lost(error: Exception) -> bool:
    lost = error if isinstance(error, Lost) else store_failure(error)
    is_gone = isinstance(error, RPCError) and rpc.is_gone(error)
    return is_gone or (isinstance(lost, Lost) and not lost.may_return)
