"""The short cut from a root run to the agents of its descendants.

A cancel goes down a tree level by level. So that deep agents need not wait for that, their watchers
tip the root off about tasks that last, and the root tells those agents itself. Each task's own run
still has it read back and accounts for it, so a tip that is lost costs only time.
"""

import asyncio
import contextlib

from temporalio.client import Client
from temporalio.service import RPCError

from countermand.client.rpc import is_gone
from countermand.model import names
from countermand.model.calls import Call, RootCancel
from countermand.model.messages import Route, Tips

_LASTING = 0.25
"""A task that ends sooner costs the root nothing."""
_ROOT_EVENTS = 2000
_WITHDRAWALS = 4
"""Tips must not use up the root's history, so the last of these withdraws a whole batch."""
_ASK_AGAIN = 0.25


class Shortcut:
    """For the tasks of one batch."""

    def __init__(self, client: Client, route: Route, stopping: asyncio.Event) -> None:
        self._root = client.get_workflow_handle(route.root.run, run_id=route.root.execution)
        self._latest = client.get_workflow_handle(route.root.run)
        """A root that has been reset keeps its tips, and acts on them in a new execution."""
        self._via = route.via
        self._stopping = stopping
        self._untold: dict[str, Call] = {}
        self._listed: set[str] = set()
        """The tasks that the root may have on its list now, and in `_exposed`, ever."""
        self._exposed: set[str] = set()
        self._withdrawals = 0
        self._sending = asyncio.Lock()
        self._sender: asyncio.Task[None] | None = None
        self._asking = asyncio.Lock()
        self._questions = self._answered = 0
        self._cancel: RootCancel | None = None

    def close(self) -> None:
        if self._sender is not None:
            self._sender.cancel()

    def began(self, call: Call, maybe_listed: bool) -> None:
        self._untold[call.key] = call.model_copy(update={"parts": [], "trace": {}})
        if maybe_listed:
            self._listed.add(call.key)
            self._exposed.add(call.key)
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._tip_off())

    async def ended(self, call: Call) -> RootCancel | None:
        """The root's cancel, if that may have caused this end and the run may not know of it.

        The run must hear of the two together. It would otherwise take the end for a failure and
        start a fallback, or take work cut short for a success and commit.
        """
        self._untold.pop(call.key, None)
        if call.key in self._exposed:
            await self._ask_root()
        if call.key in self._listed and not (self._cancel or self._stopping.is_set()):
            await self._withdraw(call.key)
        return self._cancel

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

    async def _ask_root(self) -> None:
        """Ends share an answer, but only one that was asked for after they were seen."""
        seen = self._questions
        async with self._asking:
            while not (self._cancel or self._stopping.is_set() or self._answered > seen):
                self._questions += 1
                try:
                    told = await (await self._latest.describe()).memo_value(names.TOLD, None)
                except RPCError as error:
                    if not is_gone(error):
                        await asyncio.sleep(_ASK_AGAIN)
                        continue
                    told = None
                self._cancel = told and RootCancel.model_validate(told)
                self._answered = self._questions
