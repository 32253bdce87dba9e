"""Notices that Temporal has reset this run, and winds down what the reset cut off."""

import asyncio
from typing import Any

from temporalio import workflow

from countermand.addons.resets import rules
from countermand.model import names
from countermand.model.entry import Entry, RunEntry, only
from countermand.model.ledger import Ledger
from countermand.model.messages import Handover
from countermand.model.reports import apply_report
from countermand.saga import patches
from countermand.saga.recovery import READING, Recovery
from countermand.saga.run import RunHooks, RunState, StartFollowUp


class Resets(RunHooks):
    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._scheduler, self._activations = run.scheduler, run.activations
        run.scheduler.wake_when.append(self._has_news)
        run.scheduler.hold_when.append(self._is_unwinding)
        self._seed: int | None = None
        self._was_reset = False
        """Whether the history so far has a reset."""
        self._taken: list[Entry] = []
        self._children: list[RunEntry] = []
        """The child delegations that were cut off, while more may be learned of them."""

    def begin(self) -> None:
        self._seed = self._activations.random_seed()
        # A Replayer gives the original run id, so there only the patch's marker shows the reset.
        is_another = workflow.info().run_id != self.run.scopes.key_prefix
        if (is_another or workflow.unsafe.is_replaying()) and workflow.patched(
            names.FIRST_TASK_RESET_PATCH
        ):
            self._read_cut_off()

    async def _execution(self) -> str:
        """Temporal's id for the execution that first came to this point of the history.

        A replay knows only the first id and the latest, so any other has to be recorded.
        """
        info, was_reset = workflow.info(), self._was_reset or self._is_new()
        if was_reset and patches.is_on(names.EXECUTION_PATCH):
            return str(await self._scheduler.control(names.FIND_EXECUTION))
        is_before_any = workflow.unsafe.is_replaying() and not was_reset
        return info.original_execution_run_id if is_before_any else info.run_id

    def around_follow_up(self, start: StartFollowUp) -> StartFollowUp:
        """After a reset to this very moment, a second follow-up takes over from the first."""

        async def once_per_execution(_: str) -> None:
            while True:
                seed = self._activations.random_seed()
                await start(await self._execution())
                is_same = seed == self._activations.random_seed()
                if is_same or not patches.is_on(names.EXECUTION_PATCH):
                    return
                self.run.ledger.change(self.run.root, cut_off=True)

        return once_per_execution

    def _has_news(self) -> bool:
        """Not yet on looking ahead: a refused update would wake the loop, and a replay has none."""
        return self._is_new() and workflow.random_seed() == self._activations.random_seed()

    def _is_new(self) -> bool:
        """A new seed is the only sign that Temporal gives a workflow of a reset."""
        return self._seed not in (None, self._activations.random_seed())

    def review(self) -> None:
        if self._is_new():
            self._seed, self._was_reset = self._activations.random_seed(), True
            if patches.is_on(names.RESET_PATCH):
                self._read_cut_off()
        self._refuse_repeats()

    def _refuse_repeats(self) -> None:
        ledger = self.run.ledger
        for child in self._children:
            if lasting := rules.lasting_work(ledger, child):
                path = ledger.path(lasting)
                self.run.fail(
                    f"it was reset to before {path}, which cannot be undone or done again"
                )
        self._children = [child for child in self._children if child.live or child.unclean]

    def _is_unwinding(self) -> bool:
        self._taken = [entry for entry in self._taken if self.run.ledger.is_unwinding(entry)]
        return bool(self._taken)

    def _read_cut_off(self) -> None:
        scheduler, info, self._was_reset = self._scheduler, workflow.info(), True
        self.run.scopes.key_prefix = f"{info.original_execution_run_id}-{self._seed:x}"
        if self not in scheduler.frozen:
            scheduler.frozen.add(self)
            scheduler.ledger.change(scheduler.ledger.root, cut_off=True)
            reading = scheduler.control(names.READ_CUT_OFF, start_to_close_timeout=READING)
            scheduler.follow(reading, self._take_over)

    def _take_over(self, reading: asyncio.Future[Any]) -> None:
        scheduler, now = self._scheduler, workflow.time()
        handover = Handover.model_validate(reading.result())
        old = Ledger.restore(handover.ledger)
        taken = rules.take_over(scheduler.ledger, old, now + scheduler.grace, patches.is_on)
        scheduler.frozen.remove(self)
        self._taken += taken.entries
        owned = list(filter(scheduler.ledger.owns, taken.entries))
        self._children += only(RunEntry, owned)
        keys = {entry.key for entry in owned}
        for report in self.run.agents.of_unknown_steps:
            if report.key in keys:
                apply_report(scheduler.ledger, report)
        Recovery(self.run.loop, taken.entries, handover.closed_at or now)
        self.run.agents.watch_any_unattended()
        if taken.conflict is not None:
            self.run.fail(f"{taken.conflict}; reset it to an earlier event")
