"""The `messages` of a graph's state: those of earlier runs, and the record of its own."""

import contextlib
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from langchain_core.messages import BaseMessage, convert_to_messages, messages_from_dict
from langgraph._internal._constants import CONFIG_KEY_RUNTIME, CONFIG_KEY_STREAM
from langgraph.pregel.protocol import StreamProtocol
from langgraph.runtime import DEFAULT_RUNTIME

import countermand
from countermand import Messages
from countermand.frameworks.langgraph import wire

_WHOLE = {"AIMessageChunk": "ai"}
_ALL_OF = attrgetter(
    "__class__", "__dict__", "__pydantic_extra__", "__pydantic_private__", "__pydantic_fields_set__"
)


async def history(default: Sequence[Any] | None = None) -> list[BaseMessage]:
    """The conversation up to the end of the run before this one, to put before the new message.

    If Temporal no longer has it, this gives `default`. With no `default`, it raises UsageError.
    """
    given = default and _as_json(convert_to_messages(default))
    found = await countermand.history(given, format="langgraph")
    return messages_from_dict([{"type": each["type"], "data": each} for each in found])


class Record:
    """It follows what the graph adds to its messages, or changes there. What it removes stays."""

    def __init__(self, input: Any) -> None:
        given, is_list = _as_json(_messages_in(input)), isinstance(_channel(input), list)
        self.messages = Messages("langgraph", given if is_list else None)
        self.messages.add([] if is_list else given)
        self._has_input = bool(given)
        self._own: dict[str, BaseMessage] = {}
        self._seen: set[str] | None = None

    def config(self, given: Any) -> Any:
        """With this the graph, and each of its subgraphs, shows every state that it has."""
        if not self.messages.is_kept:
            return given
        stream = StreamProtocol(lambda chunk: self._take(chunk[2]), {"values"})
        ours = {CONFIG_KEY_RUNTIME: DEFAULT_RUNTIME, CONFIG_KEY_STREAM: stream}
        return {**(given or {}), "configurable": ours | (given or {}).get("configurable", {})}

    def _take(self, state: Any) -> None:
        now = _messages_in(state)
        ids = [each.id or f"at {number}" for number, each in enumerate(now)]
        if self._seen is None:  # The input, whose messages have been given ids.
            self._seen = set(ids)
            if self._has_input and now and now[-1].type == "human":
                self._own = {ids[-1]: now[-1].model_copy()}
                self.messages.add(_as_json(now[-1:]), replacing=True)
            return
        known = [number for number, id in enumerate(ids) if id in self._seen]
        if self._seen and not known:
            return  # A subgraph's own.
        pairs = [*zip(ids, now, strict=True)]
        changed = {id: each for id, each in pairs if _differ(self._own.get(id, each), each)}
        new = dict(pairs[max(known, default=-1) + 1 :])
        self.messages.add(_as_json([e for e in changed.values() if e.id]), replacing=True)
        self.messages.add(_as_json([*new.values()]))
        self._own |= {id: each.model_copy() for id, each in (changed | new).items()}
        self._seen |= new.keys()


def _differ(one: BaseMessage, other: BaseMessage) -> bool:
    """It is asked of every message at every turn, and a message's own `!=` is slow."""
    return bool(_ALL_OF(one) != _ALL_OF(other) and one != other)


def _channel(state: Any) -> Any:
    return state.get("messages") if isinstance(state, dict) else getattr(state, "messages", None)


def _messages_in(state: Any) -> list[BaseMessage]:
    """None of a state whose `messages` are something else."""
    with contextlib.suppress(ValueError, TypeError, KeyError, NotImplementedError):
        found = _channel(state) or []
        return convert_to_messages(found if isinstance(found, list) else [found])
    return []


def _as_json(messages: Sequence[BaseMessage]) -> list[Any]:
    return [
        wire.as_json(each.model_dump() | {"type": _WHOLE.get(each.type, each.type)})
        for each in messages
    ]
