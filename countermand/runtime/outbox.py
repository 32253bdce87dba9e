"""Gathers a worker's reports for one run, and sends them to it in few, ordered signals."""

import asyncio
import logging
from collections.abc import Awaitable, Collection

from temporalio.client import Client
from temporalio.service import RPCError

from countermand.client.rpc import is_gone
from countermand.model import limits, names
from countermand.model.calls import Report
from countermand.model.errors import describe
from countermand.model.messages import Batch
from countermand.model.transcript import coalesce
from countermand.settings.converter import storing_over, with_converter

PROMPTLY = 0.03
"""Long enough for a burst of task ids or ends to share a signal, or an activity's result."""
_INLINE_HISTORY = 2 * limits.MIB
_SMALL = 2048

logger = logging.getLogger(__name__)


class Outbox:
    def __init__(self, client: Client, run: str, execution: str) -> None:
        self.users = 0
        self.closed = False
        """The run has closed, so reports go to its follow-up."""
        self.stopping = asyncio.Event()
        """The run itself has been seen to wind down."""
        self._client = client
        self._run, self._execution = run, execution
        self._pending: list[Report] = []
        self._latest: dict[tuple[str, bool], Report] = {}
        self._flushes = 0
        self._history_bytes = 0
        self._sending = asyncio.Lock()
        self._timer: asyncio.TimerHandle | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def join(self, batch: Batch) -> None:
        self.users += 1
        if batch.unwinding:
            self.stopping.set()
        self._flushes = max(self._flushes, batch.flushes)
        self._history_bytes = max(self._history_bytes, batch.history_bytes)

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

    async def take(self, keys: Collection[str], read_back: bool) -> list[Report]:
        """What is left unsent of one activity's reports, to go in its result."""

        def is_wanted(report: Report) -> bool:
            return report.key in keys and report.read_back == read_back

        if self.closed or (self._is_crowded and _weight(self._pending) > _SMALL):
            await self.flush()
        async with self._sending:
            reports = self._drain()
            for report in reports:
                if not is_wanted(report):
                    self._pending.append(report)
            return list(filter(is_wanted, reports))

    async def flush(self) -> None:
        async with self._sending:
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
            if not (reports := self._drain()):
                return
            try:
                await self._signal(reports)
            except Exception as error:
                logger.warning("reports were not delivered yet", extra=_fields(self._run, error))
                self._pending[:0] = reports
                self._send_in(1)
            else:
                self._flushes += any(report.chunks or report.progress for report in reports)
                self._history_bytes += _weight(reports)

    @property
    def _is_crowded(self) -> bool:
        """From here on, all but the smallest signals go to the store."""
        return self._history_bytes + _weight(self._pending) > _INLINE_HISTORY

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

    async def _signal(self, reports: list[Report]) -> None:
        client, plain = self._client, [report.plain() for report in reports]
        if self._is_crowded:
            client = with_converter(client, storing_over(_SMALL, client.data_converter))
        if not self.closed:
            run = client.get_workflow_handle(self._run, run_id=self._execution)
            self.closed = not await _delivered(run.signal(names.REPORTS, plain))
        if self.closed:
            follow_up = client.get_workflow_handle(names.follow_up_id(self._run, self._execution))
            if not await _delivered(follow_up.signal(names.REPORTS, plain)):
                # There may be a follow-up by the next flush, and output must reach it with no gap.
                self._pending[:0] = reports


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
