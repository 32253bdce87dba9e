"""Draws what each run does, and what is done to it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from random import Random
from typing import Literal

from dev.chaos.delegations import Node
from dev.chaos.world import AGENTS, MANNERS

Ending = Literal[
    "none", "client", "gateway", "signal", "temporal", "deadline", "terminate", "terminate-child"
]
_ENDINGS: dict[Ending, int] = {
    "none": 4,
    "client": 6,
    "gateway": 3,
    "signal": 1,
    "temporal": 1,
    "deadline": 1,
    "terminate": 2,
    "terminate-child": 2,
}
_SOON_OVER = [name for name, manner in MANNERS.items() if manner.then != "run"]


@dataclass
class Script:
    name: str
    plan: Node
    ending: Ending
    after: int
    """The ending comes once the run has reached the bank or an agent this often."""
    delay: float
    child: str | None


def draw(seed: int, number: int) -> Script:
    dice = Random(f"{seed}/{number}")
    [ending] = dice.choices(list(_ENDINGS), list(_ENDINGS.values()))
    name = f"run-{number}"
    # Work that never ends by itself shows a lost cancel, so it needs a run that is sure to get one.
    drawer = _Drawer(dice, endless=ending not in ("none", "terminate-child"))
    members = [drawer.node(name, 0) for _ in range(dice.randint(2, 3))]
    if ending == "terminate-child":
        members.insert(1, drawer.scope("child", name, 0))
    tail = dice.choice(["", "", "commit", "commit", "raise"])
    if tail == "commit":
        members += [Node(kind="commit"), Node(kind="letter", label=f"{name}/receipt")]
    elif tail == "raise":
        members.append(Node(kind="raise"))
    plan = Node(kind="branch", label=name, members=members)
    children = [node.label.partition("/")[2] for node in nodes(plan) if node.kind == "child"]
    leaves = sum(node.kind in ("hold", "task", "letter") for node in nodes(plan))
    delay = dice.choice([0, 0.02, 0.1, 0.5]) * dice.random()
    child = dice.choice(children) if children else None
    after = 0 if dice.random() < 0.05 else dice.randint(1, leaves)
    return Script(name, plan, ending, after, delay, child)


def nodes(plan: Node) -> Iterator[Node]:
    yield plan
    for member in plan.members:
        yield from nodes(member)


class _Drawer:
    def __init__(self, dice: Random, endless: bool) -> None:
        self._dice = dice
        self._manners = list(MANNERS) if endless else _SOON_OVER
        self._numbers = count(1)

    def node(self, above: str, depth: int) -> Node:
        dice = self._dice
        kinds = ["hold"] * 4 + ["task"] * 4
        kinds += ["gather", "gather", "race", "branch", "child"] * (depth < 1 + dice.randint(0, 1))
        kind = dice.choice(kinds)
        if kind in ("branch", "child"):
            return self.scope("branch" if kind == "branch" else "child", above, depth)
        if kind in ("gather", "race"):
            members = [self.node(above, depth + 1) for _ in range(2)]
            group: Literal["race", "gather"] = "race" if kind == "race" else "gather"
            return Node(kind=group, members=members, caught=dice.random() < 0.5)
        label = f"{above}/{kind}-{next(self._numbers)}"
        if kind == "hold":
            return Node(kind="hold", label=label, wait_for_clean=dice.random() < 0.2)
        task = Node(kind="task", label=label, undo=dice.random() < 0.6, caught=dice.random() < 0.5)
        task.agent = dice.choice(list(AGENTS))
        task.manner = dice.choice(self._manners) if dice.random() < 0.6 else "brisk"
        if (chance := dice.random()) < 0.1:
            task.on_cancel = "finish" if task.undo or chance < 0.05 else "detach"
        return task

    def scope(self, kind: Literal["branch", "child"], above: str, depth: int) -> Node:
        dice = self._dice
        label = f"{above}/{kind}-{next(self._numbers)}"
        members = [self.node(label, depth + 1) for _ in range(dice.randint(1, 2))]
        adopted, caught = dice.random() < 0.7, dice.random() < 0.5
        return Node(kind=kind, label=label, members=members, undo=adopted, caught=caught)
