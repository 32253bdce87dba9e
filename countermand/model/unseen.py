"""Attempts that nobody saw end, and which workers could yet say that they have.

A step is `unseen` until each such attempt is known to be over. That can be learned only if the run
knows of them all, so one that cannot be traced to a worker empties `unseen_attempts` for good.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from countermand.model.entry import ActionEntry
from countermand.model.ledger import Ledger
from countermand.model.values import UnseenAttempt

_NAME = r"(.*)-([0-9a-f]{12})-([0-9a-f]{4})"
_IDENTITY_BYTES = 190
"""Temporal builds the name of a task queue on a worker's identity."""


class WorkerName(NamedTuple):
    host: str
    process: str
    number: str
    """Tells apart the workers of one process."""

    def __str__(self) -> str:
        return "-".join(self)

    @classmethod
    def read(cls, text: str) -> Self | None:
        """From the name itself, a worker's identity, or the id of an overrun."""
        found = re.fullmatch(_NAME, text) or re.fullmatch(rf".* \[{_NAME}\]", text)
        return cls(*found.groups()) if found else None

    def added_to(self, text: str) -> str:
        marked = f"{text} [{self}]"
        return marked if len(marked.encode()) <= _IDENTITY_BYTES else text


def held_by(workers: Iterable[str]) -> list[UnseenAttempt]:
    return [UnseenAttempt(worker=worker) for worker in dict.fromkeys(workers)]


def note_unseen(ledger: Ledger, entry: ActionEntry, attempts: Sequence[UnseenAttempt] = ()) -> None:
    """Give no `attempts` for one that cannot be traced."""
    known = entry.unseen_attempts
    is_traced = attempts and (known or not entry.unseen)
    both = known + [each for each in attempts if each not in known]
    ledger.change(entry, unseen=True, unseen_attempts=both if is_traced else [])


def trace(
    ledger: Ledger, entry: ActionEntry, attempt: UnseenAttempt, workers: list[str] | None
) -> None:
    """Note the workers that a history names. None is that it does not name them all."""
    if attempt not in entry.unseen_attempts:
        return
    if workers is None:
        note_unseen(ledger, entry)
        return
    if workers:
        note_unseen(ledger, entry, held_by(workers))
    _strike(ledger, entry, attempt)


def note_ended(ledger: Ledger, entry: ActionEntry, worker: WorkerName) -> None:
    """That worker has no attempt at it, and will begin none."""
    if (attempt := UnseenAttempt(worker=str(worker))) in entry.unseen_attempts:
        _strike(ledger, entry, attempt)


def note_gone(ledger: Ledger, entry: ActionEntry, worker: WorkerName) -> None:
    """That worker's process has ended, and so have its threads."""
    note_ended(ledger, entry, worker)
    ended = {id: True for id in entry.overruns if WorkerName.read(id) == worker}
    ledger.change(entry, overruns=entry.overruns | ended)


def workers_of(entry: ActionEntry) -> list[WorkerName]:
    """Those that may have an attempt at it, or at its undo."""
    named = [each.worker or "" for each in entry.unseen_attempts]
    named += [id for id, has_ended in entry.overruns.items() if not has_ended]
    return [worker for name in named if (worker := WorkerName.read(name))]


def _strike(ledger: Ledger, entry: ActionEntry, attempt: UnseenAttempt) -> None:
    left = [each for each in entry.unseen_attempts if each != attempt]
    ledger.change(entry, unseen=bool(left), unseen_attempts=left)
