"""The runs behind the tools: starting one, finding a caller's own, and recording its cancel."""

import asyncio
import logging
import secrets
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from temporalio.client import WorkflowExecutionDescription
from temporalio.service import RPCError

from countermand.client import a2a_task, cancels, namespace
from countermand.client.client import Client
from countermand.client.rpc import check_id, describe, translated
from countermand.client.run import Run
from countermand.gateway.callers import Caller
from countermand.model import errors, names
from countermand.model.errors import UnknownRun, clip
from countermand.model.messages import Options
from countermand.model.outcome import Outcome
from countermand.saga.delegation import Delegation

logger = logging.getLogger(__name__)

DOOR = "mcp"
_RETRY = 1.0


class Runs:
    def __init__(self, client: Client, delegations: Collection[str], limits: Options) -> None:
        self._client = client
        self._delegations = delegations
        self._limits = limits.model_dump(include={"deadline", "grace", "budget"})
        self.unrecorded: dict[asyncio.Task[None], str] = {}
        """The cancels that Temporal has not taken yet, each with its run's id."""

    def new(self, delegation: Delegation[Any, Any]) -> Run:
        """A handle on a run that is yet to start, so that a cancel can overtake the start.

        Its id is a task's as well, which MCP wants to be beyond guessing.
        """
        return self._client.run(names.fitted(f"{delegation.name}-{secrets.token_hex(16)}"))

    async def start(
        self, run: Run, delegation: Delegation[Any, Any], input: Any, caller: Caller
    ) -> None:
        await self._client.start(
            delegation, input, id=run.id, principal=caller.principal, **self._limits
        )

    async def find(self, caller: Caller, id: str, delegation: str | None = None) -> Run:
        """Raises in the same words whether the run is another's or nobody's."""
        with translated(self._client.temporal):
            found = await describe(self._client.temporal, check_id(id))
            if (
                found is not None
                and found.task_queue == self._client.task_queue
                and not found.parent_id
                and found.workflow_type in ([delegation] if delegation else self._delegations)
                and caller.may_see(await a2a_task.owner(found))
            ):
                return self._client.run(id)
        raise UnknownRun(f"there is no run {clip(id, 200)!r} of yours here; check the id")

    async def describe(self, run: Run) -> WorkflowExecutionDescription:
        with translated(self._client.temporal, run.id):
            return await self._client.temporal.get_workflow_handle(run.id).describe()

    async def read(self, run: Run) -> Outcome:
        """The Outcome so far, with what no worker has seen yet."""
        outcome = await run.show()
        if outcome.settled:
            return outcome
        if await cancels.standing(await self.describe(run)) == "already-canceling":
            outcome.state, outcome.questions = "canceling", []
        queue = self._client.task_queue
        with suppress(RPCError):
            if not await namespace.pollers(self._client.temporal, queue):
                idle = f"no worker is polling the task queue {queue!r}; start `countermand worker`"
                outcome.warnings = [*(outcome.warnings or ()), idle]
        return outcome

    def abandon(self, run: Run, by: str, note: str) -> asyncio.Task[None]:
        """Cancel a run whose host will not ask again, however many tries that takes."""

        async def record() -> None:
            while True:
                try:
                    await run.cancel(by=by, note=note, door=DOOR, before_start=True)
                    return
                except Exception as error:
                    cause = errors.describe(error)
                    logger.warning("the cancel of %s is not recorded yet: %s", run.id, cause)
                    await asyncio.sleep(_RETRY)

        task = asyncio.create_task(record())
        self.unrecorded[task] = run.id
        task.add_done_callback(self.unrecorded.pop)
        return task
