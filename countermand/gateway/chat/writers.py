"""What each protocol is given to write. It keeps what it writes until `flush`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic_core import to_json

from countermand.gateway.chat.requests import ChatRequest
from countermand.model.outcome import Question
from countermand.model.questions import APPROVAL
from countermand.model.values import Part

Json = dict[str, Any]


@dataclass(frozen=True)
class Text:
    """One message, or one stretch of reasoning."""

    id: str
    source: str
    is_reasoning: bool = False
    agent: str | None = None
    """The path of the agent that says it, unless the delegation's own model does."""


@dataclass(frozen=True)
class Asked:
    id: str
    question: Question
    call: str | None

    @property
    def is_approval(self) -> bool:
        return self.question.choices == APPROVAL


@dataclass(frozen=True)
class Turn:
    """The run that a stream is of, and what its request has done to it."""

    run: str
    conversation: str
    request: str
    """The page's name for this stream."""
    told: Mapping[str, int] | None = None
    """Where the page's earlier stream ended, if this carries it on."""
    answered: Mapping[str, bool] | None = None
    """By the id of each question that the request was in time for: whether it was not refused."""
    declined: frozenset[str] = frozenset()
    """The names of the approvals of tools that it refused."""
    after: "Turn | None" = None
    """The run whose questions came with the message. The page gets the rest of that first."""


class Writer(ABC):
    """For one stream. It begins with `start`, and ends with `ask`, `settle` or `fail`."""

    headers: ClassVar[Mapping[str, str]] = {}

    def __init__(self) -> None:
        self._frames: list[str] = []
        self._open: dict[tuple[str, str], Text] = {}

    @abstractmethod
    def read(self, body: bytes) -> ChatRequest:
        """The request that this stream answers, if it is a POST. Raises UsageError."""

    def flush(self) -> bytes:
        frames, self._frames = self._frames, []
        return "".join(frames).encode(errors="replace")

    def say(self, artifact: str, text: Text, delta: str) -> None:
        """Go on with the open text of this artifact, or else begin `text`."""
        if (key := (text.source, artifact)) not in self._open:
            self._begin_text(text)
            self._open[key] = text
        self._add_text(self._open[key], delta)

    def end_texts(self, source: str | None = None, artifact: str | None = None) -> None:
        for key in list(self._open):
            if source in (None, key[0]) and artifact in (None, key[1]):
                self._end_text(self._open.pop(key))

    @abstractmethod
    def start(self, turn: Turn) -> None: ...

    @abstractmethod
    def _begin_text(self, text: Text) -> None: ...

    @abstractmethod
    def _add_text(self, text: Text, delta: str) -> None: ...

    @abstractmethod
    def _end_text(self, text: Text) -> None: ...

    @abstractmethod
    def attach(self, source: str, part: Part) -> None:
        """Data or a file from an agent."""

    @abstractmethod
    def call(self, id: str, name: str, arguments: Any) -> None: ...

    @abstractmethod
    def result(self, id: str, value: Any) -> None: ...

    @abstractmethod
    def no_result(self, id: str, why: str, is_declined: bool) -> None: ...

    @abstractmethod
    def status(self, work: Json) -> None: ...

    @abstractmethod
    def ask(self, questions: list[Asked]) -> None: ...

    @abstractmethod
    def settle(self, outcome: Json) -> None: ...

    @abstractmethod
    def fail(self, message: str) -> None:
        """The stream cannot go on. The run may."""


def as_json(value: object) -> str:
    """A browser cannot parse NaN."""
    return to_json(value, inf_nan_mode="null").decode()


def failure_of(outcome: Json) -> str:
    """The error itself may quote a prompt, an address or a secret."""
    left = "it left nothing half done" if outcome["clean"] else "some of its work may still stand"
    return f"the run {outcome['id']} failed, and {left}"
