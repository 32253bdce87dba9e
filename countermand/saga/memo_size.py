"""Keeps a workflow's memo small enough for Temporal's listing to hold it.

On MySQL that is 65,535 bytes, and a workflow with more is listed as it last was, or not at all. The
listing gets only what the memo holds at the end of a workflow task, and history gets every write.
So a large write is followed at once by a small one, and readers take the large one from history.
"""

from typing import Any

from temporalio import workflow

from countermand.model import limits, names
from countermand.model.ledger import FORMAT, Page

_ELASTIC = (names.JOURNAL, names.VALUES, names.A2A_PARTS, names.LEDGER, names.OUTCOME)
"""In the order in which they are given up."""


def is_too_large() -> bool:
    return sum(_sizes().values()) > limits.MEMO_BYTES


def abridge() -> None:
    """It is one command, whatever the sizes are."""
    sizes, changes = _sizes(), dict[str, Any]({names.ABRIDGED: True})
    for key in list(sizes):
        if sum(sizes.values()) > limits.MEMO_BYTES:
            changes[key] = _in_place_of(key)
            del sizes[key]
    workflow.upsert_memo(changes)


def _sizes() -> dict[str, int]:
    """Of those that are not in the store."""
    memo = workflow.info().raw_memo
    sizes = {key: memo[key].ByteSize() for key in _ELASTIC if key in memo}
    return {key: size for key, size in sizes.items() if size < limits.INLINE_BYTES}


def _in_place_of(key: str) -> dict[str, Any]:
    if key in (names.JOURNAL, names.VALUES):
        return Page(format=FORMAT).plain()
    if key == names.OUTCOME:
        outcome = workflow.memo_value(key)
        return {names.IN_HISTORY: True, "state": outcome["state"], "clean": outcome["clean"]}
    return {names.IN_HISTORY: True}
