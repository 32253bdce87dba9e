"""Asks workers whether the attempts that nobody saw end are over.

Silence proves nothing, for a worker may be frozen. It takes that worker's own word, or the word of
another on its host that its process is gone.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError

from countermand.model import names, unseen
from countermand.model.entry import ActionEntry, Entry, StepEntry, only
from countermand.model.unseen import WorkerName
from countermand.model.values import UnseenAttempt
from countermand.saga import patches
from countermand.saga.scheduler import Scheduler

_ANSWER = timedelta(seconds=3)
_READING = timedelta(minutes=5)


class UnseenAttempts:
    def __init__(self, scheduler: Scheduler, give_up_on: Callable[[StepEntry], None]) -> None:
        self._scheduler, self._ledger = scheduler, scheduler.ledger
        self._give_up_on = give_up_on
        self._left: dict[str, list[str] | None] = {}
        """By step left in flight: the workers that may still have it. None if that is not known."""
        self.is_asking = False

    def worth_asking(self, faults: Iterable[Entry]) -> list[ActionEntry]:
        found = [e for e in only(ActionEntry, faults) if e.unseen_attempts or unseen.workers_of(e)]
        return found if found and patches.is_on(names.TRACE_PATCH) else []

    def left_in_flight(self, faults: Iterable[Entry]) -> list[StepEntry]:
        """A closed run's live steps, whose time need not be waited out if they are over."""
        found = [
            step
            for step in only(StepEntry, faults)
            if step.live and step.raw in (None, "activity") and step.attempt is None
            if self._left.get(step.key, []) is not None
        ]
        return found if found and patches.is_on(names.LEFT_ATTEMPTS_PATCH) else []

    def ask(self, entries: list[ActionEntry], left: list[StepEntry]) -> None:
        def done(asking: asyncio.Future[Any]) -> None:
            self.is_asking = False
            asking.result()

        if (entries or left) and not self.is_asking:
            self.is_asking = True
            self._scheduler.follow(self._ask(entries, left), done)

    async def _ask(self, entries: list[ActionEntry], left: list[StepEntry]) -> None:
        if left:
            await self._ask_after_left(left)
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
            found = await self._workers_in(run, execution, [step.key for step in steps])
            for step in steps:
                attempt = UnseenAttempt(run=run, execution=execution)
                unseen.trace(self._ledger, step, attempt, found.get(step.key))

    async def _ask_after(self, worker: WorkerName, entries: list[ActionEntry]) -> None:
        if await self._is_gone(worker):
            for entry in entries:
                unseen.note_gone(self._ledger, entry, worker)
        elif steps := {entry.key: entry for entry in entries if entry.unseen_attempts}:
            for key in await self._ended_at(worker, list(steps)):
                unseen.note_ended(self._ledger, steps[key], worker)

    async def _ask_after_left(self, steps: list[StepEntry]) -> None:
        root = self._ledger.root
        if new := [step.key for step in steps if step.key not in self._left]:
            found = await self._workers_in(root.owner, root.execution, new)
            self._left |= {key: found.get(key) for key in new}
        by_worker = defaultdict[str, list[str]](list)
        for step in steps:
            for name in self._left[step.key] or ():
                by_worker[name].append(step.key)

        async def ask(name: str, keys: list[str]) -> None:
            if worker := WorkerName.read(name):
                is_gone = await self._is_gone(worker)
                for key in keys if is_gone else await self._ended_at(worker, keys):
                    self._left[key] = [each for each in self._left[key] or () if each != name]

        await asyncio.gather(*(ask(*each) for each in by_worker.items()))
        for step in steps:
            if step.live and self._left[step.key] == []:
                self._give_up_on(step)

    async def _workers_in(self, run: str, execution: str | None, keys: list[str]) -> Any:
        return await self._scheduler.control(
            names.FIND_WORKERS, run, execution, keys, start_to_close_timeout=_READING
        )

    async def _is_gone(self, worker: WorkerName) -> bool:
        its_host = names.host_queue(names.control_queue(self._scheduler.task_queue), worker.host)
        return bool(await _call(names.IS_GONE, its_host, worker.process))

    async def _ended_at(self, worker: WorkerName, keys: list[str]) -> list[str]:
        its_own = names.holder_queue(self._scheduler.task_queue, str(worker))
        return list(await _call(names.ENDED_ATTEMPTS, its_own, keys) or ())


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
