"""Connect a service of your own, so that a delegation can hand it work as to any agent.

An adapter only makes the service's calls. Countermand decides when to make them, repeats them, and
judges from `read` alone whether a task has stopped.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from countermand.model.values import Money, Part, portable

__all__ = ["Adapter", "NoEvidence", "NotStarted", "Part", "Request", "Task"]


@dataclass(frozen=True)
class Request:
    """A message for the service."""

    key: str
    """Unique to this task, and safe in a URL or a header. Give it to the service if you can."""
    parts: list[Part]
    run: str = ""
    """The id of the run that sends it."""

    @property
    def text(self) -> str:
        return "".join(part.text or "" for part in self.parts)

    @property
    def data(self) -> Any:
        """The message, if it is JSON data."""
        return next((part.data for part in self.parts if part.data is not None), None)


class Task(BaseModel):
    """A task as it stands. Its output is all that it has produced so far."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    state: Literal["working", "input-required", "completed", "canceled", "failed"]
    """Say that it has ended only once nothing of it is running any more."""
    text: str | None = None
    data: Annotated[Any, AfterValidator(portable)] = None
    parts: list[Part] = Field(default_factory=list)
    """Further output, such as files."""
    detail: str | None = None
    """Its progress, its question, or why it failed."""
    choices: list[str] = Field(default_factory=list)
    """The only answers that its question takes."""
    usd: Money | None = None
    tokens: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    """Like `usd`, the total so far."""
    unclean: str | None = None
    """With an end: what it has left behind. The run is then not clean."""
    killed: bool = False
    """With an end: it had to be ended by force."""


class NotStarted(Exception):
    """Raise it from `start` if the service has certainly taken nothing on.

    After any other error the task may exist, so the run is not clean unless `find` finds it.
    With `retry_after`, `start` is called again in at least that many seconds, up to three times.
    """

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class NoEvidence(Exception):
    """Raise it from `read` if the service has no way to show whether the task has ended.

    The child is then `unconfirmed` at once, with this message, and the follow-up asks again.
    """


class Adapter(ABC):
    """A worker makes one for each agent of this `kind`, and runs it on an event loop of its own.

    `read` is called often at first, and later once a second. An error there is tried again for the
    agent's `patience`, or for 5 s if it looks like a bug, and the child then fails. Errors and
    tasks are masked for the secrets in the settings.
    """

    kind: ClassVar[str]
    """Its key in an agent's config entry, and the `kind` of its children in the Outcome."""
    local: ClassVar[bool] = False
    """Its tasks live in this object, so only this worker can read, answer and cancel them."""

    _get_credentials: Callable[[], Awaitable[dict[str, str]]] | None = None

    class Settings(BaseModel):
        """What the config gives under `kind`."""

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    async def credentials(self) -> dict[str, str]:
        """What the agent's `credentials` function gives now, for the user that this object serves.

        It is empty if the config names none. Otherwise each user has an object of their own.
        """
        return await self._get_credentials() if self._get_credentials else {}

    @abstractmethod
    async def start(self, request: Request) -> str:
        """Start a task, and give its id. Do not wait for it to end."""

    @abstractmethod
    async def read(self, task_id: str) -> Task:
        """Ask the service how the task stands."""

    @abstractmethod
    async def cancel(self, task_id: str) -> None:
        """Ask the service to stop the task. This may be called many times, and after its end."""

    async def kill(self, task_id: str) -> None:
        """Optional: end the task by force. Called if it has not stopped in half the grace."""
        raise NotImplementedError

    async def find(self, key: str) -> str | None:
        """Optional: the id of the task that the request with this key started, if there is one."""
        raise NotImplementedError

    def stream(self, task_id: str) -> AsyncIterator[Task]:
        """Optional: yield the task whenever it changes. `read` still has the last word."""
        raise NotImplementedError

    async def answer(self, task_id: str, request: Request) -> None:
        """Optional: answer the question of a task that is `input-required`."""
        raise NotImplementedError

    async def aclose(self) -> None:  # noqa: B027
        """Optional: release connections, as the worker stops."""
