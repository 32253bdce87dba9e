"""What a resumed run compares of a node's steps, and how it makes a reused result its own.

A message that has no id gets a random one in each run. LangChain's have a prefix and ours a mark,
so a state is compared by their places, and a result that names one is given this run's.
"""

import base64
import contextlib
import random
import re
import uuid
from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage, SystemMessage
from langchain_core.prompts import BasePromptTemplate
from langchain_core.runnables import RunnableBinding
from langchain_core.tools import BaseTool
from pydantic import BaseModel

from countermand import compare_arguments
from countermand.frameworks.langgraph import code, wire
from countermand.frameworks.turns import digest_of

_AS_THEY_ARE = ("graph", "path", "build", "tool", "approved", "after", "setup")
_MARK = "c0c7e2a4"
_UUID = re.compile(rb"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}")
_GENERATED = re.compile(rf"(?:lc_|(?={_MARK}))({_UUID.pattern.decode()})")


def message_id(source: random.Random) -> uuid.UUID:
    return uuid.UUID(int=int(_MARK, 16) << 96 | source.getrandbits(96), version=4)


def generated_ids(state: Any) -> list[str]:
    """Those of the messages in it, in order."""

    def walk(value: Any) -> Iterator[str]:
        if isinstance(value, BaseMessage):
            yield value.id or ""
        elif isinstance(value, BaseModel) or is_dataclass(value):
            yield from walk(dict(getattr(value, "__dict__", {})))
        elif isinstance(value, dict | list | tuple):
            for each in value.values() if isinstance(value, dict) else value:
                yield from walk(each)

    return [found[1] for id in dict.fromkeys(walk(state)) if (found := _GENERATED.fullmatch(id))]


def numbered(data: bytes, ids: list[str]) -> bytes:
    """With each of these ids replaced by one that has only its place."""
    return _replaced(data, {id: str(uuid.UUID(int=place)) for place, id in enumerate(ids)})


def places_of_ids(packed: str, state: Any) -> dict[str, int]:
    """For the ids that a step's output names: the place of each in the state that it was given."""
    named = {each.decode() for each in _UUID.findall(_data(packed))}
    return {id: place for place, id in enumerate(generated_ids(state)) if id in named}


def with_own_ids(packed: str, places: dict[str, int], state: str) -> str:
    if not places:
        return packed
    own = generated_ids(wire.unpack(state))
    data = _replaced(_data(packed), {id: own[at] for id, at in places.items() if at < len(own)})
    return f"{packed.partition(':')[0]}:{base64.b64encode(data).decode()}"


def _replaced(data: bytes, ids: dict[str, str]) -> bytes:
    """All are of one length, so packed data stays whole."""
    return _UUID.sub(lambda id: ids.get(id[0].decode(), id[0].decode()).encode(), data)


def _data(packed: str) -> bytes:
    return base64.b64decode(packed.partition(":")[2])


def setup_of(parts: list[Any]) -> str:
    """A digest of the models, prompts and tools that a node has, which its state does not show."""

    def about(part: Any) -> Any:
        if isinstance(part, BaseChatModel):
            return [type(part).__name__, part._identifying_params]
        if isinstance(part, BaseTool):
            return [part.name, part.description, part.args]
        if isinstance(part, RunnableBinding):
            return part.kwargs
        if isinstance(part, SystemMessage):
            return part.content
        if isinstance(part, BasePromptTemplate):
            return part.to_json()
        if code.is_middleware(part):
            return {key: each for key, each in vars(part).items() if isinstance(each, str)}
        return None

    found = []
    for part in parts:
        with contextlib.suppress(Exception):  # The node may never use it, so it must not fail it.
            found += [digest_of(known)] if (known := about(part)) else []
    return digest_of(found)


def _work(arguments: list[Any]) -> Any:
    """Not a pause's answers: the workflow checks those against the ones that a result has."""
    call = arguments[0]
    state, chosen = wire.unpack(call["state"]), None
    if call["tool"]:
        state, chosen = state["state"], {**state["tool_call"], "id": None}
    around = wire.unpack(call["surroundings"])
    metadata = around["config"].pop("metadata", {})
    around["metadata"] = {k: v for k, v in metadata.items() if not k.startswith("langgraph_")}
    given = [
        numbered(_data(wire.pack(state)), generated_ids(state)).hex(),
        wire.pack([chosen, around]),
    ]
    return [*given, *map(call.get, _AS_THEY_ARE)]


def _occasion(arguments: list[Any]) -> Any:
    call = arguments[0]
    metadata = wire.unpack(call["surroundings"])["config"].get("metadata", {})
    id = call["tool"] and wire.unpack(call["state"])["tool_call"]["id"]
    return wire.as_json([id, metadata.get("langgraph_step"), metadata.get("langgraph_path")])


compare_arguments(wire.ACTIVITY, _work, occasion=_occasion)
