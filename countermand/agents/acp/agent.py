"""The adapter for ACP agents. No task has ended until every process of its agent is gone."""

import asyncio
import os
import shutil
import time
from contextlib import suppress

from countermand.agents.acp.settings import ACPSettings
from countermand.agents.acp.turn import KILL, OUTLIVED, Turn
from countermand.agents.base import NO_DETACH, Reports
from countermand.agents.processes import exit_records
from countermand.agents.processes.exit_records import ExitRecord
from countermand.agents.runtime.scrubbed_reports import scrubbed
from countermand.agents.secrets.credentials import NoCredentials
from countermand.model.calls import Call, Report, TaskState
from countermand.model.errors import ConfigError, UsageError, clip
from countermand.model.values import Reason, Spend

_DEFAULT_GRACE = 30.0
_PARTING = 1.5
"""The time that an agent gets to stop when its worker lets go of it."""
_REMEMBERED = 60.0
"""How long an ended turn can still answer a stop that crossed with its end."""

_ELSEWHERE = "the agent's worker was lost, and its processes were not on this host"
_NO_RECEIPT = "the agent's worker was lost, and its processes are not known to be gone"
_SWEPT = "the agent's worker was lost, and its processes were killed"


class ACPAgent:
    """Runs a process of the configured command for each task."""

    protocol = "acp"

    def __init__(self, name: str, settings: ACPSettings) -> None:
        self._name = name
        self._settings = settings
        self.scrubber = settings.scrubber()
        self._turns: dict[str, Turn] = {}
        self._runs: dict[Turn, asyncio.Task[None]] = {}

    async def prepare(self) -> Report | None:
        try:
            self._command()
        except UsageError as error:
            return self._unsent(error)
        await exit_records.prune_if_due()
        return None

    def start(self, call: Call) -> Reports:
        return scrubbed(self._start(call), self.scrubber)

    def watch(self, call: Call) -> Reports:
        return scrubbed(self._watch(call), self.scrubber)

    def stop(self, call: Call) -> Reports:
        return scrubbed(self._stop(call), self.scrubber)

    async def _start(self, call: Call) -> Reports:
        try:
            turn = self._turn(call, await self._settings.user.get())
            first_time = turn.record.claim()
        except (UsageError, NoCredentials, OSError) as error:
            yield self._unsent(error)
            return
        if not first_time:
            yield Report(fault="the task was started on this host before, and is not sent again")
            return
        go = asyncio.Event()
        self._turns[call.key] = turn
        self._runs[turn] = asyncio.create_task(turn.run(go))
        self._runs[turn].add_done_callback(lambda _: self._retire(call.key, turn))
        report = Report(task_id=call.key, state="working", held=True, local=True, streaming=True)
        try:
            yield report
            go.set()
            while report is not turn.end:
                report = await turn.reports.get()
                yield report
        finally:
            if report is not turn.end:
                go.set()
                await self._release(turn)

    async def _watch(self, call: Call) -> Reports:
        """A session cannot be joined, so this ends what is left of it and says so."""
        if turn := self._turns.get(call.key):
            await self._release(turn)
            if turn.end and turn.end.state and not (turn.cancel_sent or turn.end.killed):
                yield _with_output(turn, turn.end)
                return
        if (record := exit_records.find(call.key)) is None:
            yield Report(fault=_ELSEWHERE)
            return
        if not await record.end(KILL):
            yield Report(fault=_NO_RECEIPT)
            return
        if self._settings.lost_send == "resend" and not record.durable:
            with suppress(OSError):
                record.discard()
                self._turns.pop(call.key, None)
        if record.claimed:
            end = _killed(record, "failed", f"{_SWEPT}; the prompt is not repeated")
        else:
            end = Report(state="resend", detail=_SWEPT)
        yield _with_output(turn, end) if turn and end.state == "failed" else end

    async def answer(self, call: Call) -> Reports:
        if turn := self._turns.get(call.key):
            turn.answer(call.question, call.parts)
        else:
            yield Report(fault="the answer cannot be delivered: the agent's worker was lost")

    async def _stop(self, call: Call) -> Reports:
        stop_by = call.stop_by or time.time() + _DEFAULT_GRACE
        if turn := self._turns.get(call.key):
            turn.stop(call.reason, max(stop_by - time.time(), 0), call.trace)
            if not turn.end:
                yield Report(obstacle="still working: the agent's processes have not all ended")
            await turn.ended.wait()
            if turn.end and not turn.end.fault:
                yield _with_output(turn, turn.end)
                return
        record = exit_records.find(call.key)
        if call.task_id is None and not turn and not (record and record.lost):
            # A live worker may be about to report the task, and can stop it more gently.
            yield Report(obstacle="send lost: no worker has reported the agent's process")
        elif record is None:
            yield Report(obstacle=f"unreachable: {_ELSEWHERE}")
        else:
            fault = turn.end.fault if turn and turn.end else None
            if not record.gone:
                yield Report(obstacle=f"unreachable: {fault or _NO_RECEIPT}")
            if await record.end(stop_by - time.time()):
                end = _killed(record, "canceled", None if turn else _SWEPT)
                yield _with_output(turn, end) if turn else end

    async def aclose(self) -> None:
        await asyncio.gather(*map(self._release, list(self._runs)))
        self._turns.clear()

    def _turn(self, call: Call, credentials: dict[str, str]) -> Turn:
        if call.on_cancel == "detach":
            raise UsageError(NO_DETACH)
        command, cwd = self._command(), os.path.abspath(call.cwd or os.curdir)
        if not os.path.isdir(cwd):
            raise UsageError(
                f"its cwd {cwd} is not a folder on this worker's host; create it in an earlier "
                "step, and pin both to one host"
            )
        return Turn(call, self._settings, command, cwd, ExitRecord(call.key), credentials)

    def _command(self) -> list[str]:
        """The command, with its program looked up from the worker's folder and not the agent's."""
        if os.name != "posix":
            raise ConfigError("ACP agents need a worker on Linux or macOS")
        program, *arguments = self._settings.acp
        found = shutil.which(program, path=self._settings.environment().get("PATH"))
        if found is None:
            raise ConfigError(
                f"its command {program!r} was not found, or is not executable; install it on the "
                "worker's PATH or give its full path"
            )
        return [os.path.abspath(found), *arguments]

    def _unsent(self, error: Exception) -> Report:
        return Report(state="unsent", detail=clip(f"agent {self._name}: {error}"))

    async def _release(self, turn: Turn) -> None:
        """End a turn whose reports nobody reads any more."""
        turn.record.mark_lost()
        turn.session.questions.drop()
        turn.stop(Reason(code="orphaned", note="the worker can no longer follow it"), _PARTING)
        if run := self._runs.get(turn):
            try:
                await asyncio.wait([run], timeout=2 * _PARTING)
            finally:
                # This closes the line to the reaper, which then kills whatever is left.
                run.cancel()

    def _retire(self, key: str, turn: Turn) -> None:
        def forget() -> None:
            if self._turns.get(key) is turn:
                del self._turns[key]

        del self._runs[turn]
        asyncio.get_running_loop().call_later(_REMEMBERED, forget)


def _killed(record: ExitRecord, state: TaskState, detail: str | None) -> Report:
    unclean = OUTLIVED if record.durable else None
    return Report(state=state, killed=True, detail=detail, unclean=unclean)


def _with_output(turn: Turn, end: Report) -> Report:
    """An end that stands alone, since it may overtake the reports of `start`."""
    output = turn.session.output
    usage = None if output.spend == Spend() else output.spend
    return end.model_copy(update={"chunks": output.transcript.chunks(), "usage": usage})
