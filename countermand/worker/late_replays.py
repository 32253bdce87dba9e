"""Lets a replay count that has outlasted its workflow task.

Temporal refuses the answer to a task that has timed out, and the SDK then evicts the workflow. So
the next attempt would replay it from the start, and be late again.

Here a worker notes how the code answers each activation of a replay. If the task has timed out by
the end, the code is not shown that task, and is kept over the eviction. The next attempt's
activations are the same, and get the noted answers with no code run. The code then goes on from
where it stands. Temporal still checks every command against history.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from dataclasses import dataclass, field

from temporalio.client import Client
from temporalio.service import RPCError
from temporalio.worker import Worker

from countermand.client.rpc import describe
from countermand.worker import _sdk

KEPT_SECONDS = 300.0
"""The next attempt may go to another worker."""
_LAST_SHARE = 0.1
"""A task with less of its time left is let run out, for code that has seen it cannot be kept."""

logger = logging.getLogger(__name__)


@dataclass
class _Replay:
    run: str
    task_timeout: float
    began: float = field(default_factory=time.monotonic)
    answers: _sdk.Answers = field(default_factory=_sdk.Answers)
    given: int = 0
    """How many activations the present attempt has had."""
    is_late: bool = False
    expiry: asyncio.TimerHandle | None = None


class _LateReplays:
    def __init__(
        self, worker: Worker, delegations: Collection[str], forget: Callable[[str], None]
    ) -> None:
        self._client: Client = worker.config(active_config=True)["client"]
        self._core = _sdk.Core(worker)
        self._delegations, self._forget = delegations, forget
        self._replays: dict[str, _Replay] = {}
        """By execution, those whose code has been shown nothing but history."""
        self._ending: set[asyncio.Future[None]] = set()

    async def handle(self, act: _sdk.Activation, proceed: Callable[[], Awaitable[None]]) -> None:
        if act.workflow_type in self._delegations:
            self._begin(act)
        if (replay := self._replays.get(act.execution)) is None:
            return await proceed()
        if act.is_eviction:
            # Temporal may also withhold the last page of history from a task that has timed out.
            if replay.is_late or (act.lacks_history and replay.answers):
                return await self._keep(act, replay)
        elif replay.given < len(replay.answers):
            return await self._repeat(act, replay)
        elif act.is_replay and not act.has_query:
            replay.given += 1
            self._core.note_answer(act, replay.answers, lambda: self._replays.pop(act.execution))
            return await proceed()
        elif not act.has_query and await self._has_timed_out(act, replay):
            replay.is_late = True
            return await self._core.fail(act, "the task timed out while its run was replayed")
        del self._replays[act.execution]
        return await proceed()

    def _begin(self, act: _sdk.Activation) -> None:
        if (kept := self._replays.get(act.execution)) and kept.expiry:
            kept.expiry.cancel()
            kept.given, kept.is_late, kept.expiry = 0, False, None
        elif act.is_replay:
            self._replays[act.execution] = _Replay(act.workflow_id, act.task_timeout)

    async def _repeat(self, act: _sdk.Activation, replay: _Replay) -> None:
        if self._core.is_answered(act, replay.answers, replay.given):
            replay.given += 1
            await self._core.repeat(replay.answers, replay.given - 1)
        else:
            del self._replays[act.execution]  # So the eviction that follows is a real one.
            await self._core.fail(act, "its history is not the one that was replayed")

    async def _has_timed_out(self, act: _sdk.Activation, replay: _Replay) -> bool:
        if time.monotonic() - replay.began < replay.task_timeout / 4:
            return False  # It is cheap to do again.
        left, margin = (
            act.time + replay.task_timeout - time.time(),
            replay.task_timeout * _LAST_SHARE,
        )
        if abs(left) < margin:
            await asyncio.sleep(left + margin)  # Temporal's own timer is a little late.
        with contextlib.suppress(RPCError):
            if now := await describe(self._client, replay.run, act.execution):
                newest = now.raw_description.pending_workflow_task.scheduled_time
                return newest.ToMicroseconds() / 1e6 > act.time  # Both times are the server's.
        return False

    async def _keep(self, act: _sdk.Activation, replay: _Replay) -> None:
        fields = {"run": replay.run, "seconds": round(time.monotonic() - replay.began)}
        logger.warning("a replay outlasted its task, and is kept", extra={"fields": fields})
        loop = asyncio.get_running_loop()
        replay.expiry = loop.call_later(KEPT_SECONDS, self._give_up, act.execution)
        await self._core.feign_eviction(act)

    def _give_up(self, execution: str) -> None:
        if expiry := self._replays.pop(execution).expiry:
            expiry.cancel()
        self._forget(execution)
        self._ending.add(ending := self._core.evict(execution))
        ending.add_done_callback(self._ending.discard)

    async def aclose(self) -> None:
        for execution in [key for key, replay in self._replays.items() if replay.expiry]:
            self._give_up(execution)
        await asyncio.gather(*self._ending)


@contextlib.asynccontextmanager
async def keeping(
    worker: Worker, delegations: Collection[str], forget: Callable[[str], None]
) -> AsyncIterator[None]:
    """Whatever was put around the worker's activations before sees a kept run as still cached.

    `forget` gets the execution of one that is given up.
    """
    async with contextlib.aclosing(_LateReplays(worker, delegations, forget)) as replays:
        _sdk.around_activations(worker, replays.handle)
        yield
