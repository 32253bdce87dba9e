"""The workflows that order a conversation and rewind it, and a run's wait for its turn."""

import asyncio
import contextlib
from typing import Any

from pydantic import ValidationError
from temporalio import workflow
from temporalio.exceptions import FailureError

from countermand.addons.conversations.rules import (
    Change,
    Earlier,
    Key,
    Place,
    Queue,
    RewindOrder,
    Rewound,
    Way,
)
from countermand.model import names
from countermand.saga.recovery import READING
from countermand.saga.run import RunHooks, RunState
from countermand.saga.scheduler import patiently
from countermand.saga.services import tell
from countermand.saga.versioning import service_workflow


@service_workflow(names.CONVERSATION, sandboxed=False)
class Conversation:
    """Each execution passes one turn on. It never ends, or it could not tell that it has a past."""

    @workflow.init
    def __init__(self, given: dict[str, Any]) -> None:
        self._queue = Queue.model_validate(given)
        self._told: set[str] = set()
        self._has_news = False

    @workflow.signal(name=names.CLAIM)
    def change(self, change: dict[str, Any]) -> None:
        self._has_news = True
        with contextlib.suppress(ValidationError):
            self._queue.take(Change.model_validate(change))

    @workflow.run
    async def run(self, given: dict[str, Any]) -> None:
        queue, info = self._queue, workflow.info()
        await workflow.wait_condition(
            lambda: bool(queue.waiting) or info.is_continue_as_new_suggested()
        )
        if queue.waiting:
            first = queue.waiting[0].run
            asked = queue.model_copy(update={"waiting": queue.waiting[:1]})
            way = asyncio.ensure_future(patiently(names.MAKE_WAY, info.task_queue, asked.plain()))
            while not way.done():
                await self._send_cancels()
                await workflow.wait_condition(lambda: way.done() or self._has_news)
            if queue.pass_on(first, Way.model_validate(way.result())):
                await self._send_cancels()
                before = queue.model_copy(update={"past": queue.past[:-1], "waiting": []})
                await tell(first, names.TURN, before.plain())
        workflow.continue_as_new(queue.plain())

    async def _send_cancels(self) -> None:
        self._has_news, due = False, {}
        for run, cancel in self._queue.cancels().items():
            place = self._queue.place_of(run)
            if run not in self._told and (
                not place or (place.execution and not place.is_cancelled)
            ):
                self._told.add(run)
                due[run] = cancel.plain()
                if place is not None:
                    place.is_cancelled = True
        await asyncio.gather(*(tell(run, names.CANCEL, each) for run, each in due.items()))


async def _claim(key: Key, **place: Any) -> None:
    """The client has claimed the same, unless the run came by another way."""
    info = workflow.info()
    claim = Place(
        run=info.workflow_id, execution=info.first_execution_run_id, time=workflow.time(), **place
    )
    change = Change(claim=claim).plain()
    try:
        await workflow.get_external_workflow_handle(key.id).signal(names.CLAIM, change)
    except FailureError:
        await patiently(names.JOIN_CONVERSATION, info.task_queue, key.plain(), change)


class TakingTurns(RunHooks):
    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self.key = Key.of(run.root.target, run.options)
        self.loops = 0
        """How many records its code has begun."""
        self.earlier_texts: set[str] = set()
        self.own_texts: set[str] = set()
        """By these a loop knows which of the messages that it is given are on record already."""
        self._queue: dict[str, Any] | None = None
        self._earlier: Earlier | None = None

    def begin(self) -> None:
        if self.key is not None:
            workflow.set_signal_handler(names.TURN, self._take_turn)

    def _take_turn(self, queue: dict[str, Any]) -> None:
        self._queue = queue
        self.run.scheduler.wake()

    async def before_code(self) -> None:
        if self.key is None or self.run.root.reason is not None:
            return
        scheduler = self.run.scheduler
        scheduler.follow(_claim(self.key, when_busy=self.run.options.when_busy or "queue"))
        await scheduler.until(lambda: self._queue)
        await self.earlier()
        workflow.upsert_memo({names.HAS_EARLIER: True})

    async def earlier(self) -> Earlier:
        """After continuing as new there is no queue, and the run reads its own copy again."""
        scheduler = self.run.scheduler
        if self._earlier is None:
            await self.run.enter()
            read = scheduler.control(
                names.READ_EARLIER, self._queue, [], start_to_close_timeout=READING
            )
            reading = scheduler.follow(read, lambda _: None)
            await scheduler.until(reading.done)
            self._earlier = Earlier.model_validate(reading.result())
            self.earlier_texts |= self._earlier.texts()
        return self._earlier


@service_workflow(names.REWIND, sandboxed=False)
class Rewind:
    """It takes a turn like a run, so none begins meanwhile, and leaves a shorter copy behind."""

    def __init__(self) -> None:
        self._queue: dict[str, Any] | None = None

    @workflow.signal(name=names.TURN)
    def take_turn(self, queue: dict[str, Any]) -> None:
        self._queue = queue

    @workflow.run
    async def run(self, given: dict[str, Any]) -> dict[str, Any] | str:
        """Gives a Rewound, or why it was refused."""
        order, task_queue = RewindOrder.model_validate(given), workflow.info().task_queue
        await _claim(order.key, when_busy="undo", rewinds_to=order.to)
        await workflow.wait_condition(lambda: self._queue is not None)
        plan = await patiently(names.PLAN_REWIND, task_queue, self._queue, order.to)
        if isinstance(plan, str):
            return plan
        rewound = Rewound.model_validate(plan)
        for number, run in enumerate(rewound.runs):
            if not await patiently(names.UNDO_TURN, task_queue, run, order.by):
                rewound.runs, rewound.stopped_at = rewound.runs[:number], run
                break
        done = tuple(f"{run}/" for run in rewound.runs)
        rewound.undo = [name for name in rewound.undo if name.startswith(done)]
        rewound.leave = [each for each in rewound.leave if each.name.startswith(done)]
        rewound.clean = rewound.stopped_at is None
        assert self._queue is not None
        undone = self._queue | {"changed": [*filter(None, [rewound.stopped_at])]}
        await patiently(names.READ_EARLIER, task_queue, undone, rewound.runs)
        workflow.upsert_memo({names.HAS_EARLIER: True})
        return rewound.plain()
