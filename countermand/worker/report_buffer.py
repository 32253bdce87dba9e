"""Gathers a worker's reports for one run, and sends them to it in few, ordered signals."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Collection, Iterator
from contextlib import contextmanager

from temporalio.client import Client
from temporalio.service import RPCError

from countermand.client.rpc import follow_up_id, is_gone
from countermand.model import limits, names
from countermand.model.calls import Report
from countermand.model.errors import describe
from countermand.model.transcript import coalesce
from countermand.settings.converter import bypassing_store, storing_over, with_converter

PROMPTLY = 0.03
"""Long enough for a burst of task ids or ends to share a signal, or an activity's result."""
_INLINE_HISTORY = 2 * limits.MIB
_SMALL = 2048
_LARGE = limits.INLINE_BYTES // 8
"""A weight counts characters, and JSON can take six bytes for one."""
_IDS = {"key", "turn", "read_back", "protocol", "task_id", "context_id", "holder"}

logger = logging.getLogger(__name__)


class ReportBuffer:
    def __init__(self, client: Client, run: str, execution: str) -> None:
        self.closed = False
        """The run has closed, so reports go to its follow-up."""
        self.stopping = asyncio.Event()
        """The run itself has been seen to wind down."""
        self._client = client
        self._run, self._execution = run, execution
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
                logger.warning("reports were not delivered yet", extra=_fields(self._run, error))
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
        self._tasks.add(task := asyncio.create_task(self.flush()))
        task.add_done_callback(self._tasks.discard)

    async def _signal(self, reports: list[Report], client: Client) -> None:
        plain = [report.plain() for report in reports]
        if not self.closed:
            run = client.get_workflow_handle(self._run, run_id=self._execution)
            self.closed = not await _delivered(run.signal(names.REPORTS, plain))
        if self.closed:
            id = await follow_up_id(client, self._run, self._execution)
            if not await _delivered(client.get_workflow_handle(id).signal(names.REPORTS, plain)):
                # There may be a follow-up by the next flush, and output must reach it with no gap.
                self._pending[:0] = reports


class ReportBuffers:
    """One buffer for each run, shared by all that this worker does for it."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._buffers: dict[str, ReportBuffer] = {}
        self._users: Counter[str] = Counter()

    @contextmanager
    def of(self, run: str, execution: str) -> Iterator[ReportBuffer]:
        if execution not in self._buffers:
            self._buffers[execution] = ReportBuffer(self._client, run, execution)
        self._users[execution] += 1
        try:
            yield self._buffers[execution]
        finally:
            self._users[execution] -= 1
            if not self._users[execution]:
                del self._users[execution], self._buffers[execution]


async def _delivered(signal: Awaitable[None]) -> bool:
    try:
        await signal
    except RPCError as error:
        if is_gone(error):
            return False
        raise
    return True


def _continues(last: Report, report: Report) -> bool:
    """Whether one report can say both, with nothing lost that the run acts on."""
    settled = last.state not in (None, "working") or last.fault is not None
    return last.turn == report.turn and not settled


def _weight(reports: list[Report]) -> int:
    parts = (part for report in reports for chunk in report.chunks for part in chunk.parts)
    return 200 * len(reports) + sum(part.weight() for part in parts)


def _fields(run: str, error: Exception) -> dict[str, object]:
    return {"fields": {"run": run, "error": describe(error)}}
