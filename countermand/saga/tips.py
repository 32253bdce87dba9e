"""What a root has heard of its descendants' tasks, and how it tells those agents of a cancel."""

from datetime import timedelta
from typing import TYPE_CHECKING

from temporalio.common import RetryPolicy

from countermand.model import names
from countermand.model.calls import Call
from countermand.model.messages import Batch, Job, Tips
from countermand.saga import payloads

if TYPE_CHECKING:
    from countermand.saga.engine import Engine


class TipOffs:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._tasks: dict[str, tuple[str, Call]] = {}

    def take(self, tips: Tips) -> None:
        self._tasks |= {call.key: (tips.via, call) for call in tips.live}
        for key in tips.ended:
            self._tasks.pop(key, None)

    def tell(self) -> int:
        """Nothing waits for this, and nothing is concluded from it."""
        ledger = self._engine.ledger
        stop = {"reason": ledger.root.reason, "stop_by": ledger.root.stop_by}
        jobs = [
            Job(action="stop", call=call.model_copy(update=stop))
            for via, call in self._tasks.values()
            if via in ledger.entries and ledger.entries[via].live
        ]
        if not jobs:
            return 0
        argument = payloads.pack(Batch(jobs=jobs).plain())
        self._engine.activity(
            names.TELL,
            lambda _: None,
            arg=argument,
            summary=f"tell {len(jobs)} agents of child delegations",
            task_queue=names.control_queue(self._engine.task_queue),
            schedule_to_close_timeout=timedelta(seconds=30),
            retry_policy=RetryPolicy(maximum_attempts=1),
        )
        return payloads.cost(argument)
