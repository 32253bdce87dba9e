"""Reads an editor's requests."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from countermand.agents.runtime.json_values import Json, fields
from countermand.model.errors import UsageError, clip, describe
from countermand.model.messages import CancelRequest
from countermand.model.values import Reason


class Request(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, strict=True)


class Initialize(Request):
    protocol_version: Annotated[int, Field(ge=0)]
    client_capabilities: Any = None
    capabilities: Any = None
    client_info: Any = None
    info: Any = None


class NewSession(Request):
    cwd: str


class ListSessions(Request):
    cwd: str | None = None


class InSession(Request):
    session_id: str
    meta: Any = Field(default=None, alias="_meta")

    def reason(self, by: str | None, note: str | None = None) -> Reason:
        """The reason for a cancel. Another Countermand sends its own."""
        given = fields(fields(fields(self.meta).get("countermand")).get("reason"))
        return CancelRequest.read(given or {"by": by, "note": note}).reason


class _Start(Request):
    type: Literal["start"]


class Resume(InSession):
    replay_from: _Start | None = None


class Prompt(InSession):
    prompt: Annotated[list[Json], Field(min_length=1)]
    idempotency_key: Annotated[str, Field(min_length=1, max_length=255)] | None = None


R = TypeVar("R", bound=Request)


def read(shape: type[R], params: object) -> R:
    try:
        return shape.model_validate({} if params is None else params)
    except ValidationError as error:
        raise UsageError(f"invalid params: {describe(error)}") from None


def text_of(blocks: list[Json]) -> str:
    return "\n".join(map(_text, blocks))


def _text(block: Json) -> str:
    match block:
        case {"type": "text", "text": str(text)} | {"type": "resource_link", "uri": str(text)}:
            return text.encode(errors="replace").decode()
    kind = clip(repr(block.get("type")), 40)
    raise UsageError(f"a prompt's block of type {kind} cannot be read; send text or a link")
