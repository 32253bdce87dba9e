"""Hands a run's journal to a replay of it. Temporal shows workflow code none of its own memos."""

from collections.abc import Iterator
from contextlib import contextmanager

from temporalio import workflow

from countermand.model.errors import Unavailable, describe
from countermand.model.ledger import Page
from countermand.model.recorded import Recorded

Journal = list[Page] | Exception
"""The pages, or why they could not be read."""

_offered: dict[str, list[Journal]] = {}
"""By execution. Two workers in one process may replay the same one at once."""


@contextmanager
def offering(execution: str, journal: Journal) -> Iterator[None]:
    _offered.setdefault(execution, []).append(journal)
    try:
        yield
    finally:
        _offered[execution].remove(journal)
        if not _offered[execution]:
            del _offered[execution]


def recorded() -> Recorded:
    """Without its journal the workflow task fails, and Temporal tries it again."""
    if not workflow.unsafe.is_replaying():
        return Recorded()
    offered = list(_offered.get(workflow.info().run_id, ()))
    if read := [each for each in offered if isinstance(each, list)]:
        longest = max(read, key=len)
        return Recorded(longest)
    why = next((describe(each) for each in offered if isinstance(each, Exception)), None)
    raise Unavailable(f"its journal was not read: {why or 'a replay needs CountermandPlugin'}")
