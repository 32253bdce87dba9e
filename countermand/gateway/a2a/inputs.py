"""Reads what a caller sent: a message as an input or an answer, and our extension's fields."""

import time
from datetime import datetime
from typing import Any

from a2a.types import Message
from a2a.utils.errors import ContentTypeNotSupportedError, InvalidParamsError
from pydantic_core import from_json

from countermand.agents.a2a import metadata
from countermand.gateway.a2a.context import RequestContext
from countermand.gateway.delegations import parameters
from countermand.model.errors import UsageError, describe
from countermand.model.messages import Options
from countermand.model.values import Part, as_parts, portable
from countermand.saga.delegation import Delegation

JSON_MODES = ["application/json", "text/plain"]
KEEP = "metadata.countermand.keep"
_LONGEST_DEADLINE = 3650 * 86400


def invalid(field: str, problem: str) -> InvalidParamsError:
    errors = [{"field": field, "message": problem}]
    return InvalidParamsError(f"{field}: {problem}", data={"errors": errors})


def takes_text(delegation: Delegation[Any, Any]) -> bool:
    return delegation.input_type in (str, str | None)


def content(message: Message, exchange: RequestContext) -> tuple[bool, Any]:
    """Whether the message has a data part, and then that part's value, or else all its text."""
    data, texts = [], []
    sent = exchange.params["message"]["parts"]
    for index, (part, raw) in enumerate(zip(message.parts, sent, strict=True)):
        kind, media_type = part.WhichOneof("content"), part.media_type.partition(";")[0].lower()
        if kind is None:
            raise invalid(f"message.parts[{index}]", "it has neither text nor data")
        readable = not media_type or media_type.startswith("text/") or "json" in media_type
        if kind not in ("text", "data") or not readable:
            raise ContentTypeNotSupportedError(
                f"message.parts[{index}]: only text and JSON are taken; put a file's URL in them"
            )
        if kind == "text":
            texts.append(part.text)
        elif exchange.old and metadata.field(raw, "metadata", "data_part_compat"):
            data.append(raw["data"].get("value"))  # How a2a-sdk sends a non-object in 0.3.
        else:
            data.append(raw["data"])
    if len(data) > 1:
        raise invalid("message.parts", "there are several data parts; send one")
    return (True, data[0]) if data else (False, "\n".join(texts))


def run_input(message: Message, exchange: RequestContext) -> Any:
    """The delegation's input, checked against its type."""
    delegation = exchange.delegation
    is_data, value = content(message, exchange)
    if not is_data and not parameters(delegation):
        return None  # A message must have a part, so its text is no mistake.
    not_json = ""
    if not is_data and not takes_text(delegation):
        try:
            value = portable(from_json(value.lstrip("\ufeff"), allow_inf_nan=False))
        except ValueError as error:
            not_json = f"the text is not JSON ({error}); send the input as a data part"
    try:
        delegation.check_input(value)
    except UsageError as error:
        raise invalid("message.parts", not_json or describe(error)) from None
    return value


def beside_input(message: Message, value: Any) -> list[str | None] | None:
    """The text of each part, with None for the data part. None if the input says all of that."""
    texts = [part.text if part.HasField("text") else None for part in message.parts]
    return None if as_sent(value, texts) == as_sent(value, None) else texts


def as_sent(value: Any, texts: list[str | None] | None) -> list[Part]:
    """The parts of a message, from the run's input and what `beside_input` gave."""
    if texts is None:
        return as_parts("" if value is None else value)
    return [Part(data=value) if text is None else Part(text=text) for text in texts]


def answer(message: Message, exchange: RequestContext) -> tuple[Any, str | None]:
    """The answer, and the name of its question if the caller gave one."""
    _, value = content(message, exchange)
    if isinstance(value, dict) and value.keys() == {"to", "value"}:
        return value["value"], str(value["to"])
    return value, None


def deadline(exchange: RequestContext) -> float | None:
    """The seconds that the caller has left. They can shorten a deadline, and never extend one."""
    if (given := exchange.ours("deadline")) is None:
        return None
    if (due := moment(given)) is None:
        raise invalid("metadata.countermand.deadline", "give a time such as 2030-01-31T12:00:00Z")
    own = exchange.delegation.defaults.deadline
    return round(min(max(due - time.time(), 0), _LONGEST_DEADLINE if own is None else own), 3)


def supersede(exchange: RequestContext) -> str | None:
    key = exchange.ours("supersede")
    if key is not None and not (isinstance(key, str) and 0 < len(key) <= 1000):
        raise invalid("metadata.countermand.supersede", "give a key of 1 to 1000 characters")
    return key


def labels(exchange: RequestContext) -> dict[str, str]:
    try:
        return Options.model_validate({"labels": exchange.ours("labels") or {}}).labels
    except ValueError as error:
        raise invalid("metadata.countermand.labels", describe(error)) from None


def keep(exchange: RequestContext) -> bool | list[str]:
    """Unlike a reason, this is refused if it makes no sense, since an undo cannot be taken back."""
    given = exchange.ours("keep")
    if given is None or isinstance(given, bool):
        return bool(given)
    if not (isinstance(given, list) and all(isinstance(each, str) for each in given)):
        raise invalid(KEEP, "give true, or a list of the names of work")
    return given


def moment(value: Any) -> float | None:
    """An RFC 3339 time as Unix time, or None if it is not one."""
    try:
        parsed = datetime.fromisoformat(value)
        return parsed.timestamp() if parsed.tzinfo else None
    except (TypeError, ValueError, OverflowError):
        return None
