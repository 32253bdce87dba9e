"""The phases of a ledger entry, and every move between them.

Anything that a delegation does is an entry: a step, an agent's task, a child delegation, a branch,
a gather, a question, and the run itself. All share one life:

    queued     nothing has left the workflow, so nothing can have happened
    starting   it has been sent, but there is no handle on it yet: it may have happened
    running    there is a handle: an activity, a task id, a child workflow, a coroutine
    waiting    for a person
    completed, failed, canceled    it has ended, and may have had an effect
    unsent     it has ended, and certainly had none

News can come twice, late and out of order. A move that the table lacks is such news, and is
dropped: that is what makes an end final.

Whether an entry is still wanted is no phase. That is its `reason`, which is set once and stays.
"""

from typing import Literal

Phase = Literal[
    "queued", "starting", "running", "waiting", "completed", "failed", "canceled", "unsent"
]

LIVE: frozenset[Phase] = frozenset({"starting", "running", "waiting"})
HAPPENED: frozenset[Phase] = frozenset({"completed", "failed", "canceled"})
ENDED: frozenset[Phase] = HAPPENED | {"unsent"}

MOVES: dict[Phase, frozenset[Phase]] = {
    # A send that is queued to be repeated can still hear from the first attempt.
    "queued": LIVE | ENDED,
    "starting": ENDED | {"queued", "running", "waiting"},
    # `unsent`: a step says that it had no effect, or was withdrawn before it left the workflow.
    "running": ENDED | {"queued", "waiting"},
    "waiting": HAPPENED | {"running"},
    "completed": frozenset(),
    "failed": frozenset(),
    "canceled": frozenset(),
    "unsent": frozenset(),
}
