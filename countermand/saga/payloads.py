"""Turns values into payloads and back inside a workflow, where a mistake can still be caught.

Left to Temporal, a value that does not convert fails the workflow task, for ever, and then not
even a cancel gets through. So all that crosses is raw, and is converted here.
"""

import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from countermand.model import limits
from countermand.model.values import Part, portable

Handler = TypeVar("Handler", bound=Callable[..., Any])

NOTHING = RawValue(Payload(metadata={"encoding": b"binary/null"}))


def pack(value: object) -> RawValue:
    return RawValue(workflow.payload_converter().to_payloads([value])[0])


def unpack(raw: RawValue | None, hint: Any = None) -> Any:
    """The value, as type `hint`. No value at all is checked against the hint as `null`."""
    payload = (raw or NOTHING).payload
    if hint is not None and payload.metadata.get("encoding") == b"binary/null":
        payload = Payload(metadata={"encoding": b"json/plain"}, data=b"null")
    return workflow.payload_converter().from_payloads([payload], [hint] if hint else None)[0]


def as_json(raw: RawValue | None) -> Any:
    """The JSON that stands for the value inside a record, such as an `Undo`."""
    payload = (raw or NOTHING).payload
    if payload.metadata.get("encoding", b"").startswith(b"json/"):
        return portable(json.loads(payload.data))
    value = unpack(raw)
    if value is None or isinstance(value, bytes):
        return value if value is None else value.decode()
    raise ValueError(f"a {type(value).__name__} is not JSON")


def as_file(raw: RawValue | None) -> Part | None:
    """The value, if it is a Part with a file name."""
    try:
        value = as_json(raw)
        part = Part.model_validate(value)
    except Exception:
        return None
    is_file = part.filename and (part.text is not None or part.raw is not None)
    return part if is_file and value.keys() <= Part.model_fields.keys() else None


def tolerant(handler: Handler) -> Handler:
    """Hide a handler's `*more` from the SDK, which would otherwise ignore all its type hints.

    Surplus arguments then reach the handler, decoded, where they would have failed the task.
    """
    signature = inspect.signature(handler)
    named = [each for each in signature.parameters.values() if each.kind != each.VAR_POSITIONAL]
    vars(handler)["__signature__"] = signature.replace(parameters=named)
    return handler


def cost(*values: RawValue, less: Iterable[Mapping[str, Any]] = ()) -> int:
    """About how many bytes a command with these arguments takes. Large ones go to the store.

    This decides which commands share a workflow task, so a replay must get the same answer. A field
    that a release adds to an argument must therefore not count: give it in `less`.
    """
    added = sum(len(pack(fields).payload.data) - 1 for fields in less if fields)
    sizes = (value.payload.ByteSize() - added for value in values)
    return 500 + sum(size if size < limits.INLINE_BYTES else 500 for size in sizes)
