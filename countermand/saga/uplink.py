"""What a child delegation tells its parent: its spend, its questions, and at last its ledger."""

import contextlib
from typing import TYPE_CHECKING

from temporalio import workflow
from temporalio.exceptions import FailureError

from countermand.model import limits, names, winddown
from countermand.model.ledger import Snapshot
from countermand.model.messages import Link, Notice
from countermand.model.outcome import is_asking, undo_values

if TYPE_CHECKING:
    from countermand.saga.run import Run

_RENEW_EVERY = 5.0
_UNPACED = 100


class Uplink:
    def __init__(self, run: "Run", link: Link, parent: workflow.ParentInfo) -> None:
        self._run = run
        self._link = link
        self._parent = workflow.get_external_workflow_handle(
            parent.workflow_id, run_id=parent.run_id
        )
        self._said = Notice(key=link.key)
        self._lease: float | None = None
        self._count = 0
        self._busy = False
        self._awaited = False

    def update(self) -> None:
        """Say what has changed. One notice is in flight at a time, so they arrive in order."""
        if self._busy:
            return
        ledger = self._run.ledger
        spent = ledger.spent(ledger.root) if self._link.metered else None
        notice = Notice(
            key=self._link.key,
            spend=spent if spent and spent.plain() else None,
            asking=is_asking(ledger),
            lease=self._lease,
        )
        if notice != self._said:
            self._said, self._busy = notice, True
            self._count += 1
            self._run.follow(self._parent.signal(names.NOTICE, notice.plain()), self._sent)

    def _sent(self, _: object) -> None:
        def free() -> None:
            self._busy = False

        pause = limits.flush_interval(self._count) if self._count > _UNPACED else 0
        self._run.at(workflow.time() + pause, free)

    def awaited_until(self, stop_by: float) -> None:
        """The parent stops waiting at `stop_by`, unless it hears that the undos are under way."""

        def renew() -> None:
            if self._run.ledger.root.reason is not None:
                self._lease = workflow.time() + winddown.LEASE
            self._run.at(workflow.time() + _RENEW_EVERY, renew)

        if not self._awaited:
            self._awaited = True
            self._run.at(stop_by, renew)

    async def send(self, notice: Notice) -> None:
        # A parent that has closed reads the same from this run's history.
        with contextlib.suppress(FailureError):
            await self._parent.signal(names.NOTICE, notice.plain())

    def last_notice(self, snapshot: Snapshot) -> Notice:
        """The settled ledger, with only those values that the parent's undos may need."""
        ledger, entries = self._run.ledger, []
        for entry in snapshot.entries:
            values: dict[str, object] = {"input": None, "result": None}
            adoptable = self._link.adopt and (self._link.contender or ledger.owns(entry))
            if adoptable and entry.undo and entry.reason is None:
                values = undo_values(ledger, entry)
            entries.append(entry.model_copy(update=values))
        return Notice(key=self._link.key, ledger=snapshot.model_copy(update={"entries": entries}))
