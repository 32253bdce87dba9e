"""What a root has heard of its descendants' tasks, and how it tells those agents of a cancel."""

from datetime import timedelta
from typing import TYPE_CHECKING

from temporalio import workflow
from temporalio.common import RetryPolicy

from countermand.model import names
from countermand.model.calls import Call, RootCancel
from countermand.model.entry import Entry
from countermand.model.messages import Batch, Job, Tips
from countermand.saga import payloads

if TYPE_CHECKING:
    from countermand.saga.engine import Engine

_NAMED = 100
"""They go in the reason of a cancel, which must stay small."""


class TipOffs:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._tasks: dict[str, tuple[str, Call]] = {}
        self._told: dict[str, list[str]] = {}

    def take(self, tips: Tips) -> None:
        self._tasks |= {call.key: (tips.via, call) for call in tips.live}
        for key in tips.ended:
            self._tasks.pop(key, None)

    def told_below(self, child: Entry) -> list[str]:
        """Tasks that may be below `child`, and whose agents the root is telling."""
        desk = self._engine.desk
        others = [key for key in desk.told_by_root if key not in self._engine.ledger.entries]
        return self._told.get(child.key, others)[:_NAMED]

    def tell(self) -> int:
        """Nothing waits for this. The memo says why, for the watchers that see its effect."""
        ledger = self._engine.ledger
        root = ledger.root
        stop = {"reason": root.reason, "stop_by": root.stop_by}
        jobs = []
        for via, call in self._tasks.values():
            if via in ledger.entries and ledger.entries[via].live:
                jobs.append(Job(action="stop", call=call.model_copy(update=stop)))
                self._told.setdefault(via, []).append(call.key)
        if not jobs:
            return 0
        cancel = RootCancel.model_validate({**stop, "time": workflow.time()})
        workflow.upsert_memo({names.TOLD: cancel.plain()})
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
