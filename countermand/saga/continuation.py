"""Carries a ledger on into a new history, with Temporal's continue-as-new.

A run does so when its code asks. A run or a follow-up also does so by itself, if its undos take
more events than one history holds. Temporal refuses the command if a cancel has arrived unseen.
"""

from typing import Any, NoReturn

from temporalio import workflow

from countermand.model import limits, names
from countermand.model.ledger import Ledger
from countermand.model.messages import Continued
from countermand.model.winddown import owes_undo
from countermand.saga import legacy, payloads

_NOT_CARRIED = (names.JOURNAL, names.VALUES)


def continued() -> Continued | None:
    """What the previous execution has left in this one's memo."""
    memo = workflow.memo_value(names.CONTINUED, None) if workflow.info().continued_run_id else None
    return Continued.model_validate(memo) if memo else None


def first_start() -> float:
    before = continued()
    return before.started if before else workflow.info().workflow_start_time.timestamp()


def is_out_of_room(ledger: Ledger) -> bool:
    """Whether the whole run is being undone, and the rest of that needs a new history."""
    info, root = workflow.info(), ledger.root
    is_full = (
        info.get_current_history_length() > limits.LAST_EVENTS
        or info.get_current_history_size() > limits.LAST_BYTES
    )
    is_the_runs = is_full and root.key in ledger.unwinding and not root.live
    owned = filter(ledger.owns, ledger.entries.values())
    return is_the_runs and any(map(owes_undo, owned)) and legacy.is_current()


def go_on(ledger: Ledger, rest: dict[str, Any], count: int = 0) -> NoReturn:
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
    )
