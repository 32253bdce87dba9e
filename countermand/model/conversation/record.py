"""A loop's record: output of the scope that runs it, with a part for each thing that happens."""

from dataclasses import dataclass, field
from operator import not_
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from countermand.model import names
from countermand.model.entry import Entry
from countermand.model.ledger import Ledger
from countermand.model.transcript import Chunk
from countermand.model.values import Part, Record

Json = dict[str, Any]
FormatName = Literal["plain", "chat-completions", "pydantic-ai", "openai-agents", "langgraph"]
CALL = "+"
"""A call's tag is that of its loop, this, and a number."""


class ToolCall(Record):
    """A model's call of a tool. Its `id` is ours, and no other call in the run's tree has it."""

    id: str
    name: str
    arguments: Any = None
    result: Any = None
    failed: bool = Field(default=False, exclude_if=not_)


class Begun(Record):
    kind: Literal["begun"] = "begun"
    format: FormatName
    rank: int | None = None
    """In a conversation, the loops with the highest are its own: see `Messages`."""


class Said(Record):
    kind: Literal["said"] = "said"
    messages: list[Json]
    after: int
    """How many entries the run had made by then."""
    replaces: bool = False
    """Each takes the place of the one with its id, or else of the last, if that has no id."""


class Called(Record):
    kind: Literal["called"] = "called"
    call: ToolCall
    models_id: str


class Returned(Record):
    kind: Literal["returned"] = "returned"
    call: ToolCall
    standing: list[str]
    """The paths of the effects that it had left."""


class Ended(Record):
    kind: Literal["ended"] = "ended"
    is_whole: bool


class Default(Record):
    """The caller's own copy of the earlier messages, which the run has had to use."""

    kind: Literal["default"] = "default"
    format: FormatName
    messages: list[Json]


Item = Begun | Said | Called | Returned | Ended | Default
_ITEM: TypeAdapter[Item] = TypeAdapter(Annotated[Item, Field(discriminator="kind")])


def chunk_of(loop: str, at: int, item: Item) -> Chunk:
    """As text, for a message may be nested more deeply than a part's data may."""
    return Chunk(id=names.LOOP + loop, at=at, parts=[Part(data=item.model_dump_json())])


def is_record(chunk: Chunk) -> bool:
    return chunk.id.startswith(names.LOOP)


def items_in(chunk: Chunk) -> list[Item]:
    return [_ITEM.validate_json(part.data) for part in chunk.parts]


@dataclass
class Loop:
    tag: str
    begun: Begun
    items: list[Item] = field(default_factory=list)

    @property
    def said(self) -> list[Json]:
        return [
            message for each in self.items if isinstance(each, Said) for message in each.messages
        ]

    def place(self) -> list[int]:
        """To sort by: its execution's number, and its own."""
        return [*map(int, self.tag.rpartition("/")[2].split("."))]

    @property
    def is_whole(self) -> bool | None:
        """None until it has ended."""
        return next((each.is_whole for each in self.items if isinstance(each, Ended)), None)


def loops_in(ledger: Ledger, scope: Entry) -> list[Loop]:
    chunks = filter(is_record, ledger.transcript(scope).chunks())
    found = [(chunk.id.removeprefix(names.LOOP), items_in(chunk)) for chunk in chunks]
    return [Loop(tag, first, rest) for tag, (first, *rest) in found if isinstance(first, Begun)]


def default_in(ledger: Ledger) -> Default | None:
    chunks = filter(is_record, ledger.transcript(ledger.root).chunks())
    items = (item for chunk in chunks for item in items_in(chunk))
    return next((item for item in items if isinstance(item, Default)), None)


def call_of(ledger: Ledger, entry: Entry) -> str | None:
    """The id of the tool call that this work is part of."""
    tags = (each.part_of or "" for each in (entry, *ledger.ancestors(entry)))
    return next((tag for tag in tags if CALL in tag), None)
