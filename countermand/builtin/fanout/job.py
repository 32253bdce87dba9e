"""The input of `fanout`."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
    model_validator,
)
from temporalio import workflow

from countermand.model import limits, names
from countermand.model.inputs.durations import Seconds
from countermand.model.values import portable
from countermand.saga import patches

MOST_CALLS = 1000
_SWITCHES = ("yes", "no", "true", "false", "on", "off")
_NOTHING = ("none", "null", "nil", "nothing", "n/a", "na", "-", "skip", "never", "no undo", "noop")


def _minds_new_rules() -> bool:
    """A run that 0.1.0 took must still replay."""
    return (
        not workflow.in_workflow()
        or workflow.unsafe.is_read_only()
        or patches.is_on(names.JOB_PATCH)
    )


def _name(text: str) -> str:
    if not (0 < len(text) <= limits.NAME_LENGTH and text.isprintable() and "/" not in text):
        raise ValueError(f"use 1 to {limits.NAME_LENGTH} printable characters and no '/'")
    return text


def _message(value: Any) -> Any:
    if not isinstance(value, str | dict | list):
        raise ValueError("give text, a mapping or a list; put a number or a bare word in quotes")
    if isinstance(value, str) and not value.strip():
        raise ValueError("it is empty; write what the agent is to do")
    return portable(value)


def _count(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("give a number")
    return value


Name = Annotated[str, AfterValidator(_name)]
Count = Annotated[int, BeforeValidator(_count), Field(ge=1)]
Message = Annotated[
    Any, AfterValidator(_message), WithJsonSchema({"type": ["string", "object", "array"]})
]
TimeLimit = Annotated[Seconds, Field(ge=0.001), WithJsonSchema({"type": ["string", "number"]})]


class _Input(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, hide_input_in_errors=True)


class Call(_Input):
    """One message to one agent."""

    agent: Name = Field(description="An agent in the config.")
    name: Name | None = Field(default=None, description="By default, the agent's name.")
    message: Message
    undo: Message | None = Field(
        default=None, description="Sent to the same agent if the call is no longer wanted."
    )
    timeout: TimeLimit | None = None
    undo_timeout: TimeLimit = 300
    context_id: str | None = Field(
        default=None, min_length=1, max_length=1000, description="A conversation to continue."
    )

    @property
    def label(self) -> str:
        return self.name or self.agent

    @field_validator("undo", mode="before")
    @classmethod
    def _is_meant_as_a_message(cls, undo: Any) -> Any:
        word = str(undo).strip().lower()
        if word in _SWITCHES or (undo is not None and word in _NOTHING and _minds_new_rules()):
            raise ValueError("give the message that undoes the call, or leave undo out")
        return None if undo is None else _message(undo)

    @field_validator("undo_timeout")
    @classmethod
    def _is_bounded(cls, seconds: float) -> float:
        if seconds > 3600:
            raise ValueError("a cancel waits for it, so it can be 1h at most")
        return seconds


class Job(_Input):
    """Calls to agents, and how many of them must succeed."""

    calls: list[Call] = Field(min_length=1, max_length=MOST_CALLS)
    mode: Literal["all", "race", "quorum"] = "all"
    quorum: Count | None = Field(default=None, description="With mode quorum: how many.")
    limit: Count | None = Field(default=None, description="How many calls run at once.")

    @field_validator("calls", mode="before")
    @classmethod
    def _is_a_list(cls, calls: Any) -> Any:
        if not isinstance(calls, list | tuple):
            raise ValueError("give a list of calls, each with a name, an agent and a message")
        return calls

    @field_validator("calls")
    @classmethod
    def _names_differ(cls, calls: list[Call]) -> list[Call]:
        first: dict[str, int] = {}
        for index, call in enumerate(calls):
            if first.setdefault(call.label, index) != index:
                raise ValueError(
                    f"calls {first[call.label]} and {index} are both called {call.label!r}; "
                    "give each a name of its own"
                )
        return calls

    @field_validator("quorum")
    @classmethod
    def _can_be_reached(cls, quorum: int | None, info: ValidationInfo) -> int | None:
        if quorum is not None and info.data.get("mode", "quorum") != "quorum":
            raise ValueError("this needs mode: quorum")
        if quorum is not None and "calls" in info.data and quorum > len(info.data["calls"]):
            raise ValueError(f"it cannot be more than the {len(info.data['calls'])} calls")
        return quorum

    @model_validator(mode="after")
    def _has_its_quorum(self) -> Self:
        if self.mode == "quorum" and self.quorum is None:
            raise ValueError("mode quorum needs quorum, the number of calls that must succeed")
        return self

    def first_unknown_agent(self, agents: Collection[str]) -> int | None:
        """The index of the first call to an agent that is not among `agents`."""
        return next((n for n, call in enumerate(self.calls) if call.agent not in agents), None)
