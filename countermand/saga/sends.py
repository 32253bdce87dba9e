"""A workflow's dealings with agents: batches of sends, watches, answers and stops.

An activity that attends to agents is never retried by Temporal. When one is lost the workflow
starts another from what its ledger knows, so a message is never sent twice by accident, and never
sent after a cancel.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import CancelledError, TimeoutError, TimeoutType

from countermand.model import names, winddown
from countermand.model.calls import ENDED, AncestorCancel, Call, Report
from countermand.model.entry import Entry, TaskEntry
from countermand.model.lineage import Lineage
from countermand.model.messages import Action, Batch, Job
from countermand.model.reports import apply_report, give_up_sending
from countermand.model.values import Part, Spend
from countermand.saga import metrics, patches, payloads, priorities, watches
from countermand.saga.scheduler import Scheduler
from countermand.saga.sessions import Sessions

_SEND_ATTEMPTS = 4
_STOPPER_SILENCE = timedelta(seconds=3)
_SILENCE_PER_TASK = timedelta(milliseconds=20)
"""A worker that is busy with a large batch must not be taken for dead, and start it over."""
_HOLDER_WAIT = timedelta(seconds=5)
_WATCHER_FIRST = 1.0
_STOP_AGAIN = 0.5


@dataclass
class _Order:
    entry: TaskEntry
    action: Action
    parts: list[Part] = field(default_factory=list)


@dataclass
class _Message:
    parts: list[Part]
    cwd: str | None
    deadline: float | None
    refusals: int = 0


class AgentDispatch:
    """A run gives it `lineage`, and `inherit_cancel` for one that a worker has heard of first."""

    def __init__(
        self,
        scheduler: Scheduler,
        lineage: Callable[[], Lineage | None] = lambda: None,
        inherit_cancel: Callable[[AncestorCancel], object] = lambda _: None,
    ) -> None:
        self._lineage, self._inherit_cancel = lineage, inherit_cancel
        self._scheduler = scheduler
        self._ledger = scheduler.ledger
        self.sessions = Sessions(scheduler)
        self._watches = watches.Watches(scheduler, self.take)
        self._messages: dict[str, _Message] = {}
        self._orders: list[_Order] = []
        self._stops: dict[str, TaskEntry] = {}
        self._stopping: dict[str, int] = {}
        self._unheard: dict[str, asyncio.Future[Any]] = {}
        """For each send of which nothing has been heard, its activity."""
        self._lost: set[str] = set()
        """The queues of holders that did not answer."""
        self._unsure: set[str] = set()
        """Tasks whose read-back end was left for their watcher to confirm, which may yet fail."""
        self._deferred: set[str] = set()
        """Tasks whose stop has said that it must wait for the end of their session."""
        self._left_to_watcher: set[str] = set()
        """Tasks whose stop got no evidence, while their watcher still might."""
        self.of_unknown_steps: list[Report] = []
        """News of attempts at steps that the ledger lacks, as it does just after a reset."""
        self.flushes = 0
        """How often the run has been sent output."""
        self._told_at: dict[str, float] = {}
        self.spent_when_told: dict[str, Spend] = {}
        self.told_by_root: list[str] = []
        """Under 0.1.0: the keys of tasks whose agents the root was telling directly."""

    def start(
        self, entry: TaskEntry, parts: list[Part], cwd: str | None, deadline: float | None
    ) -> int:
        self._messages[entry.key] = _Message(parts, cwd, deadline)
        return self._send(entry)

    def answer(self, entry: TaskEntry, parts: list[Part]) -> None:
        self._ledger.move(entry, "running", question=None, answered=True)
        self._orders.append(_Order(entry, "answer", parts))

    def stop(self, entry: TaskEntry) -> None:
        now = workflow.time()
        self._note_told(entry, now)
        self._left_to_watcher.discard(entry.key)
        if entry.key in self.told_by_root and entry.watched and entry.streaming:
            # Its watcher will most likely see it end, and read it back, with no stop of ours.
            self.told_by_root.remove(entry.key)
            wait = min(_WATCHER_FIRST, ((entry.stop_by or now) - now) / 10)
            self._scheduler.at(now + wait, partial(self.stop, entry))
            return
        self._stops[entry.key] = entry
        self._scheduler.wake()
        if unheard := self._unheard.pop(entry.key, None):
            # If no worker has taken the send yet, none now will. One that has carries on.
            unheard.cancel()

    def _note_told(self, entry: Entry, time: float) -> None:
        if entry.key not in self.spent_when_told:
            self.spent_when_told[entry.key] = entry.spend or Spend()
            self._told_at[entry.key] = time

    def is_stopping(self, entry: Entry) -> bool:
        return entry.key in self._stops or bool(self._stopping.get(entry.key))

    def _depends_on_watcher(self, entry: TaskEntry) -> bool:
        """Whether a wind-down waits for an end that no stop is about to see."""
        is_awaited = entry.live and entry.told and not (entry.overdue or entry.detached)
        return is_awaited and not self.is_stopping(entry)

    def watch(self, entry: TaskEntry) -> None:
        self._orders.append(_Order(entry, "watch"))
        self._scheduler.wake()

    def watch_any_unattended(self) -> None:
        """A reset repeats signals, so it can bring news of a task that no activity attends to."""
        ordered = {order.entry.key for order in self._orders}
        for entry in self._ledger.owned(TaskEntry):
            if entry.reason is None and entry.key not in ordered:
                self._watch_on(entry)

    def take(self, raw: RawValue) -> None:
        """Take in reports, which history has already: from a signal or an activity's result."""
        reports = [Report.model_validate(each) for each in payloads.unpack(raw) or []]
        reports = [
            each for each in reports if not each.unseen or patches.is_on(names.ATTEMPTS_PATCH)
        ]
        self.flushes += any(report.has_output for report in reports)
        for report in reports:
            if report.root_cancel is not None and report.key in self._ledger.entries:
                self._note_told(self._ledger.entries[report.key], report.root_cancel.time)
                self._inherit_cancel(report.root_cancel)
        with self._ledger.applying_news(r.key for r in reports if not self._only_confirms(r)):
            for report in reports:
                self._hear(report)
        for report in reports:
            self._after(report)

    def _only_confirms(self, report: Report) -> bool:
        """A stop and a watcher each report the same end, and then their order does not matter."""
        entry = self._ledger.get(TaskEntry, report.key)
        return (
            entry is not None
            and report.state == entry.phase == "canceled"
            and report.task_id in (None, entry.task_id)
            and not (report.unclean or report.killed or entry.unclean or entry.killed)
        )

    def _hear(self, report: Report) -> None:
        if report.key in self._ledger.entries:
            apply_report(self._ledger, report)
        elif report.unseen or report.overruns:
            self.of_unknown_steps.append(report)
        if report.state in ENDED and report.key in self._told_at:
            took = workflow.time() - self._told_at.pop(report.key)
            metrics.time("agent_stop_latency", took, agent=self._ledger.entries[report.key].target)

    def _after(self, report: Report) -> None:
        if (entry := self._ledger.get(TaskEntry, report.key)) is None:
            return
        if entry.live and report.read_back and report.state in ENDED:
            self._unsure.add(entry.key)
        if report.deferred:
            self._deferred.add(entry.key)
        if report.read_back or report.unseen or report.overruns or report.turn != entry.turn:
            return
        self._give_up_with_watcher(entry)
        self._unheard.pop(entry.key, None)
        if entry.phase != "queued":
            return
        # The turn is over, so that a repeat of this report cannot cause another send.
        self._ledger.change(entry, turn=entry.turn + 1)
        message = self._messages[entry.key]
        message.refusals += report.retry_in != 0 and not report.throttled
        if message.refusals >= _SEND_ATTEMPTS:
            give_up_sending(self._ledger, entry, report.detail or "the agent could not be reached")
            return
        delay = 0 if report.retry_in == 0 else max(report.retry_in or 0, 2**message.refusals / 4)
        send = partial(self._scheduler.forward.append, partial(self._send, entry))
        self._scheduler.at(workflow.time() + delay, send)

    def _send(self, entry: TaskEntry) -> int:
        if entry.phase == "queued":
            if not entry.in_doubt:  # Or else its worker repeats the message that may have arrived.
                self._scheduler.note_sending(entry)
            self._ledger.move(entry, "starting")
            self._orders.append(_Order(entry, "start", self._messages[entry.key].parts))
        return 0

    # Batches.

    def send_jobs(self, hold_answers: bool) -> int:
        self._watches.hasten(self._depends_on_watcher)
        orders, self._orders = self._orders, []
        batches: dict[tuple[str | None, str | None], list[tuple[TaskEntry, Job]]] = {}
        for order in orders:
            if hold_answers and order.action == "answer":
                self._orders.append(order)
                continue
            entry = order.entry
            holder = entry.holder if order.action == "answer" else None
            unwanted = entry.reason is not None and entry.on_cancel == "cancel"
            if not entry.live or (order.action == "answer" and unwanted):
                continue
            if order.action == "start" and entry.reason is not None:
                # A limit was passed in the very turn that queued it.
                self._hear(Report(key=entry.key, turn=entry.turn, state="unsent", retry_in=0))
                continue
            if holder is None:
                self._ledger.change(entry, turn=entry.turn + 1, watched=True)
            if holder is None and order.action == "answer":
                lost = entry.lost_answer or entry.unplaced
                self._ledger.change(entry, unplaced=True, lost_answer=lost)
            job = Job(action=order.action, call=self._call(entry, parts=order.parts))
            batches.setdefault((holder, entry.host), []).append((entry, job))
        return sum(
            self._attend(part, holder, keeper)
            for (holder, _), batch in batches.items()
            for keeper, part in self._by_session(batch).items()
        )

    def _by_session(
        self, batch: list[tuple[TaskEntry, Job]]
    ) -> dict[str | None, list[tuple[TaskEntry, Job]]]:
        """Gives the sends their sessions, and divides the batch by the workers that have those."""
        fields = self.sessions.for_sends([entry for entry, job in batch if job.action == "start"])
        parts: dict[str | None, list[tuple[TaskEntry, Job]]] = {}
        for entry, job in batch:
            job.call = job.call.model_copy(update=fields.get(entry.key))
            keeper = job.call.session.holder if job.call.session else None
            parts.setdefault(None if keeper in self._lost else keeper, []).append((entry, job))
        return parts

    def send_stops(self) -> int:
        entries, self._stops = self._stops.values(), {}
        batches: dict[tuple[str | None, str | None], list[TaskEntry]] = {}
        for entry in entries:
            if entry.live:
                holder = None if entry.holder in self._lost else entry.holder
                batches.setdefault((holder, entry.host), []).append(entry)
        return sum(self._stop(batch, holder) for (holder, _), batch in batches.items())

    def _call(self, entry: TaskEntry, **fields: Any) -> Call:
        if message := self._messages.get(entry.key):
            fields |= {"cwd": message.cwd, "deadline": message.deadline}
        return entry.call(**fields)

    def _batch(self, jobs: list[Job]) -> RawValue:
        size = workflow.info().get_current_history_size()
        batch = Batch(jobs=jobs, flushes=self.flushes, history_bytes=size)
        batch.lineage, batch.identity = self._lineage(), self._ledger.root.identity
        batch.unwinding = self._ledger.root.reason is not None
        batch.execution = workflow.info().run_id
        return payloads.pack(batch.plain())

    def _placement(self, entry: TaskEntry, holder: str | None, queue: str) -> dict[str, Any]:
        if holder is not None:
            return {"task_queue": holder, "schedule_to_start_timeout": _HOLDER_WAIT}
        return self._scheduler.placement(entry, queue)

    def _attend(
        self, batch: list[tuple[TaskEntry, Job]], holder: str | None, keeper: str | None
    ) -> int:
        entries = [entry for entry, _ in batch]
        jobs = [job for _, job in batch]
        argument = self._batch(jobs)
        options: dict[str, Any] = {
            "arg": argument,
            "summary": self._summary(jobs[0].action, entries),
            "heartbeat_timeout": watches.SILENCE + _SILENCE_PER_TASK * len(jobs),
            **self._placement(
                entries[0], holder or keeper, names.watch_queue(self._scheduler.task_queue)
            ),
        }
        if holder is None:
            ended = partial(self._attended, keeper, batch)
            activity = self._watches.begin(jobs[0].name, entries, ended, **options)
        else:
            then = partial(self._handed_over, batch)
            activity = self._scheduler.activity(names.ATTEND, then, **watches.OPTIONS, **options)
            self._scheduler.await_at_close(activity, entries)
        self._unheard.update({job.call.key: activity for job in jobs if job.action == "start"})
        return _cost(argument, jobs)

    def _handed_over(self, batch: list[tuple[TaskEntry, Job]], future: asyncio.Future[Any]) -> None:
        """An answer for a holder names its question, so it is safe to give again."""

        def again(entry: TaskEntry, job: Job) -> None:
            still_open = entry.question_id == job.call.question and entry.error is None
            if still_open and entry.holder is not None and entry.turn == job.call.turn:
                self._orders.append(_Order(entry, "answer", job.call.parts))

        if future.exception() is None:
            self.take(future.result())
            return
        for entry, job in batch:
            self._scheduler.at(workflow.time() + 1, partial(again, entry, job))

    def _attended(
        self, keeper: str | None, batch: list[tuple[TaskEntry, Job]], cause: BaseException | None
    ) -> None:
        no_worker = _found_no_worker(cause)
        if no_worker and keeper is not None:
            self._lost.add(keeper)  # Any other worker can say what becomes of the send.
        for entry, job in batch:
            if entry.turn != job.call.turn:
                continue
            if job.action == "start" and (no_worker or isinstance(cause, CancelledError)):
                # The activity never ends as cancelled of its own accord, so no worker took it.
                report = Report(key=entry.key, turn=entry.turn, state="unsent")
                report.detail = f"no worker is running on the host {entry.host}"
                report.retry_in = None if no_worker and keeper is None else 0
                self._hear(report)
                self._after(report)
                continue
            self._unheard.pop(entry.key, None)
            self._ledger.change(entry, watched=False)
            if no_worker:
                lost = f"no worker is running on the host {entry.host}"
                self._ledger.change(entry, error=entry.error or lost)
            # A watcher that failed, and did not just leave or die, may well fail again.
            pause = 0 if cause is None or isinstance(cause, TimeoutError) else min(entry.turn, 60)
            self._scheduler.at(workflow.time() + pause, partial(self._watch_on, entry))

    def _watch_on(self, entry: TaskEntry) -> None:
        if not entry.live or entry.watched or entry.error is not None:
            return
        if entry.phase == "waiting" and entry.holder is None and not entry.moves_on:
            return  # Nothing will happen until it is answered.
        if entry.reason is None or entry.on_cancel != "cancel":
            self.watch(entry)
        elif entry.holder is not None:
            self.stop(entry)  # The holder has gone: ask whoever is left.

    def _stop(self, entries: list[TaskEntry], holder: str | None) -> int:
        now = workflow.time()
        jobs, fields = [], self.sessions.for_stops(entries)
        for entry in entries:
            stop_by = max(entry.stop_by or 0, now + winddown.LEAST_GRACE)
            call = self._call(
                entry, reason=entry.reason, stop_by=stop_by, **fields.get(entry.key, {})
            )
            jobs.append(Job(action="stop", call=call))
            self._stopping[entry.key] = self._stopping.get(entry.key, 0) + 1
        argument = self._batch(jobs)
        longest = max(job.call.stop_by or 0 for job in jobs) - now
        activity = self._scheduler.activity(
            names.STOP,
            partial(self._stopped, entries, holder),
            arg=argument,
            summary=self._summary("stop", entries),
            start_to_close_timeout=timedelta(seconds=longest + 30),
            heartbeat_timeout=_STOPPER_SILENCE + _SILENCE_PER_TASK * len(jobs),
            retry_policy=RetryPolicy(initial_interval=timedelta(seconds=0.1), maximum_attempts=10),
            priority=priorities.URGENT,
            **self._placement(entries[0], holder, names.control_queue(self._scheduler.task_queue)),
        )
        self._scheduler.await_at_close(activity, entries)
        return _cost(argument, jobs)

    def _stopped(
        self, entries: list[TaskEntry], holder: str | None, future: asyncio.Future[Any]
    ) -> None:
        if future.exception() is None:
            self.take(future.result())
        elif holder is not None:
            self._lost.add(holder)
        for entry in entries:
            self._stopping[entry.key] -= 1
            if not entry.live or not entry.told or self._stopping[entry.key]:
                continue
            if holder in self._lost:
                self.stop(entry)
            elif entry.key in self._deferred:
                self._deferred.remove(entry.key)
                self.sessions.defer(entry)
            elif entry.key in self._unsure and not entry.overdue:
                self._unsure.remove(entry.key)
                self._scheduler.at(workflow.time() + _STOP_AGAIN, partial(self.stop, entry))
            elif entry.key in self._stops:
                continue
            elif entry.watched:
                self._left_to_watcher.add(entry.key)
            else:
                # Nobody is left who could see it end, so waiting out the grace would gain nothing.
                self._ledger.change(entry, overdue=True)

    def _give_up_with_watcher(self, entry: TaskEntry) -> None:
        """The same, if it is the watcher that goes last."""
        is_alone = entry.key in self._left_to_watcher and not entry.watched
        is_awaited = entry.live and entry.told and not entry.overdue
        if is_alone and is_awaited and patches.is_on(names.LAST_WATCHER_PATCH):
            self._ledger.change(entry, overdue=True)

    def _summary(self, action: str, entries: list[TaskEntry]) -> str:
        more = f" and {len(entries) - 3} more" if len(entries) > 3 else ""
        verb = "delegate" if action == "start" else action
        return f"{verb} {', '.join(entry.name[:24] for entry in entries[:3])}{more}"


def _found_no_worker(cause: BaseException | None) -> bool:
    return isinstance(cause, TimeoutError) and cause.type == TimeoutType.SCHEDULE_TO_START


def _cost(argument: RawValue, jobs: list[Job]) -> int:
    new = {"has_undo", "session", "session_use", "keeps_session"}
    added = (job.call.model_dump(mode="json", include=new, exclude_defaults=True) for job in jobs)
    return payloads.cost(argument, less=added)
