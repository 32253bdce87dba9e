"""Makes a `Remote` of a user's Adapter, trusting it with nothing but its service's calls."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import TypeVar

from countermand.adapters import Adapter, NoEvidence, NotStarted, Request, Task
from countermand.agents.runtime.errors import AgentError
from countermand.agents.runtime.remote import Piece, Remote, Update, within
from countermand.agents.secrets.credentials import NoCredentials
from countermand.agents.secrets.scrubber import Scrubber
from countermand.agents.settings import AdapterSettings, add_settings
from countermand.model.calls import ENDED, Call
from countermand.model.errors import clip
from countermand.model.values import Part, Spend

T = TypeVar("T")

_LONGEST_ID = 1000
_STATES = ("working", "input-required", *ENDED)
_BUGS = (TypeError, ValueError, LookupError, AttributeError, NameError, AssertionError)
"""Waiting is unlikely to mend these."""


class AdapterCalls(Remote):
    """Each call runs on the adapter's own thread, so that one which blocks holds up no other."""

    settings: AdapterSettings
    answers_in_place = True
    garbles_while_lagging = True

    def __init__(
        self, adapter: Adapter, settings: AdapterSettings, scrub: Scrubber | None = None
    ) -> None:
        super().__init__(settings)
        self._adapter, adapter._get_credentials = adapter, settings.user.get
        self.protocol, self.local = adapter.kind, adapter.local
        self._loop: asyncio.AbstractEventLoop | None = None
        self.streams, self.can_kill = self.has("stream"), self.has("kill")
        self.scrubber = Scrubber((), settings.user.scrubber) if scrub is None else scrub
        if scrub is None:
            add_settings(self.scrubber, "", adapter.settings)

    def has(self, method: str) -> bool:
        return getattr(type(self._adapter), method) is not getattr(Adapter, method)

    def request(self, call: Call) -> Request:
        return Request(call.key, call.parts, call.run)

    async def send(self, call: Call) -> AsyncGenerator[Update, None]:
        try:
            await self.settings.user.get()  # Only a refusal here shows that nothing was sent.
        except NoCredentials as error:
            raise AgentError("not authorized", str(error), retry_in=0) from None
        if (task_id := call.task_id) is None:
            request = self.request(call)
            task_id = self._id("start", await self._call("start", self._adapter.start, request))
            yield Update("status", task_id, state="working")
        else:
            await self.hand_over(call)
            yield Update("status", task_id)
        if not self.streams:
            return

        async def open_stream() -> AsyncGenerator[Task, None]:
            return self._adapter.stream(task_id)  # type: ignore[return-value]

        tasks = await self._call("stream", open_stream)
        while (task := await self._call("stream", anext, tasks, None, timed=False)) is not None:
            yield self._update("stream", task_id, task)

    async def hand_over(self, call: Call) -> None:
        await self._call("answer", self._adapter.answer, call.task_id, self.request(call))

    async def get(self, call: Call) -> Update:
        assert call.task_id is not None
        task = await self._call("read", self._adapter.read, call.task_id)
        return self._update("read", call.task_id, task)

    async def cancel(self, call: Call) -> None:
        await self._call("cancel", self._adapter.cancel, call.task_id)

    async def kill(self, call: Call) -> None:
        await self._call("kill", self._adapter.kill, call.task_id)

    async def find_all(self, call: Call) -> list[Update]:
        if call.resent and call.task_id:
            raise AgentError("unsupported", "an adapter cannot list the tasks of a message")
        found = await self._call("find", self._adapter.find, call.key)
        return [] if found is None else [Update("status", self._id("find", found), state="working")]

    async def aclose(self) -> None:
        if self._loop is not None:
            with contextlib.suppress(AgentError):
                await self._call("aclose", self._adapter.aclose)
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._loop = None

    async def _call(
        self, name: str, method: Callable[..., Awaitable[T]], *arguments: object, timed: bool = True
    ) -> T:
        if not self.has(name) and name != "aclose":
            raise AgentError("unsupported", f"the adapter {self._adapter.kind} has no {name}")
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=_run_until_stopped, args=[self._loop], daemon=True).start()

        async def guarded() -> T:
            try:
                return await method(*arguments)
            except BaseException as error:
                if (task := asyncio.current_task()) and task.cancelling():
                    raise asyncio.CancelledError from None  # Nobody awaits it any more.
                raise self._error(name, error) from None

        result = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(guarded(), self._loop))
        what = f"{self._adapter.kind}.{name} gave nothing"
        return await (within(self.settings.timeout, result, what) if timed else result)

    def _error(self, name: str, error: BaseException) -> AgentError:
        scrub, is_worded = self.scrubber, isinstance(error, NotStarted | NoEvidence)
        said = scrub.diagnostic(str(error)) if is_worded else scrub.describe(error)
        if isinstance(error, NotStarted) and name in ("start", "answer"):
            return AgentError("rejected", said, retry_in=error.retry_after)
        if isinstance(error, NoEvidence):
            return AgentError("no evidence", said)
        is_bug = isinstance(error, _BUGS) and name == "read"
        detail = f"{self._adapter.kind}.{name} raised {said}"
        return AgentError("broken reply" if is_bug else "internal error", detail)

    def _id(self, name: str, id: object) -> str:
        if isinstance(id, str) and 0 < len(id) <= _LONGEST_ID and id.isprintable():
            return id
        gave = f"{self._adapter.kind}.{name} gave {clip(self.scrubber.diagnostic(repr(id)), 60)}"
        raise AgentError("internal error", f"{gave}, and not a task's id as text")

    def _update(self, name: str, task_id: str, task: object) -> Update:
        if not isinstance(task, Task) or task.state not in _STATES:
            gave = f"{self._adapter.kind}.{name} gave a {type(task).__name__}"
            raise AgentError("broken reply", f"{gave}, and not a valid Task")
        parts = [Part(text=task.text.encode(errors="replace").decode())] if task.text else []
        parts += [Part(data=task.data)] * (task.data is not None) + task.parts
        mask = self.scrubber.text  # Before anything is cut. The reports see to the output.
        spend = Spend(usd=task.usd, tokens=task.tokens)
        return Update(
            "task",
            task_id,
            state=task.state,
            stamp=task.detail or "",
            note=task.detail and clip(mask(task.detail)),
            pieces=[Piece("result", "result", parts)] if parts else [],
            choices=[clip(mask(choice)) for choice in task.choices],
            usage=spend if spend != Spend() else None,
            unclean=task.unclean and clip(mask(task.unclean)),
            killed=task.killed,
        )


def _run_until_stopped(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()
