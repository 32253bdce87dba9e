"""Hands a run's journal to a replay of it. Temporal shows workflow code none of its own memos."""

from collections.abc import Iterator
from contextlib import contextmanager

from temporalio import workflow

from countermand.model.errors import Unavailable, describe
from countermand.model.journal import Write

Journal = list[Write] | Exception
"""The journal, or why it could not be read."""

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


def offered(execution: str) -> list[Write] | None:
    """None if no worker has seen a need to read it.

    If it could not be read, the workflow task fails, and Temporal tries it again.
    """
    journals = list(_offered.get(execution, ()))
    if read := [each for each in journals if isinstance(each, list)]:
        return max(read, key=len)
    if failure := next((each for each in journals if isinstance(each, Exception)), None):
        raise Unavailable(f"its journal was not read: {describe(failure)}")
    return None


def at_start() -> list[Write]:
    if not workflow.unsafe.is_replaying():
        return []
    if (writes := offered(workflow.info().run_id)) is None:
        raise Unavailable("its journal was not read: a replay needs CountermandPlugin")
    return writes
