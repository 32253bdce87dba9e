"""Carries a ledger on into a new history, with Temporal's continue-as-new.

A run does so when its code asks. A run or a follow-up also does so by itself, if its undos take
more events than one history holds. Temporal refuses the command if a cancel has arrived unseen.
"""

from typing import Any, NoReturn

from temporalio import workflow

from countermand.model import limits, names
from countermand.model.entry import ActionEntry
from countermand.model.ledger import Ledger
from countermand.model.messages import Continued
from countermand.model.winddown import owes_undo
from countermand.saga import patches, payloads

_NOT_CARRIED = (names.JOURNAL, names.VALUES)
_UPGRADE = workflow.ContinueAsNewVersioningBehavior.AUTO_UPGRADE


def continued() -> Continued | None:
    """What the previous execution has left in this one's memo."""
    memo = workflow.memo_value(names.CONTINUED, None) if workflow.info().continued_run_id else None
    return Continued.model_validate(memo) if memo else None


def first_start() -> float:
    before = continued()
    return before.started if before else workflow.info().workflow_start_time.timestamp()


def is_out_of_room(ledger: Ledger) -> bool:
    """Whether the run's code has ended, and the rest of its undos need a new history."""
    info, root = workflow.info(), ledger.root
    is_full = (
        info.get_current_history_length() > limits.LAST_EVENTS
        or info.get_current_history_size() > limits.LAST_BYTES
    )
    if not is_full or root.live:
        return False
    owned = ledger.owned(ActionEntry)
    if root.key in ledger.unwinding and any(map(owes_undo, owned)):
        return patches.is_on(names.NEW_HISTORY_PATCH)
    return root.settled_at is not None and any(entry.undo_retry for entry in owned)


def go_on(ledger: Ledger, rest: dict[str, Any], count: int = 0, upgrade: bool = False) -> NoReturn:
    """The next execution's one argument is `rest`, with the ledger under the key `ledger`."""
    before = continued()
    about = Continued(
        root=ledger.root,
        started=first_start(),
        number=before.number + 1 if before else 1,
        count=count,
    )
    memo = {key: workflow.memo_value(key) for key in workflow.memo() if key not in _NOT_CARRIED}
    workflow.continue_as_new(
        payloads.pack({**rest, "ledger": ledger.snapshot().plain()}),
        memo={**memo, names.CONTINUED: about.plain()},
        initial_versioning_behavior=_UPGRADE if upgrade else None,
    )
