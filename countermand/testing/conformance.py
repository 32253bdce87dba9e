"""Checks an adapter against its real service, by starting a task and stopping it."""

import asyncio
import contextlib
import inspect
import uuid
from collections.abc import Callable
from typing import Any

from countermand.adapters import Adapter
from countermand.agents.adapter import AdapterCalls
from countermand.agents.registry import make_adapter
from countermand.agents.runtime.errors import AgentError
from countermand.agents.runtime.remote import Update
from countermand.agents.settings import AdapterSettings
from countermand.model.calls import Call
from countermand.model.inputs.durations import Duration, seconds
from countermand.model.values import as_parts

_POLL = 0.05


async def check_adapter(
    adapter: type[Adapter],
    settings: dict[str, Any],
    message: object,
    *,
    is_working: Callable[[str], object] | None = None,
    timeout: Duration = 30,
) -> None:
    """Raise AssertionError unless the adapter tells the truth about a task that it stops.

    `message` must keep the service busy until it is cancelled. `is_working(task_id)`, which may be
    async, says by other means than the adapter whether the work really goes on.
    """
    entry = AdapterSettings(kind=adapter.kind, options=settings, timeout=seconds(timeout))
    call = Call(key=f"check-{uuid.uuid4().hex}", agent=adapter.kind, parts=as_parts(message))
    async with contextlib.AsyncExitStack() as stack:

        def on_a_worker() -> AdapterCalls:
            calls = AdapterCalls(make_adapter(adapter, entry), entry)
            stack.push_async_callback(calls.aclose)
            return calls

        async def really_works() -> bool | None:
            answer = is_working and is_working(call.task_id or "")
            answer = await answer if inspect.isawaitable(answer) else answer
            return None if is_working is None else bool(answer)

        first = on_a_worker()
        try:
            async with contextlib.aclosing(first.send(call)) as updates:
                call.task_id = (await anext(updates)).task_id
            stack.push_async_callback(_cancel_quietly, first, call)
            # Another worker may take a task over, knowing only its id or its key.
            other = first if adapter.local else on_a_worker()
            _expect(not (await other.get(call)).ended, "the task ended at once; give a longer one")
            if other.has("find"):
                found = await other.find(call.model_copy(update={"task_id": None}))
                _expect(found and found.task_id == call.task_id, "find does not give the task")
                stranger = Call(key=uuid.uuid4().hex, agent=adapter.kind)
                _expect(not await other.find(stranger), "find gives a task for an unused key")
            await other.cancel(call)
            end = await _read_until_ended(other, call, entry.timeout)
            _expect(not await really_works(), f"read says {end.state}, but the work goes on")
            await _cancel_quietly(other, call)
            _expect((await other.get(call)).state == end.state, "a second cancel changed its end")
        except AgentError as error:
            raise AssertionError(error.detail) from None
        with contextlib.suppress(AgentError):
            unknown = await other.get(call.model_copy(update={"task_id": uuid.uuid4().hex}))
            _expect(not unknown.ended, "read calls an unknown task ended; raise an error for it")


async def _read_until_ended(calls: AdapterCalls, call: Call, timeout: float) -> Update:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            while not (task := await calls.get(call)).ended:
                await asyncio.sleep(_POLL)
            return task
    raise AssertionError(
        f"the task had not ended {timeout:g} s after the cancel; "
        "either cancel does not stop it, or read does not show that it has stopped"
    )


async def _cancel_quietly(calls: AdapterCalls, call: Call) -> None:
    with contextlib.suppress(AgentError):
        await calls.cancel(call)


def _expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)
