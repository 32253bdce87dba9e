"""The short cut from a root run to the agents of its descendants.

A cancel goes down a tree level by level. So that deep agents need not wait for that, their watchers
tip the root off about tasks that last, and the root tells those agents itself. Each task's own run
still stops it, reads it back and accounts for it, so a tip that is lost costs only time.
"""

import asyncio
import contextlib

from temporalio.client import Client, WorkflowHandle
from temporalio.service import RPCError

from countermand.client.cancels import status_of
from countermand.client.rpc import is_gone
from countermand.model import names
from countermand.model.calls import Call
from countermand.model.messages import Route, Tips

_LASTING = 0.25
"""A task that ends sooner costs the root nothing."""
_ROOT_EVENTS = 2000
_WITHDRAWALS = 4
"""Tips must not use up the root's history, so the last of these withdraws a whole batch."""
_GLANCE = 0.25
_LONGEST_HOLD = 60.0


class Shortcut:
    """For the tasks of one batch."""

    def __init__(self, client: Client, route: Route, run: str, stopping: asyncio.Event) -> None:
        self._root = client.get_workflow_handle(route.root.run, run_id=route.root.execution)
        self._run = client.get_workflow_handle(run)
        self._via = route.via
        self._stopping = stopping
        self._untold: dict[str, Call] = {}
        self._listed: set[str] = set()
        """The tasks that the root may have on its list now, and in `_exposed`, ever."""
        self._exposed: set[str] = set()
        self._withdrawals = 0
        self._sending = asyncio.Lock()
        self._sender: asyncio.Task[None] | None = None
        self._verdict: asyncio.Task[None] | None = None

    def close(self) -> None:
        for task in (self._sender, self._verdict):
            if task is not None:
                task.cancel()

    def began(self, call: Call, maybe_listed: bool) -> None:
        self._untold[call.key] = call.model_copy(update={"parts": [], "trace": {}})
        if maybe_listed:
            self._listed.add(call.key)
            self._exposed.add(call.key)
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._tip_off())

    async def ended(self, call: Call, completed: bool) -> None:
        """Returns once the run may hear of this end.

        If the root caused it, the run must first hear of the cancel. It would otherwise take the
        end for a failure and start a fallback, or take work cut short for a success and commit.
        """
        self._untold.pop(call.key, None)
        # Most completions are the task's own, so for them the root is asked at once.
        if call.key in self._exposed and (
            not completed or self._stopping.is_set() or await _is_unwinding(self._root) is not False
        ):
            if self._verdict is None or self._verdict.done():
                self._verdict = asyncio.create_task(self._until_it_knows())
            await asyncio.shield(self._verdict)
        if call.key in self._listed and not self._stopping.is_set():
            await self._withdraw(call.key)

    async def _tip_off(self) -> None:
        with contextlib.suppress(RPCError):
            while self._untold:
                await asyncio.sleep(_LASTING)
                if (await self._root.describe()).history_length > _ROOT_EVENTS:
                    return
                async with self._sending:
                    tips, self._untold = Tips(via=self._via, live=[*self._untold.values()]), {}
                    for known in (self._listed, self._exposed):
                        known.update(call.key for call in tips.live)
                    if tips.live:
                        await self._root.signal(names.TIPS, tips.plain())

    async def _withdraw(self, key: str) -> None:
        async with self._sending:
            if key in self._listed:
                self._withdrawals += 1
                keys = {key} if self._withdrawals < _WITHDRAWALS else self._listed
                self._listed = self._listed - keys
                with contextlib.suppress(RPCError):
                    await self._root.signal(names.TIPS, Tips(via=self._via, ended=[*keys]).plain())

    async def _until_it_knows(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_HOLD):
                while not await self._stops_soon():
                    if await _is_unwinding(self._root) is False or await _is_unwinding(self._run):
                        return

    async def _stops_soon(self) -> bool:
        """With one worker, or luck, the run's own stop comes here, and nothing need be asked."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._stopping.wait(), _GLANCE)
        return self._stopping.is_set()


async def _is_unwinding(run: WorkflowHandle[object, object]) -> bool | None:
    """None if Temporal cannot say just now."""
    try:
        return (await status_of(await run.describe())).reason is not None
    except RPCError as error:
        return False if is_gone(error) else None
