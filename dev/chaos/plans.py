"""Draws what each run does, and what is done to it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from random import Random
from typing import Any, Literal, TypeVar

from dev.chaos.program.delegations import THREAD_TIMEOUT
from dev.chaos.program.node import FRAMEWORKS, Kind, Node
from dev.chaos.world import http_tools
from dev.chaos.world.manners import MANNERS, SIMULATED

T = TypeVar("T")

Ending = Literal[
    "none",
    "client",
    "gateway",
    "signal",
    "temporal",
    "deadline",
    "terminate",
    "terminate-child",
    "cancel-child",
    "budget",
    "supersede",
    "bulk",
]
RESETS = 0.07
"""The share of runs that are reset."""
SEQUELS = 0.4
"""Of the runs that the client cancels or that are left alone, the share that have a sequel."""
HTTP_CALLS = 0.15
"""Of the brisk tasks of A2A agents, in runs with no sequel: the share that become MCP calls."""
_NOT_SURE_TO_END = ("none", "terminate-child", "cancel-child", "budget")

_BALLAST = 200_000

# Each table gives weights.
_ENDINGS: dict[Ending, float] = {
    "none": 6,
    "client": 6,
    "gateway": 2,
    "signal": 1,
    "temporal": 1,
    "deadline": 1,
    "terminate": 2,
    "terminate-child": 1,
    "cancel-child": 1,
    "budget": 1,
    "supersede": 1.5,
    "bulk": 1,
}
_LEAVES: dict[Kind, float] = {
    "hold": 16,
    "task": 22,
    "bulky-hold": 1.5,
    "late-hold": 1,
    "balky-hold": 2,
    "declined-hold": 0.5,
    "tool": 2,
    "turn": 2,
    "thread": 0.5,
    "command": 0.5,
    "activity": 2,
    "local-activity": 1,
    "workflow": 1,
}
_OLD_LEAVES: dict[Kind, float] = _LEAVES | {"bulky-hold": 0, "late-hold": 0}
_AGENT_IN_A_STEP, _FRAMEWORK = 6, 0.4
_FUNCTIONS = {
    "reserve": 6,
    "reserve_or_stop": 4,
    "reserve_in_thread": 4,
    "reserve_in_place": 1,
    "look": 3,
    "mail": 1,
}
_CALLS: dict[str, Kind] = {"look": "called-look", "mail": "called-letter"}
_TREES: dict[Kind, float] = {
    "gather": 6,
    "race": 4,
    "quorum": 1,
    "branch": 3,
    "child": 5,
    "loop": 2,
}
_AGENTS: dict[str, float] = {
    **dict.fromkeys(SIMULATED, 8),
    "coder": 2,
    "jobs": 4,
    "tools": 2,
    "resends": 0.5,
    "forks": 0.5,
}
_RACERS: dict[Kind, float] = {"hold": 2, "task": 4, "branch": 1, "child": 2}
"""A race gives only its winner's result, from which these can be told apart."""


@dataclass
class Sequel:
    """What its caller keeps at a cancel, and does once the run is clean."""

    keep: Literal["nothing", "all", "part"]
    undo: Literal["nothing", "all", "part"]
    undoing: Literal["once", "twice", "two at once", "against a resume"]
    resumes: int
    """Each resumed run but the last is cancelled in its turn."""
    changed: Node | None = None
    """The input of the last resumed run, in which one node has another argument."""
    undoes_last: bool = False
    """All of the last resumed run is undone."""


@dataclass
class Script:
    name: str
    plan: Node
    ending: Ending
    after: int
    """The ending comes once the run has reached another side this often, and `delay` has passed."""
    delay: float
    child: str | None = None
    """The path of the child that the ending is for."""
    reset: float | None = None
    """It is reset before its ending, to a point this far into its history."""
    approves: bool = True
    is_old: bool = False
    """It begins under the workers of the release before this one."""
    options: dict[str, Any] = field(default_factory=dict)
    """For `client.start`."""
    sequel: Sequel | None = None

    def has(self, **fields: object) -> bool:
        return any(fields.items() <= vars(node).items() for node in self.plan.walk())


def draw(
    seed: int,
    number: int,
    old: bool = False,
    resets: float = RESETS,
    frameworks: Sequence[Kind] = (),
    agents: float = 1,
    sequels: float = SEQUELS,
    http_calls: float = HTTP_CALLS,
) -> Script:
    """An `old` script is one that 0.2.0 can run, and is right about.

    It has no large value, which 0.2.0 would leave on a disk that no later worker has.
    """
    dice, name = Random(f"{seed}/{number}"), f"run-{number}"
    ending = _pick(dice, _ENDINGS)
    later = Random(f"{seed}/{number}/sequel")
    has_sequel = ending in ("client", "none") and not old and later.random() < sequels
    sequel = _sequel(later) if has_sequel else None
    weights: dict[Kind, float] = {"agent": _AGENT_IN_A_STEP * agents}
    weights |= dict.fromkeys(frameworks, _FRAMEWORK * agents)
    # Work that never ends by itself shows a lost cancel, so it needs a run that is sure to get one.
    endless = ending not in _NOT_SURE_TO_END and not (sequel and sequel.resumes)
    drawer = _Drawer(dice, name, endless=endless, old=old, agents=weights)
    plan = drawer.root(with_child=ending.endswith("-child"))
    if sequel and sequel.resumes:
        drawer.make_resumable(plan)
        sequel.changed = _with_one_change(later, plan) if later.random() < 0.4 else None
    leaves = sum(not node.members and node.label != "" for node in plan.walk())
    after = 0 if dice.random() < 0.05 else dice.randint(1, leaves)
    script = Script(name, plan, ending, after, dice.choice([0, 0.02, 0.1, 0.5]) * dice.random())
    script.approves, script.is_old = dice.random() < 0.7, old
    script.child = dice.choice([*child_paths(plan).values()] or [None])
    script.sequel = sequel
    if dice.random() < resets and not sequel:
        script.reset = dice.choice([0, dice.random()])
    if ending != "gateway":
        script.options = _options(dice, script, number)
    if not (old or sequel):
        _call_over_http(Random(f"{seed}/{number}/http"), script, http_calls, endless)
    return script


def _call_over_http(dice: Random, script: Script, share: float, endless: bool) -> None:
    """These take the place of tasks that would go well, so no other mishap gets rarer."""
    manners = [each for each in http_tools.MANNERS if endless or not each.startswith("endless")]
    for node in script.plan.walk():
        is_plain = node.agent in SIMULATED and node.manner == "brisk" and node.on_cancel != "detach"
        if is_plain and dice.random() < share:
            node.agent = dice.choices(http_tools.AGENTS, [3, 1])[0]
            node.manner = dice.choice(manners) if dice.random() < 0.6 else "brisk"
            # The server's log cannot tell the undos of two calls in one session apart.
            may_be = node.undo and node.agent == "old-era" and script.reset is None
            node.undo_is_a_call = may_be and dice.random() < 0.5


def _sequel(dice: Random) -> Sequel:
    return Sequel(
        keep=dice.choice(["all", "all", "all", "part", "part", "nothing"]),
        undo=dice.choice(["nothing", "nothing", "all", "part", "part"]),
        undoing=dice.choice(["once", "twice", "two at once", "against a resume"]),
        resumes=dice.choice([0, 1, 1, 1, 2]),
        undoes_last=dice.random() < 0.4,
    )


def _with_one_change(dice: Random, plan: Node) -> Node | None:
    """What a child has made its own would stand beside its replacement, so that is left alone."""

    def open_to_change(scope: Node) -> Iterator[Node]:
        if scope.kind.endswith("hold") or scope.kind in ("tool", "task"):
            yield from [scope] * (scope.kind != "called-hold")
        commits = scope.kind == "child" and any(each.kind == "commit" for each in scope.members)
        for member in () if scope.adopt is False or commits else scope.members:
            yield from open_to_change(member)

    changed = plan.model_copy(deep=True)
    if not (nodes := list(open_to_change(changed))):
        return None
    dice.choice(nodes).ref = "changed"
    return changed


def _options(dice: Random, script: Script, number: int) -> dict[str, Any]:
    options: dict[str, Any] = {"id": script.name}
    match script.ending:
        case "deadline":
            options["deadline"] = 2 + 2 * script.after
        case "budget":
            options["budget"] = {"tokens": 15 * script.after + 5}
        case "supersede":
            options["supersede"] = script.name
    options["principal"] = dice.choice(["ann", "bob", "unlucky"])
    if dice.random() < 0.05:
        options["id"] = script.name.ljust(240, "x")
    if script.ending == "bulk" or (script.reset is None and dice.random() < 0.2):
        options["labels"] = {"tenant": f"tenant-{number // 20}"}
    return options


def child_paths(scope: Node, above: str = "") -> dict[str, str]:
    """The path of each child delegation, by its name."""
    paths = {}
    for node in scope.members:
        below = f"{above}{node.name}/" if node.kind in ("branch", "child", "loop") else above
        if node.kind == "child":
            paths[node.name] = above + node.name
        paths |= child_paths(node, below)
    return paths


def _pick(dice: Random, weights: dict[T, float]) -> T:
    return dice.choices(list(weights), list(weights.values()))[0]


class _Drawer:
    def __init__(
        self, dice: Random, run: str, endless: bool, old: bool, agents: dict[Kind, float]
    ) -> None:
        self._dice, self._run, self._endless, self._old = dice, run, endless, old
        self._numbers = count(1)
        self._leaves = _OLD_LEAVES if old else _LEAVES | agents
        # The racers' weights add up to a sixth of the leaves'.
        self._racers = _RACERS | {kind: weight / 6 for kind, weight in agents.items() if not old}

    def root(self, with_child: bool) -> Node:
        members = [self._any(0, False) for _ in range(self._dice.randint(2, 3))]
        if with_child:
            members.insert(1, self._node("child", 0, False))
        if self._chance(0.08):
            members.insert(self._dice.randint(1, len(members) - 1), Node(kind="continue"))
        tails: dict[Kind | None, float] = {None: 10, "commit": 5, "approve": 3, "raise": 3}
        tails["forgotten-approve"] = 0.4
        root = Node(kind="branch", members=members + self._tail(_pick(self._dice, tails)))
        # This makes both its input and its result large.
        root.kept = ["ballast".ljust(_BALLAST)] if self._lately(0.04) else []
        return root

    def make_resumable(self, root: Node) -> None:
        """Most arguments stay the same, so that there is something to reuse, or not to repeat."""
        for node in root.walk():
            node.varies &= self._chance(0.2)
            node.steady = node.kind == "agent"
            if node.agent in ("forks", "resends"):  # Their logs do not tell one send from two.
                node.agent, node.manner = "streams", "brisk"
        if self._chance(0.4):
            root.members.insert(self._dice.randint(0, 1), self._new("letter"))

    def _tail(self, kind: Kind | None) -> list[Node]:
        if kind in (None, "raise"):
            return [Node(kind="raise")] if kind else []
        gate = [] if kind in (None, "commit") else [self._new(kind or "approve")]
        return [*gate, Node(kind="commit"), self._new("letter")]

    def _chance(self, chance: float) -> bool:
        return self._dice.random() < chance

    def _lately(self, chance: float) -> bool:
        """The chance of what an old script never has."""
        return self._chance(chance) and not self._old

    def _new(self, kind: Kind) -> Node:
        node = Node(kind=kind, label=f"{self._run}:{kind}-{next(self._numbers)}")
        if kind.endswith("hold") or kind in ("tool", "task"):
            node.varies = self._lately(0.5)
        node.read_only = kind == "turn" and self._lately(0.5)
        return node

    def _any(self, depth: int, in_contest: bool) -> Node:
        weights = self._leaves
        if depth <= self._dice.randint(0, 1):
            weights = weights | _TREES
        return self._node(_pick(self._dice, weights), depth, in_contest)

    def _node(self, kind: Kind, depth: int, in_contest: bool) -> Node:
        dice = self._dice
        node = self._new(kind)
        node.caught = self._chance(0.6)
        match node.kind:
            case "branch" | "child":
                node.members = [self._any(depth + 1, in_contest) for _ in range(dice.randint(1, 2))]
                if node.kind == "child":
                    node.adopt = dice.choice([None, None, None, True, False])
                if node.kind == "child" and not in_contest and self._chance(0.1):
                    node.members += self._tail("commit")
            case "gather":
                size, node.limit = dice.choice([(2, None), (2, None), (2, 1), (3, 1), (3, 2)])
                node.members = [self._any(depth + 1, in_contest) for _ in range(size)]
            case "race" | "quorum":
                node.members = self._contenders(2 if kind == "race" else 3, depth + 1)
            case "loop":
                node.members = [self._turn(calls) for calls in (2, 1, 0)[dice.randint(0, 1) :]]
            case kind if kind == "agent" or kind in FRAMEWORKS:
                self._agent(node, in_contest)
            case "task":
                self._task(node)
            case "hold":
                node.order = dice.choice(["", "", "", "wait_for_clean"])
                node.order = "independent" if self._chance(0.25) else node.order
            case "bulky-hold":
                node.ballast = dice.choice([0, _BALLAST])
            case "late-hold":
                node.seconds = THREAD_TIMEOUT + dice.choice([2, 6, 9, 16])
            case "thread":
                node.seconds = dice.choice([0.2, 0.2, 0.2, THREAD_TIMEOUT + 5])
            case "turn" | "activity" | "local-activity" | "workflow":
                node.seconds = dice.choice([0.2, 1, 3])
                node.awaited = node.kind == "turn" or self._chance(0.7)
        return node

    def _contenders(self, number: int, depth: int) -> list[Node]:
        if not self._chance(0.3):
            return [self._node(_pick(self._dice, self._racers), depth, True) for _ in range(number)]
        # Children that each book something, and finish together.
        children = [self._node("child", 99, True) for _ in range(number)]
        for child in children:
            child.members = [self._new("hold")]
        return children

    def _turn(self, calls: int) -> Node:
        turn = self._new("turn")
        turn.seconds = self._dice.choice([0.2, 0.2, 1, 3])
        turn.members = [
            self._node(self._dice.choice(["tool", "task"]), 9, True) for _ in range(calls)
        ]
        for call in turn.members:
            call.caught = True
        return turn

    def _agent(self, agent: Node, in_contest: bool) -> None:
        dice, in_a_step = self._dice, agent.kind == "agent"
        agent.manner = dice.choice(["in-turn", "at-once", *["fails-once"] * in_a_step])
        agent.seconds = dice.choice([0.1, 0.1, 0.5, 2])
        agent.interrupts = in_a_step and self._chance(0.6)
        agent.read_only = not in_a_step or self._chance(0.5)
        weights: dict[str, float] = dict(_FUNCTIONS)
        weights["mail"] *= not in_contest
        weights["reserve_in_place"] *= in_a_step
        for function in dict.fromkeys(_pick(dice, weights) for _ in range(dice.randint(1, 4))):
            call = Node(kind=_CALLS.get(function, "called-hold"), label=f"{agent.label}.{function}")
            call.read_only, call.caught = function == "look", self._chance(0.8)
            # What blocks its worker's event loop is kept short.
            call.seconds = 0.1 if function == "reserve_in_place" else dice.choice([0.1, 0.1, 1])
            if self._chance(0.2):
                call.manner = dice.choice(["raises", *["impatient"] * in_a_step])
            agent.members.append(call)

    def _task(self, task: Node) -> None:
        task.agent = _pick(self._dice, _AGENTS)
        manners = [
            manner
            for manner in MANNERS[task.agent]
            if (self._endless or not manner.startswith("endless"))
            and not (self._old and manner == "bulky")
        ]
        task.manner = self._dice.choice(manners) if self._chance(0.6) else manners[0]
        task.undo = self._chance(0.6)
        if self._chance(0.1) and not task.manner.startswith(("asks", "endless")):
            can_detach = not task.undo and task.agent in SIMULATED
            task.on_cancel = "detach" if can_detach else "finish"
