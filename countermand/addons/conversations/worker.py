"""The activities that pass a conversation's turn on, read its messages, and rewind it."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

from temporalio import activity
from temporalio.client import Client as TemporalClient
from temporalio.service import RPCError

from countermand.addons.conversations import queues, rewinding, rules, turns
from countermand.addons.conversations.rules import Change, Key, Place, Queue, Turn, Way
from countermand.addons.conversations.workflow import Conversation, Rewind, TakingTurns
from countermand.client import cancels, rpc
from countermand.client.client import Client
from countermand.client.history.tree import read_tree
from countermand.client.repairs import decisions, superseding
from countermand.model import names
from countermand.model.errors import CountermandError, UsageError
from countermand.model.messages import Execution, Order
from countermand.model.outcome import is_clean
from countermand.model.values import Decision
from countermand.step.context import heartbeats
from countermand.worker.state import WorkerHooks

_GLANCE = 0.05
_LOOK, _LONGEST_LOOK = 0.5, 30.0
"""Seconds between looks at whether a run asks. They grow while nobody minds that it does."""


class ConversationKeeper(WorkerHooks):
    run_hooks = (TakingTurns,)
    workflows = (Conversation, Rewind)

    def control_activities(self) -> list[Callable[..., Any]]:
        return [self.join, self.make_way, self.read_earlier, self.plan_rewind, self.undo_turn]

    async def before_follow_up(
        self, client: TemporalClient, run: str, execution: str | None
    ) -> None:
        root = await rpc.describe_root(client, run, execution)
        if root is not None and (key := await queues.key_of(root)):
            await queues.note_change(client, key, root.id)

    @activity.defn(name=names.JOIN_CONVERSATION)
    async def join(self, key: dict[str, Any], change: dict[str, Any]) -> None:
        found = await queues.read(client := activity.client(), Key.model_validate(key))
        await queues.send(client, found, Change.model_validate(change), self.state.task_queue)

    @activity.defn(name=names.MAKE_WAY)
    async def make_way(self, given: dict[str, Any]) -> dict[str, Any]:
        """Returns once no earlier run can act, or undo anything without a person's word."""
        client, queue, way = activity.client(), Queue.model_validate(given), Way()
        first = queue.waiting[0]
        with heartbeats():
            for holder in queue.past[-1:]:
                passing = asyncio.create_task(_pass_its_question(client, queue.key, holder))
                try:
                    way.has_copy = await _has_copy_once_closed(client, holder)
                finally:
                    passing.cancel()
            since = time.monotonic()
            while not await rpc.describe(client, first.run):
                if first.execution is not None or time.monotonic() - since > rules.PATIENCE:
                    break
                if (await queues.read(client, queue.key)).queue.place_of(first.run) is None:
                    break
                await asyncio.sleep(_GLANCE + (time.monotonic() - since) / 4)
            way.execution = first.execution
            for run in await queues.members(client, queue, [first.run]):
                way.execution = run.raw_info.first_run_id
                for each in queue.past if run.close_time is None else ():
                    if not each.run.startswith(names.REWIND):
                        await superseding.hold_undos(client, each.run, each.execution, run.id)
        return way.plain()

    @activity.defn(name=names.READ_EARLIER)
    async def read_earlier(self, given: dict[str, Any] | None, rewound: list[str]) -> Any:
        client = activity.client()
        with heartbeats():
            if given is None:
                own = client.get_workflow_handle(activity.info().workflow_id or "")
                return (await turns.copy_in(client, await own.describe())).plain()
            earlier = await turns.read(client, Queue.model_validate(given), at_rest=True)
        for number, each in enumerate(earlier.turns):
            if each.run in rewound:
                earlier.turns[number] = Turn(
                    run=each.run, execution=each.execution, is_rewound=True
                )
        return earlier.plain()

    @activity.defn(name=names.PLAN_REWIND)
    async def plan_rewind(self, queue: dict[str, Any], to: str) -> Any:
        """Gives a Rewound, or why there can be none."""
        with heartbeats():
            try:
                return (await rewinding.plan(activity.client(), Queue(**queue), to)).plain()
            except UsageError as error:
                return str(error)

    @activity.defn(name=names.UNDO_TURN)
    async def undo_turn(self, run: str, by: str | None) -> bool:
        """Whether the run is clean afterwards. It is safe to repeat."""
        state, temporal = self.state, activity.client()
        client = Client(temporal, task_queue=state.task_queue, config=state.config)
        order = Order(decision=Decision(verb="undo", by=by))
        with heartbeats():
            try:
                if (described := await rpc.describe(temporal, run)) is not None:
                    await decisions.at_rest(temporal, described)
                foreseen = await rewinding.foresee(temporal, run)
                if foreseen.undo or foreseen.leave:
                    await decisions.undo(client, run, order, dry_run=False)
            except UsageError:
                return False
            ledger = (await read_tree(temporal, run)).ledger
        return is_clean(ledger, ledger.root)


async def _pass_its_question(client: TemporalClient, key: Key, holder: Execution) -> None:
    """If the run asks while a chat's message waits behind it, its person has moved on."""
    pause = _LOOK
    while True:
        await asyncio.sleep(pause)
        with contextlib.suppress(RPCError, CountermandError):
            run = await rpc.describe(client, holder.run)
            if run is None or run.raw_info.first_run_id != holder.execution:
                return
            if (await cancels.status_of(run)).state != "input-required":
                pause = _LOOK
                continue
            pause, queue = min(2 * pause, _LONGEST_LOOK), (await queues.read(client, key)).queue
            for newer in await queues.members(client, queue, [e.run for e in queue.waiting]):
                passes = names.PASSES_QUESTIONS in newer.raw_info.memo.fields
                if passes and await cancels.standing(newer) == "accepted":
                    cancel = queue.cancel_by(Place(run=newer.id, time=0, when_busy="keep"))
                    await client.get_workflow_handle(run.id).signal(names.CANCEL, cancel.plain())
                    return


async def _has_copy_once_closed(client: TemporalClient, holder: Execution) -> bool:
    try:
        handle = client.get_workflow_handle(holder.run)
        if (run := await handle.describe()).raw_info.first_run_id != holder.execution:
            return False
        if run.close_time is None:
            await rpc.until_closed(handle)
            run = await handle.describe()
        return names.HAS_EARLIER in run.raw_info.memo.fields
    except RPCError as error:
        if rpc.is_gone(error):
            return False
        raise
