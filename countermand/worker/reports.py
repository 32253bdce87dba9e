"""Gathers a worker's reports for one run, and sends them to it in few, ordered signals."""

import asyncio
import logging
from collections import Counter
from collections.abc import Collection, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakSet

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError

from countermand.client import rpc
from countermand.client.history.attempts import find_pending
from countermand.client.repairs import late_reports
from countermand.model import limits, names
from countermand.model.calls import Report
from countermand.model.errors import describe
from countermand.model.messages import Execution
from countermand.model.transcript import coalesce
from countermand.settings.converter import bypassing_store, storing_over, with_converter
from countermand.step.context import heartbeats

PROMPTLY = 0.03
"""Long enough for a burst of task ids or ends to share a signal, or an activity's result."""
_INLINE_HISTORY = 2 * limits.MIB
_SMALL = 2048
_LARGE = limits.INLINE_BYTES // 8
"""A weight counts characters, and JSON can take six bytes for one."""
_RESULT_WAIT = 0.5
_PARTING = 5.0
"""How long a worker that stops goes on trying to deliver."""
_IDS = {"key", "turn", "read_back", "protocol", "task_id", "context_id", "holder"}

logger = logging.getLogger(__name__)


class ReportBuffer:
    def __init__(self, client: Client, run: str, execution: str) -> None:
        self.closed = False
        """The run has closed, so reports go to whoever answers for it now."""
        self.stopping = asyncio.Event()
        """The run itself has been seen to wind down."""
        self._client = client
        self._run = Execution(run=run, execution=execution)
        self._by_courier = False
        """Earlier reports went that way, and later ones must not overtake them."""
        self._leaving = asyncio.Event()
        self._pending: list[Report] = []
        self._latest: dict[tuple[str, bool], Report] = {}
        self._named: set[tuple[str, str]] = set()
        """The task ids that have gone ahead of their output."""
        self._flushes = 0
        self._history_bytes = 0
        self._sending = asyncio.Lock()
        self._timer: asyncio.TimerHandle | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def learn(self, flushes: int, history_bytes: int) -> None:
        """The run's own counts, which include what other workers have sent."""
        self._flushes = max(self._flushes, flushes)
        self._history_bytes = max(self._history_bytes, history_bytes)

    def put(self, report: Report, within: float | None = None) -> None:
        """Send it `within` so many seconds; by default, with the next flush of output."""
        last = self._latest.get((report.key, report.read_back))
        if last is not None and _continues(last, report):
            last.chunks += report.chunks
            for name in report.model_fields_set - {"chunks"}:
                if (value := getattr(report, name)) not in (None, False, []) or name == "retry_in":
                    setattr(last, name, value)
        else:
            report.chunks = list(report.chunks)
            self._pending.append(report)
            self._latest[report.key, report.read_back] = report
        self._send_in(limits.flush_interval(self._flushes) if within is None else within)

    async def take(self, turns: Collection[tuple[str, int]], read_back: bool) -> list[Report]:
        """What is left unsent of one activity's reports, to go in its result.

        Another's must stay, or its later reports could reach the run ahead of them.
        """

        def is_wanted(report: Report) -> bool:
            return (report.key, report.turn) in turns and report.read_back == read_back

        if self.closed or self._may_be_stored(self._pending):
            await self.flush()
        async with self._sending:
            reports = self._drain()
            wanted = list(filter(is_wanted, reports))
            self._pending += [report for report in reports if not is_wanted(report)]
            if read_back and self._may_be_stored(wanted):
                # The store is failing. That the tasks have stopped must not wait for it.
                self._pending += wanted
                return [report.model_copy(update={"chunks": []}) for report in wanted]
            return wanted

    def see_that_it_arrives(self, result: list[Report]) -> None:
        """For the current activity's result, which Temporal drops if the run closes first."""
        if result:
            self._in_background(self._resend_if_dropped(activity.info().activity_id, result))

    async def _resend_if_dropped(self, activity_id: str, result: list[Report]) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._leaving.wait(), _RESULT_WAIT)
            try:
                run = await rpc.describe(self._client, self._run.run, self._run.execution)
            except RPCError:
                await asyncio.sleep(_RESULT_WAIT)
                continue
            # What a run left pending stays so for good.
            if run is None or find_pending(run, activity_id) is None:
                return None
            if run.close_time is not None:
                self.closed, self._pending[:0] = True, result
                return await self.flush()
            if self._leaving.is_set():
                return None

    async def aclose(self) -> None:
        """Deliver what is left, as the worker stops."""
        self._leaving.set()
        try:
            async with asyncio.timeout(_PARTING):
                while self._pending or self._tasks:
                    await asyncio.gather(self.flush(), *self._tasks)
                    await asyncio.sleep(0.1 * bool(self._pending))
        except TimeoutError:
            logger.warning("reports may be lost", extra={"fields": {"run": self._run.run}})
        if self._timer is not None:
            self._timer.cancel()

    async def flush(self) -> None:
        async with self._sending:
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
            if not (reports := self._drain()):
                return
            try:
                if self._may_be_stored(reports):
                    await self._send_ids(reports)
                await self._signal(reports, self._storing_client())
            except Exception as error:
                logger.warning(
                    "reports were not delivered yet", extra=_fields(self._run.run, error)
                )
                self._pending[:0] = reports
                self._send_in(1)
            else:
                self._flushes += any(report.has_output for report in reports)
                self._history_bytes += _weight(reports)

    @property
    def _is_crowded(self) -> bool:
        """From here on, all but the smallest signals go to the store."""
        return self._history_bytes + _weight(self._pending) > _INLINE_HISTORY

    def _may_be_stored(self, reports: list[Report]) -> bool:
        return _weight(reports) > (_SMALL if self._is_crowded else _LARGE)

    def _storing_client(self) -> Client:
        if not self._is_crowded:
            return self._client
        return with_converter(self._client, storing_over(_SMALL, self._client.data_converter))

    async def _send_ids(self, reports: list[Report]) -> None:
        """An id never travels with a large value: without it, the task could not be stopped."""
        new = [r for r in reports if r.task_id and (r.key, r.task_id) not in self._named]
        new += [r for r in reports if r.holder and (r.key, r.holder) not in self._named]
        if ids := [Report.model_validate(r.model_dump(include=_IDS)) for r in new]:
            await self._signal(ids, bypassing_store(self._client))
            self._named |= {(r.key, id) for r in ids for id in (r.task_id, r.holder) if id}

    def _drain(self) -> list[Report]:
        reports, self._pending, self._latest = self._pending, [], {}
        for report in reports:
            report.chunks = coalesce(report.chunks)
        return reports

    def _send_in(self, delay: float) -> None:
        loop = asyncio.get_running_loop()
        if self._timer is None or loop.time() + delay < self._timer.when():
            if self._timer is not None:
                self._timer.cancel()
            self._timer = loop.call_later(delay, self._start_flush)

    def _start_flush(self) -> None:
        self._in_background(self.flush())

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _signal(self, reports: list[Report], client: Client) -> None:
        run = self._run
        if not self.closed:
            self.closed = not await late_reports.signal(client, run.run, run.execution, reports)
        if self.closed and not self._by_courier:
            self._by_courier = not await late_reports.deliver(client, run, reports)
        if self._by_courier:
            await late_reports.send_by_courier(client, run, reports)


class ReportBuffers:
    """One buffer for each run, shared by all that this worker does for it."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._buffers: dict[str, ReportBuffer] = {}
        self._users: Counter[str] = Counter()
        self._all: WeakSet[ReportBuffer] = WeakSet()
        """One that nobody uses lives on while it has something to deliver."""

    @contextmanager
    def of(self, run: str, execution: str) -> Iterator[ReportBuffer]:
        if execution not in self._buffers:
            self._buffers[execution] = ReportBuffer(self._client, run, execution)
            self._all.add(self._buffers[execution])
        self._users[execution] += 1
        try:
            yield self._buffers[execution]
        finally:
            self._users[execution] -= 1
            if not self._users[execution]:
                del self._users[execution], self._buffers[execution]

    async def aclose(self) -> None:
        await asyncio.gather(*(buffer.aclose() for buffer in list(self._all)))

    @activity.defn(name=names.DELIVER)
    async def deliver(self, given: dict[str, Any]) -> None:
        reports = [Report.model_validate(each) for each in given["reports"]]
        run = Execution.model_validate(given["run"])
        with heartbeats():
            if not await late_reports.deliver(self._client, run, reports):
                why = "the run has yet to take over what its reset cut off"
                raise ApplicationError(why, category=ApplicationErrorCategory.BENIGN)


def _continues(last: Report, report: Report) -> bool:
    """Whether one report can say both, with nothing lost that the run acts on."""
    settled = last.state not in (None, "working") or last.fault is not None
    return last.turn == report.turn and not settled


def _weight(reports: list[Report]) -> int:
    parts = (part for report in reports for chunk in report.chunks for part in chunk.parts)
    return 200 * len(reports) + sum(part.weight() for part in parts)


def _fields(run: str, error: Exception) -> dict[str, object]:
    return {"fields": {"run": run, "error": describe(error)}}
