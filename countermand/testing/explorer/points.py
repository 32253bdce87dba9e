"""The points at which a run is interrupted, and what the explorer says about them."""

from dataclasses import dataclass, field
from typing import Self

from countermand.model.errors import UsageError
from countermand.model.outcome import Outcome

FAULTS = ("cancel", "fail")
RESUME = "resume"
"""In place of a fault: a cancel that keeps all, after which the run is resumed."""
MOMENTS = ("before", "during", "after")
KINDS = ("step", "effect", "send", "child", "question", "undo")
UNDISTURBED = "undisturbed"
_JOINT = " + "

Site = tuple[str, str]
"""The kind of a thing that a run does, and its path."""


@dataclass(frozen=True)
class Point:
    fault: str
    moment: str
    kind: str
    path: str
    cause: "Point | None" = None
    """For a point in an undo: the earlier one that makes the run unwind."""

    def __str__(self) -> str:
        own = f"{self.fault} {self.moment} {self.kind} {self.path}"
        return f"{self.cause}{_JOINT}{own}" if self.cause else own

    @classmethod
    def parse(cls, text: str) -> Self:
        earlier, _, own = text.rpartition(_JOINT)
        match own.split(" ", 3):
            case [fault, moment, kind, path] if (
                fault in (*FAULTS, RESUME) and moment in MOMENTS and kind in KINDS
            ):
                return cls(fault, moment, kind, path, cls.parse(earlier) if earlier else None)
        raise UsageError(
            f"{text!r} is not a point; write it as a report does, like 'cancel during step charge'"
        )


def points_at(
    site: Site, cause: Point | None = None, faults: tuple[str, ...] = FAULTS
) -> list[Point]:
    kind, path = site
    if kind == "question":
        return [Point(faults[0], "during", kind, path)]
    return [Point(fault, moment, kind, path, cause) for moment in MOMENTS for fault in faults]


@dataclass
class Exploration:
    """What was tried, by the name of each point."""

    outcomes: dict[str, Outcome] = field(default_factory=dict)
    unclean: list[str] = field(default_factory=list)
    """Here irreversible work was cut off, or a tool that declares nothing was wound down. The
    Outcome asks for a person, and is not checked."""
    missed: list[str] = field(default_factory=list)
    """The run took another way and never came to these, as a race's loser may."""


class BrokenPoint(AssertionError):
    """The first point at which the check did not hold."""

    def __init__(self, point: str, problem: str, trace: list[str], outcome: Outcome) -> None:
        lines = [f"{outcome.delegation} breaks at: {point}", "", problem, ""]
        lines += [f"  {line}" for line in trace]
        lines += ["", f"To run only this point, pass only={point!r}"]
        super().__init__("\n".join(lines))
        self.point = point
        self.outcome = outcome
