"""Checks a rewind, says what it would do, and has a workflow carry it out."""

import time
import uuid

from temporalio.client import Client, WorkflowExecutionDescription

from countermand.addons.conversations import queues, turns
from countermand.addons.conversations.rules import Place, Queue, RewindOrder, Rewound
from countermand.client import cancels, rpc
from countermand.client.history.tree import read_tree
from countermand.model import decisions, names
from countermand.model.errors import UnknownRun, UsageError, clip
from countermand.model.messages import Order
from countermand.model.values import Decision
from countermand.model.views.forecast import Forecast, Left, forecast
from countermand.saga import priorities


async def rewind(client: Client, name: str, to: str, by: str | None, dry_run: bool) -> Rewound:
    run = await _describe(client, rpc.check_id(to))
    if (key := await queues.key_of(run)) is None or key.name != name:
        where = f"the conversation {key.name}" if key else "no conversation"
        raise UsageError(f"{to} is in {where}, and not in {clip(str(name), 200)}")
    found = await queues.read(client, key)
    foreseen = await plan(client, found.queue, to)
    if dry_run or not foreseen.runs:
        return foreseen
    id, task_queue = f"{names.REWIND}/{uuid.uuid4().hex}", found.task_queue or run.task_queue
    place = Place(run=id, time=time.time(), when_busy="undo", rewinds_to=to)
    async with queues.joining(client, key, place, task_queue):
        handle = await client.start_workflow(
            names.REWIND,
            RewindOrder(key=key, to=to, by=by and clip(by, 200)).plain(),
            id=id,
            task_queue=task_queue,
            memo={names.CONVERSATION: key.plain()},
            priority=priorities.of(key.principal, urgent=True),
        )
    if isinstance(done := await handle.result(), str):
        raise UsageError(done)
    return Rewound.model_validate(done)


async def plan(client: Client, queue: Queue, to: str) -> Rewound:
    """Raises unless every run from `to` on can be undone."""
    known = (await turns.read(client, queue)).turns
    if (start := next((n for n, each in enumerate(known) if each.run == to), None)) is None:
        raise UsageError(f"the conversation {queue.key.name} no longer reaches back to {to}")
    if known[start].is_rewound:
        return Rewound(answer="already-rewound", clean=True)
    result = Rewound(runs=[each.run for each in reversed(known[start:]) if not each.is_rewound])
    foreseen = await rpc.in_parallel(lambda run: foresee(client, run), result.runs)
    for run, each in zip(result.runs, foreseen, strict=True):
        result.undo += [f"{run}/{path}" for path in each.undo]
        result.leave += [Left(name=f"{run}/{left.name}", why=left.why) for left in each.leave]
    return result


async def foresee(client: Client, id: str) -> Forecast:
    """What undoing one run would do. One that is open is cancelled first."""
    run = await _describe(client, id)
    ledger = (tree := await read_tree(client, id, run.run_id)).ledger
    if tree.outage is not None:
        raise tree.outage
    if ledger.root.resumed_by is not None:
        return Forecast(answer="accepted")  # Its effects are those of a later run.
    if not tree.closed and not await cancels.is_committed(run):
        return forecast(ledger, ledger.root, "accepted")
    decisions.check(ledger, Order(decision=Decision(verb="undo")))
    return decisions.foresee_undo(ledger, [])


async def _describe(client: Client, id: str) -> WorkflowExecutionDescription:
    if (run := await rpc.describe(client, id)) is None:
        raise UnknownRun(
            f"Temporal has no history of a run called {id!r}, so it cannot be rewound; check the "
            "id, or it has passed the retention period"
        )
    return run
