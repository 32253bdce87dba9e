"""The client and its run handles for callers that are not async."""

import asyncio
import functools
from collections import defaultdict
from collections.abc import Callable, Coroutine, Generator
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from countermand.client import background_loop
from countermand.client.background_loop import BackgroundLoop
from countermand.client.client import Client, connect
from countermand.client.rpc import check_id, within
from countermand.client.run import Run
from countermand.model.inputs.durations import Duration
from countermand.model.outcome import Outcome
from countermand.model.views.events import Event
from countermand.settings import config as settings

A = TypeVar("A")
P = ParamSpec("P")
T = TypeVar("T")


def connect_sync(
    *, task_queue: str | None = None, config: settings.ConfigSource = None, **options: Any
) -> "SyncClient":
    """Like `connect`, but each method blocks. Any thread may use it, and so may a forked process.

    It reads the config now, and connects when it is first used in each process.

    An `events()` iterator that has begun, and a Temporal `runtime` of your own, do not survive a
    fork. The `progress` callback of `cancel_all` runs in the client's thread, and cannot use the
    client.
    """
    return SyncClient({"task_queue": task_queue, "config": settings.load(config), **options})


class _Wrapper(Generic[A]):
    async def _wrapped(self) -> A:
        """The async object that does the work in this process."""
        raise NotImplementedError

    def _run(self, id: str) -> "SyncRun":
        raise NotImplementedError


def _blocking(
    method: Callable[Concatenate[A, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[_Wrapper[A], P], T]:
    @functools.wraps(method)
    def call(self: _Wrapper[A], /, *args: P.args, **kwargs: P.kwargs) -> T:
        async def work() -> T:
            return await method(await self._wrapped(), *args, **kwargs)

        return background_loop.current().wait(work())

    return call


def _giving_run(
    method: Callable[Concatenate[_Wrapper[A], P], Run],
) -> Callable[Concatenate[_Wrapper[A], P], "SyncRun"]:
    @functools.wraps(method)
    def call(self: _Wrapper[A], /, *args: P.args, **kwargs: P.kwargs) -> "SyncRun":
        return self._run(method(self, *args, **kwargs).id)

    return call


class SyncClient(_Wrapper[Client]):
    """Made by `connect_sync`. It has the methods of `Client`."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._clients: dict[BackgroundLoop, Client] = {}
        self._connecting: dict[BackgroundLoop, asyncio.Lock] = defaultdict(asyncio.Lock)

    def run(self, id: str) -> "SyncRun":
        """A handle on the run with this id. Making one asks Temporal nothing."""
        return SyncRun(self, check_id(id))

    _run = run
    start = _giving_run(_blocking(Client.start))
    runs = _blocking(Client.runs)
    cancel_all = _blocking(Client.cancel_all)
    rewind = _blocking(Client.rewind)
    unblock = _blocking(Client.unblock)
    sweep = _blocking(Client.sweep)
    check = _blocking(Client.check)
    searchable = _blocking(Client.searchable)

    async def _wrapped(self) -> Client:
        loop = background_loop.current()
        async with self._connecting[loop]:
            if loop not in self._clients:
                options: dict[str, Any] = {"runtime": loop.runtime, **self._options}
                self._clients[loop] = await connect(**options)
        return self._clients[loop]


class SyncRun(_Wrapper[Run]):
    """Made by `SyncClient.start` and `SyncClient.run`. It has the methods of `Run`."""

    def __init__(self, client: SyncClient, id: str) -> None:
        self.id = id
        self._client = client

    def __repr__(self) -> str:
        return f"<run {self.id}>"

    cancel = _blocking(Run.cancel)
    forecast = _blocking(Run.forecast)
    audit = _blocking(Run.audit)
    show = _blocking(Run.show)
    conversation = _blocking(Run.conversation)
    answer = _blocking(Run.answer)
    artifacts = _blocking(Run.artifacts)
    save_artifacts = _blocking(Run.save_artifacts)
    undo = _blocking(Run.undo)
    forecast_undo = _blocking(Run.forecast_undo)
    resume = _giving_run(_blocking(Run.resume))
    forecast_resume = _blocking(Run.forecast_resume)
    retry = _blocking(Run.retry)
    resolve = _blocking(Run.resolve)
    wind_down = _blocking(Run.wind_down)

    def outcome(self, timeout: Duration | None = None) -> Outcome:
        """Wait for the run to settle. Past `timeout` this raises TimeoutError; the run goes on."""

        async def work() -> Outcome:
            async with within(timeout, f"{self.id} has not settled"):  # Connecting counts too.
                return await (await self._wrapped()).outcome()

        return background_loop.current().wait(work())

    def events(self, offset: str | None = None) -> Generator[Event, None, None]:
        """All that happens in the run's tree, from its start or from after `offset`."""
        loop = background_loop.current()
        yield from loop.iterate(loop.wait(self._wrapped()).events(offset))

    def _run(self, id: str) -> "SyncRun":
        return self._client.run(id)

    async def _wrapped(self) -> Run:
        return (await self._client._wrapped()).run(self.id)
