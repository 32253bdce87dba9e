"""The operations of a remote agent, on which following and stopping are built.

A2A implements them, and so does every `Adapter`.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from time import monotonic
from typing import Literal, TypeVar

from countermand.agents.runtime.errors import AgentError
from countermand.agents.secrets.scrubber import Scrubber
from countermand.agents.settings import RemoteSettings
from countermand.model.calls import ENDED, Call, TaskState
from countermand.model.values import Part, Spend

T = TypeVar("T")

POLL_SECONDS = 1.0
"""Between read-backs, once the first quick ones are over."""
_WAVE, _WAVE_SECONDS = 16, 0.01
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 8.0


@dataclass
class Piece:
    """An artifact, or with `append` the next parts of one."""

    id: str
    name: str | None
    parts: list[Part]
    append: bool = False
    last: bool = False
    extends_only: bool = False
    """It may add to what was streamed, but is ignored where the two differ."""


@dataclass
class Update:
    """One thing that an agent said. A `task` is the whole of it as stored; the rest are events."""

    kind: Literal["task", "message", "status", "artifact"]
    task_id: str | None = None
    context_id: str | None = None
    state: TaskState | None = None
    stamp: str = ""
    """Tells one status from another with the same state."""
    note: str | None = None
    """The status message, as text."""
    said: list[Part] = field(default_factory=list)
    """The message itself, or that of the status."""
    history: list[list[Part]] = field(default_factory=list)
    """The agent's messages since it was last spoken to."""
    moves_on: bool = False
    """Its question may be settled elsewhere, as by a sign-in."""
    pieces: list[Piece] = field(default_factory=list)
    asked: list[str] = field(default_factory=list)
    """The ids of the user's messages in the history."""
    choices: list[str] = field(default_factory=list)
    usage: Spend | None = None
    killed: bool = False
    unclean: str | None = None

    @property
    def ended(self) -> bool:
        return self.state in ENDED

    @property
    def resting(self) -> bool:
        return self.ended or self.state == "input-required"


class Backoff:
    """Keeps all of a worker's requests away from an agent that has asked for fewer."""

    def __init__(self) -> None:
        self._asked_until = self._until = 0.0
        self._pause = 0.0
        self._since: float | None = None

    def refused(self, retry_after: float | None) -> None:
        now = monotonic()
        if now >= self._until:  # Requests that were on their way together count once.
            self._pause = min(max(2 * self._pause, _FIRST_PAUSE), _LONGEST_PAUSE)
        self._since = self._since or now
        self._asked_until = max(self._asked_until, now + (retry_after or 0))
        self._until = max(self._until, self._asked_until, now + self._pause)

    def served(self) -> None:
        if monotonic() >= self._until:
            self._pause, self._since = 0, None

    def remaining(self, urgent: bool = False) -> float:
        """What is `urgent`, as a cancel is, waits only for as long as the agent asked."""
        return max((self._asked_until if urgent else self._until) - monotonic(), 0)

    def lasts_over(self, seconds: float) -> bool:
        return self._since is not None and self._until - self._since > seconds

    async def wait(self, urgent: bool = False) -> None:
        while seconds := self.remaining(urgent):
            await asyncio.sleep(seconds)


class Remote(ABC):
    """Every method raises AgentError, and nothing else."""

    protocol: str
    scrubber: Scrubber
    local = False
    """Its tasks live in this process. Their follower stays with them through their questions."""
    answers_in_place = False
    """It is known never to take an answer as a new task."""
    can_kill = False
    lag_seconds = 5.0
    """How long its store may take to show a new task, or that a question has been answered."""
    garbles_while_lagging = False
    """For as long, its read-backs may also make no sense."""

    def __init__(self, settings: RemoteSettings) -> None:
        self.settings = settings
        self.streams = True
        self.watchers: dict[str, Callable[[Update], None]] = {}
        """By call key: how a stop passes an end that it has read to a watcher in this process."""
        self.first_reads: dict[str, asyncio.Event] = {}
        """By call key: a stop is about to read this task back, so its watcher need not."""
        self.backoff = Backoff()
        self._turns = asyncio.Semaphore(_WAVE)

    @abstractmethod
    def send(self, call: Call) -> AsyncGenerator[Update, None]:
        """What the agent says to a message, or to an answer if the call has a task."""

    async def hand_over(self, call: Call) -> None:
        """Give a `local` task its answer."""
        raise NotImplementedError

    @abstractmethod
    async def get(self, call: Call) -> Update:
        """The task as it stands."""

    @abstractmethod
    async def cancel(self, call: Call) -> None:
        """Ask for a stop. Only a read-back shows that there has been one."""

    async def kill(self, call: Call) -> None:
        """End the task by force, if it `can_kill`."""
        raise NotImplementedError

    @abstractmethod
    async def find_all(self, call: Call) -> list[Update]:
        """The tasks that a message has begun. There are several only if it was sent again."""

    @abstractmethod
    async def aclose(self) -> None:
        """Release connections."""

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Wait in line, so that a large stop goes out in waves, with its cancels first.

        The first cancels are then on their way while the rest are made, and connections are used
        again. A turn ends by itself in a moment, so a slow reply holds nobody up.
        """
        await self._turns.acquire()
        held = [self._turns]

        def release() -> None:
            if held:
                held.pop().release()

        timer = asyncio.get_running_loop().call_later(_WAVE_SECONDS, release)
        try:
            yield
        finally:
            timer.cancel()
            release()

    async def find(self, call: Call) -> Update | None:
        """The task that a send made. None proves nothing, because listings lag."""
        return next(iter(await self.find_all(call)), None)


async def within(seconds: float, request: Awaitable[T], what: str = "nothing whole") -> T:
    try:
        async with asyncio.timeout(seconds):
            return await request
    except TimeoutError:
        raise AgentError("no answer", f"{what} in {seconds:g} s") from None
