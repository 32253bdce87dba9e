"""Asks workers whether the attempts that nobody saw end are over.

Silence proves nothing, for a worker may be frozen. It takes that worker's own word, or the word of
another on its host that its process is gone.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError

from countermand.model import names, unseen
from countermand.model.entry import ActionEntry, Entry, only
from countermand.model.unseen import WorkerName
from countermand.model.values import UnseenAttempt
from countermand.saga import patches
from countermand.saga.scheduler import Scheduler

_ANSWER = timedelta(seconds=3)
_READING = timedelta(minutes=5)


class UnseenAttempts:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._ledger = scheduler, scheduler.ledger
        self.is_asking = False

    def worth_asking(self, faults: Iterable[Entry]) -> list[ActionEntry]:
        found = [e for e in only(ActionEntry, faults) if e.unseen_attempts or unseen.workers_of(e)]
        return found if found and patches.is_on(names.TRACE_PATCH) else []

    def ask(self, entries: list[ActionEntry]) -> None:
        def done(asking: asyncio.Future[Any]) -> None:
            self.is_asking = False
            asking.result()

        if entries and not self.is_asking:
            self.is_asking = True
            self._scheduler.follow(self._ask(entries), done)

    async def _ask(self, entries: list[ActionEntry]) -> None:
        await self._find_workers(entries)
        by_worker = defaultdict[WorkerName, list[ActionEntry]](list)
        for entry in entries:
            for worker in unseen.workers_of(entry):
                by_worker[worker].append(entry)
        await asyncio.gather(*(self._ask_after(*each) for each in by_worker.items()))

    async def _find_workers(self, entries: list[ActionEntry]) -> None:
        by_history = defaultdict[tuple[str, str], list[ActionEntry]](list)
        for entry in entries:
            for attempt in entry.unseen_attempts:
                if attempt.run and attempt.execution:
                    by_history[attempt.run, attempt.execution].append(entry)
        for (run, execution), steps in by_history.items():
            found = await self._scheduler.control(
                names.FIND_WORKERS,
                run,
                execution,
                [step.key for step in steps],
                start_to_close_timeout=_READING,
            )
            for step in steps:
                attempt = UnseenAttempt(run=run, execution=execution)
                unseen.trace(self._ledger, step, attempt, found.get(step.key))

    async def _ask_after(self, worker: WorkerName, entries: list[ActionEntry]) -> None:
        queue = self._scheduler.task_queue
        its_host = names.host_queue(names.control_queue(queue), worker.host)
        if await _call(names.IS_GONE, its_host, worker.process):
            for entry in entries:
                unseen.note_gone(self._ledger, entry, worker)
        elif steps := {entry.key: entry for entry in entries if entry.unseen_attempts}:
            its_own = names.holder_queue(queue, str(worker))
            for key in await _call(names.ENDED_ATTEMPTS, its_own, list(steps)) or ():
                unseen.note_ended(self._ledger, steps[key], worker)


async def _call(name: str, task_queue: str, argument: object) -> Any:
    """None if no worker answers."""
    with contextlib.suppress(ActivityError):
        return await workflow.execute_activity(
            name,
            argument,
            task_queue=task_queue,
            schedule_to_start_timeout=_ANSWER,
            start_to_close_timeout=2 * _ANSWER,
            retry_policy=RetryPolicy(maximum_attempts=1),
            summary=name.removeprefix(names.PREFIX).replace("-", " "),
        )
    return None
