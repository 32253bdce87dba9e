"""Notices that Temporal has reset this run, and winds down what the reset cut off."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from temporalio import workflow

from countermand.model import names, resets
from countermand.model.entry import Entry
from countermand.model.ledger import Ledger
from countermand.model.messages import Handover
from countermand.model.reports import apply_report
from countermand.saga import patches
from countermand.saga.activation import Activations
from countermand.saga.loop import Loop
from countermand.saga.recovery import READING, Recovery
from countermand.saga.scopes import Scopes


class Resets:
    def __init__(
        self, loop: Loop, scopes: Scopes, activations: Activations, fail: Callable[[str], object]
    ) -> None:
        self._loop = loop
        self._activations = activations
        self._scopes = scopes
        self._fail = fail
        self._seed: int | None = None
        self._was_reset = False
        """Whether the history so far has a reset."""
        self._taken: list[Entry] = []
        self._children: list[Entry] = []
        """The child delegations that were cut off, while more may be learned of them."""

    def begin(self) -> None:
        self._seed = self._activations.random_seed()
        # A Replayer gives the original run id, so there only the patch's marker shows the reset.
        is_another = workflow.info().run_id != self._scopes.key_prefix
        if (is_another or workflow.unsafe.is_replaying()) and workflow.patched(
            names.FIRST_TASK_RESET_PATCH
        ):
            self._read_cut_off()

    async def execution(self) -> str:
        """Temporal's id for the execution that first came to this point of the history.

        A replay knows only the first id and the latest, so any other has to be recorded.
        """
        info, was_reset = workflow.info(), self._was_reset or self._is_new()
        if was_reset and patches.is_on(names.EXECUTION_PATCH):
            return str(await self._loop.control(names.FIND_EXECUTION))
        is_before_any = workflow.unsafe.is_replaying() and not was_reset
        return info.original_execution_run_id if is_before_any else info.run_id

    async def once_per_execution(self, work: Callable[[], Awaitable[None]]) -> None:
        """Do `work`, and again for each reset to the middle of it. The loop is not turning."""
        while True:
            seed = self._activations.random_seed()
            await work()
            is_same = seed == self._activations.random_seed()
            if is_same or not patches.is_on(names.EXECUTION_PATCH):
                return
            self._loop.ledger.change(self._loop.ledger.root, cut_off=True)

    def has_news(self) -> bool:
        """Not yet on looking ahead: a refused update would wake the loop, and a replay has none."""
        return self._is_new() and workflow.random_seed() == self._activations.random_seed()

    def _is_new(self) -> bool:
        """A new seed is the only sign that Temporal gives a workflow of a reset."""
        return self._seed not in (None, self._activations.random_seed())

    def notice(self) -> None:
        if self._is_new():
            self._seed, self._was_reset = self._activations.random_seed(), True
            if patches.is_on(names.RESET_PATCH):
                self._read_cut_off()
        self._refuse_repeats()

    def _refuse_repeats(self) -> None:
        ledger = self._loop.ledger
        for child in self._children:
            if lasting := resets.lasting_work(ledger, child):
                path = ledger.path(lasting)
                self._fail(f"it was reset to before {path}, which cannot be undone or done again")
        self._children = [child for child in self._children if child.live or child.unclean]

    def is_unwinding(self) -> bool:
        self._taken = [entry for entry in self._taken if self._loop.ledger.is_unwinding(entry)]
        return bool(self._taken)

    def _read_cut_off(self) -> None:
        loop, info, self._was_reset = self._loop, workflow.info(), True
        self._scopes.key_prefix = f"{info.original_execution_run_id}-{self._seed:x}"
        if not loop.frozen:
            loop.frozen = True
            loop.ledger.change(loop.ledger.root, cut_off=True)
            reading = loop.control(names.READ_CUT_OFF, start_to_close_timeout=READING)
            loop.follow(reading, self._take_over)

    def _take_over(self, reading: asyncio.Future[Any]) -> None:
        loop, now = self._loop, workflow.time()
        handover = Handover.model_validate(reading.result())
        old = Ledger.restore(handover.ledger)
        taken = resets.take_over(loop.ledger, old, now + loop.grace, patches.is_on)
        loop.frozen = False
        self._taken += taken.entries
        owned = list(filter(loop.ledger.owns, taken.entries))
        self._children += [entry for entry in owned if entry.kind == "delegation"]
        keys = {entry.key for entry in owned}
        for report in loop.agents.of_unknown_steps:
            if report.key in keys:
                apply_report(loop.ledger, report)
        Recovery(loop, taken.entries, handover.closed_at or now)
        loop.agents.watch_any_unattended()
        if taken.conflict is not None:
            self._fail(f"{taken.conflict}; reset it to an earlier event")
