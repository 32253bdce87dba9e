"""What every protocol does with runs: starts one, finds a caller's own, reads it and cancels it."""

import asyncio
import logging
import secrets
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from temporalio.client import WorkflowExecution, WorkflowExecutionDescription
from temporalio.service import RPCError

from countermand.client import a2a_task, cancels, namespace, rpc
from countermand.client.client import Client
from countermand.client.run import Run
from countermand.gateway.callers import Caller
from countermand.model import names
from countermand.model.errors import Unavailable, UnknownRun, clip, describe
from countermand.model.messages import Options, Receipt
from countermand.model.outcome import Outcome
from countermand.model.values import Reason
from countermand.saga.delegation import Delegation

logger = logging.getLogger(__name__)

RETRY_SECONDS = 1.0
RECORD_SECONDS = 20.0
"""How long a server that is leaving waits for Temporal to take its cancels."""


class Runs:
    """`door` names the protocol in the audit trail. `limits` are for each run that it starts."""

    def __init__(self, client: Client, door: str, limits: Options | None = None) -> None:
        self.client = client
        self.door = door
        self.limits = limits or Options()

    def new(self, delegation: Delegation[Any, Any], id_bytes: int = 16) -> Run:
        """A handle on a run that is yet to start, so that a cancel can overtake the start."""
        return self.client.run(names.fitted(f"{delegation.name}-{secrets.token_hex(id_bytes)}"))

    async def start(
        self, run: Run, delegation: Delegation[Any, Any], input: Any, caller: Caller
    ) -> None:
        limits = self.limits.model_dump(include={"deadline", "grace", "budget"})
        await self.client.start(delegation, input, id=run.id, principal=caller.principal, **limits)

    async def describe(self, id: str) -> WorkflowExecutionDescription | None:
        """Whatever has this id, whoever's it is. Raises UsageError if nothing could have it."""
        return await rpc.describe(self.client.temporal, rpc.check_id(id))

    async def is_visible(
        self, caller: Caller, run: WorkflowExecution, delegations: Collection[str]
    ) -> bool:
        if run.task_queue != self.client.task_queue or run.parent_id:
            return False
        with rpc.translated(self.client.temporal):
            return run.workflow_type in delegations and caller.may_see(await a2a_task.owner(run))

    async def find(
        self, caller: Caller, id: str, delegations: Collection[str]
    ) -> WorkflowExecutionDescription:
        """Raises UnknownRun in the same words whether the run is another's or nobody's."""
        run = await self.describe(id)
        if run is None or not await self.is_visible(caller, run, delegations):
            raise UnknownRun(f"there is no run {clip(id, 200)!r} of yours here; check the id")
        return run

    async def read(self, run: Run) -> Outcome:
        """The Outcome so far, with what no worker has seen yet."""
        outcome = await run.show()
        if outcome.settled:
            return outcome
        found = await self.describe(run.id)
        if found and await cancels.standing(found) == "already-canceling":
            outcome.state, outcome.questions = "canceling", []
        if await self.has_no_worker():
            queue = self.client.task_queue
            idle = f"no worker is polling the task queue {queue!r}; start `countermand worker`"
            outcome.warnings = [*(outcome.warnings or ()), idle]
        return outcome

    async def has_no_worker(self) -> bool:
        with suppress(RPCError):
            return not await namespace.pollers(self.client.temporal, self.client.task_queue)
        return False

    async def cancel(self, run: Run, reason: Reason, **options: Any) -> Receipt:
        """One try, for a caller who is told if it fails. `options` go to `Run.cancel`."""
        return await run.cancel(
            reason.code, by=reason.by, note=reason.note, door=self.door, **options
        )

    async def cancel_until_recorded(self, run: Run, reason: Reason, **options: Any) -> Receipt:
        """For a caller who will not ask again."""
        while True:
            try:
                return await self.cancel(run, reason, **options)
            except Exception as error:
                logger.warning("the cancel of %s is not recorded yet: %s", run.id, describe(error))
                await asyncio.sleep(RETRY_SECONDS)


def check_recorded(unrecorded: Collection[str]) -> None:
    """For a server that leaves, with the ids of the runs whose cancels are still being tried."""
    if unrecorded:
        raise Unavailable(
            f"Temporal did not take the cancel of {', '.join(unrecorded)}; once it is back, "
            "use `countermand cancel ID`"
        )
