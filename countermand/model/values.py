"""The small values that cross every boundary: reasons, money, parts, replies and undos."""

import base64
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    GetPydanticSchema,
    PlainSerializer,
    SerializerFunctionWrapHandler,
    TypeAdapter,
    ValidationError,
    model_serializer,
)
from pydantic_core import to_json, to_jsonable_python

from countermand.model import limits
from countermand.model.errors import UsageError, describe

Input = TypeVar("Input")
Result = TypeVar("Result")

_ANY: TypeAdapter[Any] = TypeAdapter(Any)

Money = Annotated[
    Decimal,
    Field(ge=0, lt=10**15),
    PlainSerializer(lambda amount: format(amount, "f"), return_type=str, when_used="json"),
]


def portable(value: Any) -> Any:
    """`value`, which is JSON, once it is sure to survive being written into a record and read.

    A value that failed there instead would leave its workflow stuck.
    """
    level = [value]
    for _ in range(limits.NESTING):
        level = [
            inner
            for outer in level
            if isinstance(outer, dict | list)
            for inner in (outer.values() if isinstance(outer, dict) else outer)
        ]
        if not level:
            to_json(value)
            return value
    raise ValueError(f"data is nested more than {limits.NESTING} levels deep")


_Words = TypeVar("_Words")
Open = Annotated[_Words, GetPydanticSchema(lambda _, schema_of: schema_of(str))]
"""One of these words, to a type checker. Any text is read, as another release may have more."""


def with_sorted_sets(value: Any) -> Any:
    """Its JSON, if it has a set in it, whose order differs between processes. Otherwise None."""
    found = []

    def sort(each: Any) -> Any:
        if isinstance(each, dict):
            return {key: sort(inner) for key, inner in each.items()}
        if isinstance(each, set | frozenset):
            found.append(each)
            return sorted(map(sort, each), key=lambda inner: to_json(inner, fallback=str))
        return [*map(sort, each)] if isinstance(each, list | tuple) else each

    try:
        ordered = sort(_ANY.dump_python(value, by_alias=True))
        return to_jsonable_python(ordered) if found else None
    except Exception:
        return None  # Whoever converts it in earnest says what is wrong.


class Record(BaseModel):
    """Data that is stored. Unknown fields are ignored, so an older reader opens a newer record."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    def plain(self) -> dict[str, Any]:
        """As JSON values, less the defaults: the form that any payload converter can carry."""
        return self.model_dump(mode="json", exclude_defaults=True)


class Identity(Record):
    """Whom a run acts for."""

    principal: str | None = None
    labels: dict[str, str] = Field(default_factory=dict)


class UnseenAttempt(Record):
    """How to trace an attempt that nobody saw end: its worker, or the history that names that."""

    worker: str | None = None
    run: str | None = None
    execution: str | None = None


class Reason(Record):
    """Why work was stopped, and who asked."""

    code: str
    by: str | None = None
    note: str | None = None


class Spend(Record):
    """Cost. `None` means that nobody said, which is not the same as zero."""

    usd: Money | None = None
    tokens: Annotated[int, Field(ge=0, lt=2**63)] | None = None

    def __add__(self, other: "Spend") -> "Spend":
        return _joined([self, other], sum)

    @staticmethod
    def total(amounts: list["Spend"]) -> "Spend":
        return _joined(amounts, sum)

    def at_least(self, other: "Spend") -> "Spend":
        """The later of two running totals, so that a repeated report counts once."""
        return _joined([self, other], max)


def _joined(amounts: list[Spend], join: Any) -> Spend:
    usd = [each.usd for each in amounts if each.usd is not None]
    tokens = [each.tokens for each in amounts if each.tokens is not None]
    return Spend(
        usd=min(join(usd), Decimal(10**15 - 1)) if usd else None,
        tokens=min(join(tokens), 2**63 - 1) if tokens else None,
    )


class AttemptSpend(Spend):
    """The running total of one attempt at a step."""

    estimated: bool = False
    least: Spend | None = None
    """The low end of an estimate, which is what a budget goes by."""
    final: bool = False
    """The attempt has ended, so it will spend no more."""


def spend_of(usd: object, tokens: object) -> Spend:
    """The arguments of a `spend()` call."""
    try:
        return Spend.model_validate({"usd": usd, "tokens": tokens})
    except ValidationError as error:
        raise UsageError(f"spend(): {describe(error)}") from None


class Budget(Spend):
    """The most that a run and all its descendants may spend."""

    model_config = ConfigDict(extra="forbid")

    def overshoot(self, spent: Spend) -> Spend | None:
        """By how much `spent` is over, or None while it is within the budget."""
        over = {
            unit: used - cap
            for unit in ("usd", "tokens")
            if (cap := getattr(self, unit)) is not None
            and (used := getattr(spent, unit)) is not None
            and used > cap
        }
        return Spend(**over) if over else None


class Part(Record):
    """One piece of a message or an artifact: `text`, `data`, a file (`raw` or `url`), or a `ref`.

    `raw` is base64. A `ref` stands for a part of `size` bytes that is kept in the store.
    """

    text: str | None = None
    data: Annotated[Any, AfterValidator(portable)] = None
    raw: str | None = None
    url: str | None = None
    filename: str | None = None
    media_type: str | None = None
    ref: str | None = None
    size: int | None = None

    @classmethod
    def file(
        cls, content: bytes, filename: str | None = None, media_type: str | None = None
    ) -> Self:
        """A part that carries a file."""
        return cls(raw=base64.b64encode(content).decode(), filename=filename, media_type=media_type)

    def weight(self) -> int:
        """About how many bytes this part takes."""
        content = self.text or self.raw or self.url or self.ref
        return len(content) if content else len(to_json(self.data))

    def byte_count(self) -> int:
        """The size of its content, as a reference to it states."""
        if self.raw is not None:
            return len(self.raw.rstrip("=")) * 3 // 4
        return self.weight() if self.text is None else len(self.text.encode())

    @model_serializer(mode="wrap")
    def _only_what_is_set(self, dump: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        # A return annotation would replace this model's JSON schema.
        return {name: value for name, value in dump(self).items() if value is not None} or {
            "data": None
        }


def as_parts(value: object) -> list[Part]:
    """Text, bytes, a Part, a list of Parts, or anything that pydantic can write as JSON."""
    if isinstance(value, str):
        return [Part(text=value)]
    if isinstance(value, bytes):
        return [Part.file(value)]
    if isinstance(value, Part):
        return [value]
    if isinstance(value, list | tuple) and value and all(isinstance(p, Part) for p in value):
        return list(value)
    return [Part(data=to_jsonable_python(value))]


def checked_parts(what: str, value: object) -> list[Part]:
    try:
        parts = as_parts(value)
        to_json(parts)
    except Exception as error:
        raise UsageError(f"{what} must be text, JSON data or parts: {describe(error)}") from None
    return parts


class Artifact(Record):
    """Something that was produced. `source` is the path of what made it; the root's is empty."""

    source: str
    name: str
    complete: bool
    parts: list[Part]

    @property
    def text(self) -> str:
        return "".join(part.text or "" for part in self.parts)


class Reply(Record):
    """What an agent gave. `text` is all its text, and `data` its last data part."""

    name: str
    text: str = ""
    data: Any = None
    artifacts: list[Artifact] = Field(default_factory=list)
    task_id: str | None = None
    context_id: str | None = None
    complete: bool = False


Keep = bool | list[str]
"""What a wind-down leaves standing: all that has completed, or the work at these paths."""


class Decision(Record):
    """Somebody's choice about what a run has done. With no `names`, it is about all of it."""

    verb: Literal["keep", "undo", "resume"]
    names: list[str] = Field(default_factory=list)
    by: str | None = None
    time: float = 0

    def __str__(self) -> str:
        done = {"keep": "kept", "undo": "undone", "resume": "resumed"}[self.verb]
        what = ", ".join(self.names) or ("the run" if self.verb == "resume" else "all")
        return f"{what} {done}" + (f" by {self.by}" if self.by else "")


class Session(Record):
    """One run's connection to a server that may keep state between calls."""

    id: str
    holder: str | None = None
    """The task queue of the worker that has it."""
    lost: bool = False
    is_adoptable: bool = False
    """Its run's parent may take over the undos of its calls."""
    is_unclear: bool = False
    """It stands for whichever session holds the work that an undo reverses, which is not known."""
    is_only_read: bool = False
    """On a call's entry: that call changes nothing in it."""


@dataclass(frozen=True)
class Undo(Generic[Input, Result]):
    """The argument of an undo activity.

    `result` is None if it was never learned. The action may then still be on its way, so the
    undo must make `step_key` refuse it.
    """

    input: Input
    result: Result | None
    step_key: str
    reason: Reason
    principal: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    """Like `principal`, those of the run."""
    host: str | None = None
    cwd: str | None = None
    """Like `host`, what the work was given."""
    sessions: dict[str, Session] = field(default_factory=dict)
    """Those of the run with MCP servers, for `send_undo`."""
