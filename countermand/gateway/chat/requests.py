"""What a page asks for. Of the messages that it sends, only the last user message gets this far."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import from_json

from countermand.gateway.chat.tickets import Ticket
from countermand.model.errors import UsageError, describe
from countermand.model.values import Keep, portable

M = TypeVar("M", bound=BaseModel)

_LONGEST_ID = 1000


@dataclass(frozen=True)
class UserMessage:
    id: str
    text: str
    is_last: bool
    """The page has nothing after it."""
    has_files: bool = False


@dataclass(frozen=True)
class PageAnswer:
    ticket: Ticket
    value: Any = None
    is_dismissed: bool = False
    """The person would not answer."""


@dataclass(frozen=True)
class ChatRequest:
    conversation: str
    message: UserMessage | None
    id: str | None = None
    """The page's own name for the request, if its protocol has one."""
    replaces: Literal["answer", "message"] | None = None
    """What the page has taken back, with all that followed."""
    answers: list[PageAnswer] = field(default_factory=list)
    kept: list[str] | None = None
    """The ids of the user messages that the page still has, if it may have dropped later ones."""


class Stop(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    run: str | None = None
    keep: Keep = False


def parse(shape: type[M], body: bytes) -> M:
    try:
        document = portable(from_json(body, allow_inf_nan=False))
    except ValueError as error:
        raise UsageError(f"the body is not JSON that can be used: {error}") from None
    if not isinstance(document, dict):
        raise UsageError("the body must be a JSON object")
    try:
        return shape.model_validate(document)
    except ValidationError as error:
        raise UsageError(describe(error)) from None


def check_id(name: str, id: str) -> str:
    if not (id.strip() and len(id) <= _LONGEST_ID and id.isprintable()):
        raise UsageError(f"{name}: must be 1 to {_LONGEST_ID:,} printable characters")
    return id


def check_conversation(name: str, id: str) -> str:
    if id in (".", ".."):
        raise UsageError(f"{name}: cannot be {id!r}, which a browser takes out of a route's path")
    return check_id(name, id)


def approval(is_approved: bool, arguments: Any = None, note: Any = None) -> Any:
    """As `Run.answer` takes it."""
    if is_approved:
        return "yes" if arguments is None else {"answer": "yes", "arguments": arguments}
    return {"answer": "no", "note": note} if note else "no"
