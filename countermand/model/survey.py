"""Walks an Outcome for those who display it: what it waits on, and what needs attention."""

from collections.abc import Iterator

from countermand.model.outcome import Child, Outcome, Step
from countermand.model.standing import UNCLEAN_EFFECTS

_UNDER_WAY = ("working", "canceling", "input-required")


def walk(scope: Outcome | Child, above: str = "") -> Iterator[tuple[str, Step | Child]]:
    """Every step and child with its path, parents first."""
    for step in scope.steps:
        yield above + step.name, step
    for child in scope.children:
        yield above + child.name, child
        yield from walk(child, f"{above}{child.name}/")


def waiting_on(outcome: Outcome) -> list[str]:
    """The innermost work that is under way, each with what it is doing."""
    found = []
    for path, item in walk(outcome):
        if item.effect in ("running", "undoing") and (isinstance(item, Step) or item.stop):
            found.append(f"{path} ({item.effect})")
        elif isinstance(item, Child) and item.state in _UNDER_WAY and item.stop is None:
            if item.kind not in ("branch", "delegation") and item.task_id is not None:
                found.append(f"{path} ({item.state})")
            elif item.kind not in ("branch", "delegation"):
                found.append(f"{path} (no task yet)")
    return found


def faults(outcome: Outcome) -> list[tuple[str, str]]:
    """The path of each thing that is unclean in itself, and the word for what is wrong."""
    found = []
    for path, item in walk(outcome):
        if isinstance(item, Child) and item.clean:
            continue
        if isinstance(item, Child) and item.stop == "unconfirmed":
            found.append((path, "unconfirmed"))
        elif item.effect is not None and item.effect in UNCLEAN_EFFECTS:
            found.append((path, item.effect))
        elif isinstance(item, Child) and item.kind not in ("branch", "delegation") and item.detail:
            found.append((path, "unclean"))
    return found
