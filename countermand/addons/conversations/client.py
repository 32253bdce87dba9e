"""A client's part: starting a run in a conversation, and reading its messages."""

import contextlib
import time
from typing import Any

from temporalio.client import Client, WorkflowExecutionDescription

from countermand.addons.conversations import queues, turns
from countermand.addons.conversations.rules import Earlier, Key, Place
from countermand.client import rpc
from countermand.client.connection import ClientHooks, Connection
from countermand.model import names
from countermand.model.conversation.messages import ARTIFACT
from countermand.model.errors import CountermandError, UsageError, describe
from countermand.model.messages import Options, Order
from countermand.model.outcome import Outcome
from countermand.model.values import Artifact, Part


async def place_for(
    client: Connection, id: str, delegation: str, options: Options
) -> contextlib.AbstractAsyncContextManager[None]:
    """Start the run within this. A start that is repeated needs no new place."""
    if (key := Key.of(delegation, options)) is None or await rpc.describe(client.temporal, id):
        return contextlib.nullcontext()
    place = Place(run=id, time=time.time(), when_busy=options.when_busy or "queue")
    return queues.joining(client.temporal, key, place, client.task_queue)


async def latest_runs(client: Client, key: Key) -> list[WorkflowExecutionDescription]:
    """The run that last had its turn, and all that wait: the oldest first."""
    queue = (await queues.read(client, key)).queue
    ids = queue.runs()
    return [e for e in await queues.members(client, queue, ids) if e.workflow_type != names.REWIND]


class Conversations(ClientHooks):
    async def messages(self, client: Client, run: WorkflowExecutionDescription) -> list[Any] | None:
        if (key := await queues.key_of(run)) is None:
            return None
        known = (await turns.read(client, (await queues.read(client, key)).queue)).turns
        executions = [each.execution for each in known]
        if run.raw_info.first_run_id not in executions:
            raise UsageError(f"the conversation {key.name} does not reach back to {run.id}")
        earlier = Earlier(turns=known[: executions.index(run.raw_info.first_run_id) + 1])
        try:
            return earlier.messages(earlier.format)
        except UsageError as error:
            raise UsageError(f"the conversation {key.name} is not whole: {error}") from None

    async def complete(
        self, client: Client, run: WorkflowExecutionDescription, outcome: Outcome
    ) -> None:
        """No history holds the artifact, for it changes when an earlier run is undone."""
        if (key := await queues.key_of(run)) is None:
            return
        warning = None
        if outcome.settled:
            try:
                with rpc.translated(client):
                    parts = [Part(data=await self.messages(client, run))]
                is_whole = outcome.state == "completed"
                found = Artifact(source="", name=ARTIFACT, complete=is_whole, parts=parts)
                outcome.artifacts.append(found)
            except (CountermandError, ValueError) as error:
                warning = f"there is no artifact {ARTIFACT}: {describe(error)}"
        elif outcome.state == "working" and names.HAS_EARLIER not in run.raw_info.memo.fields:
            warning = f"it waits for its turn in the conversation {key.name}"
        if warning is not None:
            outcome.warnings = [*(outcome.warnings or ()), warning]

    async def before_order(
        self, client: Client, run: WorkflowExecutionDescription, order: Order, dry_run: bool
    ) -> None:
        """An undo is a person's own word. A resume may undo kept work that nobody has named."""
        if (key := await queues.key_of(run)) is None:
            return
        if order.decision.verb == "resume" and not order.force:
            queue = (await queues.read(client, key)).queue
            if queue.runs()[-1:] != [run.id]:
                raise UsageError(
                    f"the conversation {key.name} has gone on since {run.id}, and a resume could "
                    "undo work that later runs have built on; if none has, force it"
                )
        order.force |= order.decision.verb == "undo"
        if not dry_run:  # Its follow-up says so too, but perhaps only after the next run's start.
            await queues.note_change(client, key, run.id)
