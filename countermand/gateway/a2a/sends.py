"""Takes a message: it starts a run, repeats an earlier send, or answers a question."""

import contextlib
import json
import re
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from a2a.types import Message, SendMessageRequest
from a2a.utils.errors import A2AError, InternalError, UnsupportedOperationError
from temporalio.client import WorkflowExecutionDescription, WorkflowUpdateFailedError
from temporalio.service import RPCError

from countermand.addons.webhooks.worker import Target
from countermand.client import a2a_task
from countermand.client.a2a_task import Origin, TaskView
from countermand.client.client import Client, OtherOptions
from countermand.client.history import earlier_runs, follow_ups
from countermand.client.history.tree import read_tree
from countermand.client.rpc import is_gone
from countermand.gateway.a2a import inputs
from countermand.gateway.a2a.context import RequestContext
from countermand.gateway.a2a.inputs import invalid
from countermand.gateway.a2a.tasks import Tasks, check_chosen, context_term, digest
from countermand.gateway.a2a.webhooks import Webhooks
from countermand.gateway.delegations import unknown_agent
from countermand.model import names
from countermand.model.entry import Askable, TaskEntry, only
from countermand.model.errors import TooLate, UsageError
from countermand.model.outcome import Outcome

_LONGEST_ID = 1000
_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", re.IGNORECASE)
_KEPT_INPUT_BYTES = 4096
"""An input this small is copied to the memo, of which Temporal's index has room for 64 kB."""


@dataclass
class Accepted:
    run: WorkflowExecutionDescription
    fresh: TaskView | None = None
    """The task as it began, if this message started it."""


class Sends:
    def __init__(self, client: Client, tasks: Tasks, hooks: Webhooks) -> None:
        self._client = client
        self._tasks = tasks
        self._webhooks = hooks

    async def take(self, request: SendMessageRequest, exchange: RequestContext) -> Accepted:
        """All that can be refused is refused before anything has been done."""
        message, target = request.message, None
        for field, text in (("messageId", message.message_id), ("contextId", message.context_id)):
            if len(text) > _LONGEST_ID:
                raise invalid(f"message.{field}", f"give up to {_LONGEST_ID} characters")
        if request.configuration.HasField("task_push_notification_config"):
            config = request.configuration.task_push_notification_config
            target = self._webhooks.target(config, exchange.old)
        if message.task_id:
            run = await self._tasks.find(exchange, message.task_id)
            return await self._answer(run, message, exchange, target)
        if exchange.chosen_id is not None:
            return await self._take_chosen(exchange.chosen_id, message, exchange, target)
        key = _repeat_key(message, exchange)
        context = message.context_id or str(uuid.UUID(key[:32], version=4) if key else uuid.uuid4())
        id = self._tasks.new_id(
            exchange.delegation.name, exchange.caller, context, message.message_id
        )
        value = self._input(message, exchange)
        taken = await self._start(id, context, value, message, exchange)
        await self._subscribe(taken.run, target)
        return taken

    async def _take_chosen(
        self, id: str, message: Message, exchange: RequestContext, target: Target | None
    ) -> Accepted:
        """In `tasks/send`, another message under the same id is the answer to a question."""
        run = await self._tasks.describe(check_chosen(id, "id"))
        if run is not None and await self._tasks.is_visible(exchange, run):
            origin = Origin.model_validate(await run.memo_value(names.A2A_ORIGIN, {}))
            view = await a2a_task.read(self._client, id, with_artifacts=False)
            if view.state == "input-required" and origin.digest not in (None, _digest(message)):
                return await self._answer(run, message, exchange, target)
        value = self._input(message, exchange)
        taken = await self._start(id, message.context_id or id, value, message, exchange)
        await self._subscribe(taken.run, target)
        return taken

    def _input(self, message: Message, exchange: RequestContext) -> Any:
        value = inputs.run_input(message, exchange)
        if fault := unknown_agent(exchange.delegation, value, self._client.config.agents):
            raise invalid(*fault)
        return value

    async def _start(
        self, id: str, context: str, value: Any, message: Message, exchange: RequestContext
    ) -> Accepted:
        field = "message.messageId" if exchange.chosen_id is None else "id"
        used = invalid(field, "it was already used for another message; choose a new one")
        deadline, supersede = inputs.deadline(exchange), inputs.supersede(exchange)
        labels, earlier = inputs.labels(exchange), await self._tasks.describe(id)
        if earlier is not None and not await self._may_repeat(exchange, earlier):
            raise used
        if earlier is None and await self._is_in_debt(id):
            raise used
        origin = Origin(context_id=context, message_id=message.message_id, digest=_digest(message))
        origin.input = [value] if len(json.dumps(value)) <= _KEPT_INPUT_BYTES else None
        origin.term = None if exchange.chosen_id is None else context_term(context)
        memo: dict[str, Any] = {names.A2A_ORIGIN: origin.plain()}
        if texts := inputs.beside_input(message, value):
            memo[names.A2A_PARTS] = texts
        try:
            await self._client.start(
                exchange.delegation,
                value,
                id=id,
                deadline=deadline,
                supersede=supersede,
                labels=labels,
                principal=exchange.caller.principal,
                memo=memo,
            )
        except OtherOptions as other:
            if other.changed != ["deadline"]:  # It is the time left, of which a repeat has less.
                raise used from None
        except UsageError:
            if earlier or await self._tasks.describe(id):
                raise used from None
            raise
        run = await self._client.temporal.get_workflow_handle(id).describe()
        if not await self._may_repeat(exchange, run):
            raise used
        if earlier or run.workflow_type == names.WITHDRAWN:
            return Accepted(run)
        outcome = Outcome(id=id, delegation=run.workflow_type, state="working")
        return Accepted(run, TaskView(outcome, origin, run.start_time, False, {}))

    async def _is_in_debt(self, id: str) -> bool:
        """A new task would show what the last one with this id has left, whoever's that was."""
        ids = await follow_ups.indexed(self._client.temporal, id)
        return bool(await earlier_runs.in_debt(self._client.temporal, id, "", ids))

    async def _may_repeat(
        self, exchange: RequestContext, run: WorkflowExecutionDescription
    ) -> bool:
        """Whoever sends to an id that was cancelled before its start is told so."""
        return run.workflow_type == names.WITHDRAWN or await self._tasks.is_visible(exchange, run)

    async def _answer(
        self,
        run: WorkflowExecutionDescription,
        message: Message,
        exchange: RequestContext,
        target: Target | None,
    ) -> Accepted:
        origin = Origin.model_validate(await run.memo_value(names.A2A_ORIGIN, {}))
        if message.context_id not in ("", origin.context_id or run.id):
            raise invalid("message.contextId", "the task belongs to another context")
        value, to = inputs.answer(message, exchange)
        key = _repeat_key(message, exchange)
        if key is None or not await self._was_answered(run.id, key):
            if run.close_time is not None:
                raise UnsupportedOperationError("the task has ended; leave taskId out to start one")
            with _refusals_of_an_answer():
                await self._client.run(run.id).answer(
                    value, to=to, by=exchange.caller.by(), key=key
                )
        await self._subscribe(run, target)
        return Accepted(run)

    async def _was_answered(self, id: str, key: str) -> bool:
        """A repeat must not answer the next question, wherever in the tree that is asked."""
        ledger = (await read_tree(self._client.temporal, id)).ledger
        entries = only(Askable, ledger.entries.values())
        if any(key in entry.answer_keys for entry in entries):
            return True
        for owner in {e.owner for e in entries if not isinstance(e, TaskEntry) or e.answered}:
            try:
                handle = self._client.temporal.get_workflow_handle(owner)
                await handle.get_update_handle(key).result()
                return True
            except WorkflowUpdateFailedError:
                continue
            except RPCError as error:
                if not is_gone(error):
                    raise
        return False

    async def _subscribe(self, run: WorkflowExecutionDescription, target: Target | None) -> None:
        """The message has been acted on by now, so a failure here must not read as a refusal."""
        if target is not None:
            try:
                await self._webhooks.put(run, target)
            except A2AError as error:
                raise InternalError(f"task {run.id} goes on without the webhook: {error}") from None


def _repeat_key(message: Message, exchange: RequestContext) -> str | None:
    """The same for a repeat. None if there is no telling: some callers reuse ids such as "1"."""
    if message.context_id:
        return digest(exchange.caller.principal, message.message_id)
    if _UUID.fullmatch(message.message_id):
        return digest(exchange.caller.principal, message.message_id, _digest(message))
    return None


def _digest(message: Message) -> str:
    return digest(*(part.SerializeToString(deterministic=True) for part in message.parts))[:32]


@contextlib.contextmanager
def _refusals_of_an_answer() -> Iterator[None]:
    try:
        yield
    except TooLate:
        raise UnsupportedOperationError(
            "too late: the question is no longer open, and the answer changed nothing"
        ) from None
    except UsageError as error:
        raise invalid("message.parts", str(error)) from None
