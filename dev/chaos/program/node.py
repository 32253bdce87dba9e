"""A plan is a tree of these."""

from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel

Kind = Literal[
    # Steps at the bank.
    "hold",
    "bulky-hold",
    "declined-hold",
    "balky-hold",
    "late-hold",
    "tool",
    "letter",
    # Steps with no undo, which work for a time.
    "turn",
    "thread",
    "command",
    # Temporal's own calls.
    "activity",
    "local-activity",
    "workflow",
    # Children.
    "task",
    "branch",
    "child",
    "loop",
    "gather",
    "race",
    "quorum",
    # Agents, each in a branch of its own: one in a step, and the frameworks' loops.
    "agent",
    "pydantic_ai",
    "openai_agents",
    "langgraph",
    # Their members, which are calls of `@effect` functions.
    "called-hold",
    "called-look",
    "called-letter",
    # Calls that start nothing.
    "approve",
    "forgotten-approve",
    "commit",
    "continue",
    "raise",
]

FRAMEWORKS: tuple[Kind, ...] = ("pydantic_ai", "openai_agents", "langgraph")


class Node(BaseModel):
    kind: Kind
    label: str = ""
    """`RUN:NAME`. Every request carries it, so that the logs can be laid beside the plan."""
    members: list["Node"] = []
    agent: str = ""
    manner: str = ""
    seconds: float = 0
    """How long a step or one of Temporal's own calls works."""
    undo: bool = True
    undo_is_a_call: bool = False
    """The undo of a tool's call is another, which needs the same session."""
    adopt: bool | None = None
    """What a child is given, if anything. With False, its effects are meant to stand."""
    limit: int | None = None
    read_only: bool = False
    interrupts: bool = False
    """A cancel interrupts an agent's step."""
    varies: bool = False
    """The program gives it a random `ref`, so its argument is another on each replay."""
    ref: str = ""
    steady: bool = False
    """An agent in a step gives its calls the same arguments on every attempt."""
    ballast: int = 0
    """How many characters are added to a step's argument, to bring it to the store."""
    padding: str = ""
    on_cancel: Literal["cancel", "finish", "detach"] = "cancel"
    order: Literal["", "wait_for_clean", "independent"] = ""
    awaited: bool = True
    caught: bool = False
    kept: list[str] = []
    """What the run meant to keep before it continued as new."""

    @property
    def name(self) -> str:
        return self.label.partition(":")[2]

    @property
    def mark(self) -> str:
        """What the other side is told: the label, and the ref if it has one."""
        return f"{self.label}~{self.ref}" if self.ref else self.label

    @property
    def function(self) -> str:
        """A call is named `AGENT.FUNCTION`, so an agent calls each function at most once."""
        return self.name.partition(".")[2]

    @property
    def prompt(self) -> str:
        """What a framework's loop tells its model, which makes a script of it."""
        return f"plan={self.model_dump_json(exclude_defaults=True).encode().hex()}"

    def walk(self) -> Iterator["Node"]:
        yield self
        for member in self.members:
            yield from member.walk()
