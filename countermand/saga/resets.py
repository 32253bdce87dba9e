"""Notices that Temporal has reset this run, and winds down what the reset cut off."""

import asyncio
from typing import TYPE_CHECKING, Any

from temporalio import workflow

from countermand.model import names, resets
from countermand.model.entry import Entry
from countermand.model.ledger import Ledger
from countermand.model.messages import Handover
from countermand.saga.recovery import READING, Recovery

if TYPE_CHECKING:
    from countermand.saga.state import RunState


class Resets:
    def __init__(self, run: "RunState") -> None:
        self._run = run
        self.keys = workflow.info().original_execution_run_id
        """What new entries' keys begin with. A reset changes it, for the old keys get undone."""
        self._seed: int | None = None
        self._taken: list[Entry] = []

    def begin(self) -> None:
        info = workflow.info()
        self._seed = workflow.random_seed()
        if info.run_id != self.keys and workflow.patched(names.FIRST_TASK_RESET_PATCH):
            self._read_cut_off()

    def has_news(self) -> bool:
        """A new seed is the only sign that Temporal gives a workflow of a reset."""
        return self._seed not in (None, workflow.random_seed())

    def notice(self) -> None:
        if self.has_news():
            self._seed = workflow.random_seed()
            if workflow.patched(names.RESET_PATCH):
                self._read_cut_off()

    def is_unwinding(self) -> bool:
        self._taken = [entry for entry in self._taken if self._run.ledger.is_unwinding(entry)]
        return bool(self._taken)

    def _read_cut_off(self) -> None:
        run, info = self._run, workflow.info()
        self.keys = f"{info.original_execution_run_id}-{self._seed:x}"
        if not run.frozen:
            run.frozen = True
            run.ledger.change(run.root, cut_off=True)
            reading = run.control(names.READ_CUT_OFF, start_to_close_timeout=READING)
            run.follow(reading, self._take_over)

    def _take_over(self, reading: asyncio.Future[Any]) -> None:
        run, now = self._run, workflow.time()
        handover = Handover.model_validate(reading.result())
        taken = resets.take_over(run.ledger, Ledger.restore(handover.ledger), now + run.grace)
        run.frozen = False
        self._taken += taken.entries
        Recovery(run, taken.entries, handover.closed_at or now)
        if taken.conflict is not None:
            run.fail(f"{taken.conflict}; reset it to an earlier event")
