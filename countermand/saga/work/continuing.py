"""What a delegation's code may ask to continue as new with, and when."""

import asyncio
from typing import NoReturn

from countermand.model import limits
from countermand.model.errors import UsageError
from countermand.saga import payloads
from countermand.saga.run import RunState
from countermand.saga.work.step import pack_argument


async def ask_to_continue(run: RunState, input: object, upgrade: bool) -> NoReturn:
    """The workflow continues once its loop has gone quiet. Only a cancel wakes this again."""
    ledger, delegation = run.ledger, run.delegation
    assert delegation is not None
    if await run.enter() is not run.root:
        raise UsageError(
            "continue_as_new() is for the whole delegation; call it outside the branch"
        )
    argument = pack_argument(delegation.name, input, delegation.input_type)
    delegation.read_input([argument])
    await run.scheduler.last_activities()
    await run.scheduler.until(
        lambda: run.root.reason or not (ledger.unwinding or run.scheduler.frozen)
    )
    await run.enter()
    if busy := next((e for e in ledger.subtree(run.root)[1:] if not e.decided), None):
        raise UsageError(
            f"continue_as_new() needs all work to have ended, but {ledger.path(busy)} has not"
        )
    if len(ledger.entries) > limits.CARRIED:
        run.overflow(f"it has had over {limits.CARRIED:,} steps and children; start another run")
    run.scopes.list_unused()
    run.scopes.closed.add(run.root.key)
    run.upgrades = upgrade
    run.next_start = {"input": payloads.as_json(argument)}
    await run.scheduler.until(lambda: run.root.reason)
    raise asyncio.CancelledError
