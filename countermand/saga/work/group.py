"""gather, race and quorum: one mechanism, which wants `need` of its members to succeed."""

import inspect
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from countermand.model import limits
from countermand.model.entry import Entry, GroupEntry, RunEntry, only
from countermand.model.errors import UsageError, WorkFailed
from countermand.model.messages import SUPERSEDED
from countermand.model.values import Reason
from countermand.saga.run import RunState
from countermand.saga.work.base import Work

T = TypeVar("T")


class GroupWork(Work[T]):
    _entry: GroupEntry

    def __init__(
        self,
        run: RunState,
        call: str,
        members: Sequence[Work[Any]],
        *,
        need: int,
        limit: int | None,
        value: Callable[[dict[str, Any]], T],
    ) -> None:
        for member in members:
            if not isinstance(member, Work):
                if inspect.iscoroutine(member):
                    member.close()
                raise UsageError(
                    f"{call}() takes what step(), delegate() and branch() return, not a "
                    f"{type(member).__name__}; give a function of your own to branch(), and unpack "
                    "a list with *"
                )
        if limit is not None and not (isinstance(limit, int) and limit >= 1):
            raise UsageError(f"{call}(): limit must be 1 or more, not {limit!r}")
        contest = call != "gather"
        if contest and not (isinstance(need, int) and 1 <= need <= len(members)):
            raise UsageError(f"{call}() cannot get {need!r} results from {len(members)} members")
        super().__init__(run, None, call, kind="group", target=call, contest=contest)
        if limit is not None:
            self._fields["limit"] = limit
        self._members = members
        self._need = need
        self._limit = limit or len(members)
        self._result_of = value
        self._queued = deque(members)
        self._running: list[Work[Any]] = []
        self._leaving: list[Work[Any]] = []
        self._won: list[Work[Any]] = []
        self._failures: list[WorkFailed] = []

    def _open(self, parent: Entry) -> None:
        super()._open(parent)
        self._parent = parent
        if len(self._members) > limits.MEMBERS:
            self._run.overflow(f"one {self._entry.target} has over {limits.MEMBERS:,} members")
            return
        # All are entered before any starts, so that a bad name stops the whole call.
        for member in self._members:
            member._open(self._entry)

    def _start(self) -> None:
        if self._ledger.move(self._entry, "running"):
            self._run.scheduler.deciders.append(self._decide)

    def _decide(self) -> bool:
        ledger, entry = self._ledger, self._entry
        if entry.reason is not None:
            ledger.move(entry, "canceled")
            return True
        failed = self._count()
        if len(self._won) + len(self._running) + len(self._queued) < self._need:
            # Whoever awaits the group winds all of it down at once, its failed members included.
            for member in failed:
                ledger.change(member._entry, on_cancel="cancel")
            ledger.move(entry, "failed", error=str(self._failures[0]))
            return True
        for member in failed:
            member._give_up()
        self._leaving = [m for m in self._leaving + failed if ledger.is_unwinding(m._entry)]
        if len(self._won) >= self._need:
            return self._finish()
        while self._queued and len(self._running) + len(self._leaving) < self._limit:
            member = self._queued.popleft()
            self._running.append(member)
            if member._entry.phase == "queued":
                member._start()
            self._run.scheduler.wake()
        return False

    def _count(self) -> list[Work[Any]]:
        """Sort out the members that have been decided, and give those that failed."""
        failed = []
        for member in [each for each in self._running if each._entry.decided]:
            if not member._entry.succeeded:
                failed.append(member)
                self._failures.append(member._error())
            elif len(self._won) < self._need:
                self._won.append(member)
            else:
                continue  # It tied for the last place, and lost.
            self._running.remove(member)
        return failed

    def _finish(self) -> bool:
        losers = [*self._running, *self._queued]
        self._running, self._queued = [], deque()
        for loser in losers:
            note = f"the {self._entry.target} was decided without it"
            self._run.scheduler.abandon(loser._entry, Reason(code=SUPERSEDED, note=note))
        self._leaving += losers
        if any(self._ledger.is_unwinding(member._entry) for member in self._leaving):
            return False
        if self._entry.contest and not self._run.is_contender(self._parent):
            for winner in self._won:
                for entry in only(RunEntry, self._ledger.subtree(winner._entry)):
                    self._ledger.change(entry, provisional=False)
        return self._ledger.move(self._entry, "completed")

    def _error(self) -> WorkFailed:
        return self._failures[0] if self._entry.phase == "failed" else super()._error()

    def _value(self) -> T:
        won = self._won if self._entry.contest else self._members
        return self._result_of({member._entry.name: member._value() for member in won})
