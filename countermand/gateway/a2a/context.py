"""One request: what the handler knows of it beyond the SDK's protobuf messages."""

import json
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json

from countermand.agents.a2a import metadata
from countermand.agents.a2a.wire import Json
from countermand.gateway.callers import Caller, HttpError
from countermand.saga.delegation import Delegation


@dataclass
class RequestContext:
    delegation: Delegation[Any, Any]
    caller: Caller
    hold: Callable[[], None]
    """Count the request among the open streams until it ends, or raise an HttpError."""
    end_on_disconnect: Callable[[], None]
    """From here on the request only waits, which is pointless once its caller has gone."""
    params: Json = field(default_factory=dict)
    """As they were sent."""
    old: bool = False
    """The caller speaks A2A 0.3, or earlier."""
    chosen_id: str | None = None
    """The task id of a `tasks/send`."""
    refusal: HttpError | None = None
    _kept: list[Any] = field(default_factory=list)
    _mark: str = field(default_factory=lambda: uuid.uuid4().hex)

    def ours(self, name: str) -> Any:
        """A field of our extension, from the request's metadata or from its message's."""
        found = metadata.field(self.params, "metadata", metadata.KEY, name)
        if found is None:
            return metadata.field(self.params, "message", "metadata", metadata.KEY, name)
        return found

    def keep(self, value: Any) -> Json:
        """A stand-in for free-form JSON, which `restore` puts back in the reply.

        On its way through protobuf 42 would become 42.0, a long integer would lose digits, and
        deep nesting would fail.
        """
        self._kept.append(value)
        return {self._mark: len(self._kept) - 1}

    def restore(self, text: str | bytes) -> Any:
        def put_back(found: Json) -> Any:
            if self._mark not in found:
                return found
            index = int(found[self._mark])
            value, self._kept[index] = self._kept[index], None
            return value

        return json.loads(text, object_hook=put_back)


def encode(document: Any) -> bytes:
    """In ASCII, because some readers of a stream take U+2028 and its like for a line's end."""
    return to_json(document, inf_nan_mode="null", ensure_ascii=True)
