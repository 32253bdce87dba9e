"""The small activities that our workflows need because they cannot use a client themselves."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from itertools import starmap
from typing import Any

from temporalio import activity
from temporalio.service import RPCError

from countermand.client import orphans, repairs, truth
from countermand.client.client import file_claim
from countermand.client.history import History
from countermand.client.rpc import is_gone, until_closed
from countermand.model import aftermath, names
from countermand.model.entry import Entry
from countermand.model.messages import CancelRequest, Claim, Execution
from countermand.model.values import Part
from countermand.runtime.activity import heartbeats
from countermand.settings.converter import stow

_AT_ONCE = 10

logger = logging.getLogger(__name__)


class Errands:
    def __init__(self, task_queue: str, host: str) -> None:
        self._task_queue = task_queue
        self._host = host

    def all(self) -> list[Callable[..., Any]]:
        return [
            collect,
            self.cancel_self,
            self.stow,
            self.file_claim,
            self.has_closed,
            self.find_host,
            self.inherit,
            self.look_in,
            self.find_orphans,
        ]

    @activity.defn(name=names.CANCEL_SELF)
    async def cancel_self(self, code: str) -> None:
        info = activity.info()
        run = activity.client().get_workflow_handle(
            info.workflow_id or "", run_id=info.workflow_run_id
        )
        await run.cancel(reason=f"{names.PREFIX}settled: {code}")

    @activity.defn(name=names.STOW)
    async def stow(self, part: dict[str, Any]) -> dict[str, Any]:
        return (await stow(activity.client().data_converter, Part.model_validate(part))).plain()

    @activity.defn(name=names.FILE_CLAIM)
    async def file_claim(self, claim: dict[str, Any]) -> None:
        await file_claim(activity.client(), Claim.model_validate(claim))

    @activity.defn(name=names.HAS_CLOSED)
    async def has_closed(self, run: str, wait: bool) -> bool:
        handle = activity.client().get_workflow_handle(run)
        try:
            if wait:
                with heartbeats():
                    await until_closed(handle)
            return wait or (await handle.describe()).close_time is not None
        except RPCError as error:
            if is_gone(error):
                return True
            raise

    @activity.defn(name=names.FIND_HOST)
    async def find_host(self, _: None) -> str:
        return self._host

    @activity.defn(name=names.INHERIT)
    async def inherit(self, execution: dict[str, Any]) -> dict[str, Any]:
        """A run's ledger, once it has closed and so can no longer act on it."""
        client, run = activity.client(), Execution.model_validate(execution)
        with heartbeats():
            await until_closed(client.get_workflow_handle(run.run, run_id=run.execution))
            return (await History(client, run.run, run.execution).read()).estate().plain()

    @activity.defn(name=names.LOOK_IN)
    async def look_in(self, children: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Read each child delegation, and see to it that one that should wind down does."""
        client, sightings = activity.client(), []
        for child in map(Entry.model_validate, children):
            below = await truth.read_child(client, child)
            sightings.append(truth.sighting(child, below).plain())
            if below is None:
                continue
            root = below.ledger.root
            unaware = root.verdict is None and root.late_cancel is None
            if root.unclean == aftermath.UNSWEPT:
                await repairs.follow_up(client, below.execution, self._task_queue)
            elif unaware and child.reason is not None and child.on_cancel == "cancel":
                request = CancelRequest(**dict(child.reason), door="parent")
                with contextlib.suppress(RPCError):  # The next look tries again.
                    await client.get_workflow_handle(root.owner).signal(
                        names.CANCEL, request.plain()
                    )
        return sightings

    @activity.defn(name=names.FIND_ORPHANS)
    async def find_orphans(self) -> list[str]:
        client, found = activity.client(), []
        with heartbeats():
            async for run in orphans.unswept(client, self._task_queue):
                execution = Execution(run=run.id, execution=run.run_id)
                if await repairs.follow_up(client, execution, self._task_queue):
                    logger.warning("run was orphaned", extra={"fields": {"run": run.id}})
                    found.append(run.id)
        return found


@activity.defn(name=names.COLLECT)
async def collect(children: dict[str, str]) -> list[dict[str, Any]]:
    """The last notices of these canceled children, which are given as ids by their keys."""
    client, turns = activity.client(), asyncio.Semaphore(_AT_ONCE)

    async def read(key: str, run: str) -> dict[str, Any] | None:
        try:
            async with turns:
                closed = await client.get_workflow_handle(run).describe()
        except RPCError as error:
            if is_gone(error):
                return None
            raise
        notice: dict[str, Any] = await closed.memo_value(names.LEDGER, {})
        return notice if notice.get("key") == key else None

    with heartbeats():
        return list(filter(None, await asyncio.gather(*starmap(read, children.items()))))
