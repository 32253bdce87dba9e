"""The evidence, sorted by run and by the name of each node of its plan.

A later undo or a resume begins a stage, which is a Run of its own here. It has all that the other
sides had done for the whole chain, until the next stage began.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Json = dict[str, Any]

NEWER = "newer"
"""The name of the one step of a run that supersedes another."""
AGENTS = ("agent", "pydantic_ai", "openai_agents", "langgraph")
"""The kinds whose members are calls of `@effect` functions."""
ALL = ""
"""The name of a plan's root."""
INHERITED = "before-resume"
"""The branch in which an Outcome lists what its run has inherited and not reused."""
FILES = "its files"
ANSWER, SESSION, STREAM = "the answer of ", "the session of ", "the stream of "
"""What a run may have lost. These three are followed by the name of an MCP call."""
UNDONE = "the record of the undo of "
"""The undo has landed, and the store may have lost the word of that."""
_TO_BE_ASKED = 15
"""Seconds after which a follow-up has asked a worker for a late answer that it holds."""
_TO_BE_HEARD = 3
"""Seconds that a worker may need to connect again, or to tell a run of a thread's end."""


class Work(NamedTuple):
    id: str | None
    began: float
    ended: float
    completed: bool
    text: str
    read_back: bool
    ref: str = ""
    was_told: bool = False
    was_unheard: bool = False
    """Its worker could not speak to Temporal for some of its life."""
    is_lost: bool = False
    """The same, and that worker has died."""
    is_unanswered: bool = False
    """It is an MCP call over HTTP whose answer no worker got, or lived to pass on."""
    may_lack_session: bool = False
    """Since it began, its server has been cut off, or its worker has been away."""


class Reading(NamedTuple):
    outcome: Json
    time: float


@dataclass
class Deeds:
    """All that the other sides did for one node.

    The bank's entries are times, by key. A key is `LABEL~REF@STEP_KEY`, or has no `~REF`.
    """

    node: Json
    work: list[Work] = field(default_factory=list)
    holds: dict[str, float] = field(default_factory=dict)
    voids: dict[str, float] = field(default_factory=dict)
    letters: dict[str, float] = field(default_factory=dict)
    """An irreversible step sends one, and so does the undo of a task."""
    undos_arrived: list[float] = field(default_factory=list)
    resumes: int = 0

    @property
    def is_task(self) -> bool:
        return bool(self.node["kind"] == "task")

    @property
    def is_call(self) -> bool:
        return bool(self.node["kind"].startswith("called"))

    @property
    def is_letter(self) -> bool:
        return bool(self.node["kind"].endswith("letter"))

    @property
    def was_unheard(self) -> bool:
        """The manual states this: a run takes a silent worker for dead."""
        return self.node["kind"] == "late-hold" and any(work.was_unheard for work in self.work)

    @property
    def is_lost(self) -> bool:
        return any(work.is_lost for work in self.work if self.node["kind"] not in AGENTS)

    @property
    def happened(self) -> bool:
        return bool(self.holds or self.work or (self.letters and not self.is_task))

    def undone(self, time: float) -> int:
        return sum(at < time for at in (self.letters if self.is_task else self.voids).values())

    def standing(self, time: float) -> int:
        """How many effects that have an undo it has ever had, less those undone by `time`."""
        if not self.is_task:
            return sum(self.voids.get(key, math.inf) >= time for key in self.holds)
        if self.resumes:
            return self._tasks_standing(time) if self.node["undo"] else 0
        # The agent that takes an answer as a new task has one effect for all of them.
        tasks = self.work[:1] if self.node["agent"] == "forks" else self.work
        undone = Counter(ref_in(key) for key, at in self.letters.items() if at < time)
        return (Counter(task.ref for task in tasks) - undone).total() if self.node["undo"] else 0

    def _tasks_standing(self, time: float) -> int:
        """An undo of a send that reached nobody does not undo the task of a later run."""
        tasks = list(self.work)
        for key, at in self.letters.items():
            undone = next((t for t in tasks if t.ref == ref_in(key) and t.began < at < time), None)
            tasks = [task for task in tasks if task is not undone]
        return len(tasks)


@dataclass
class Run:
    name: str
    plan: Json
    ending: str
    is_old: bool
    """It began under 0.2.0."""
    resets: int
    approved: bool
    accepted: bool
    """The caller was told that its cancel was in time."""
    returned: dict[str, list[str]]
    """What each child delegation returned, if Temporal has it as completed."""
    started_by_release: list[str]
    """Those of them that a worker of 0.2.0 started."""
    forced_at: float | None
    """When an operator forced the undos of a superseded run."""
    lost_files: bool
    """The store has lost some of its files for good."""
    readings: list[Reading]
    forgotten: set[str]
    logs_end: float
    deeds: dict[str, Deeds] = field(default_factory=dict)
    newer: Deeds = field(default_factory=lambda: Deeds({"kind": "hold"}))
    """What the run that superseded it did."""
    kept: Collection[str] = ()
    undone: Collection[str] = ()
    """The nodes that its caller asked to keep, and later to undo."""
    stood: Collection[str] = ()
    """The steps at the top of the plan that had completed before that cancel was sent."""
    began: float = 0
    is_resumed: bool = False
    """This stage began with a resume."""
    earlier: list["Run"] = field(default_factory=list)
    is_last: bool = True

    @property
    def resumes(self) -> int:
        return sum(stage.is_resumed for stage in (*self.earlier, self))

    def below(self, names: Collection[str]) -> set[str]:
        """The names of these nodes, and of all that are in them."""
        tops = [self.plan] if ALL in names else [self.deeds[name].node for name in names]
        return {name_of(node) for top in tops for node in nodes(top)}

    @property
    def lost(self) -> set[str]:
        """The ids of forgotten tasks, the names of steps whose threads' workers died, and more."""
        lost = self.forgotten | {name for name, done in self.deeds.items() if done.is_lost}
        for name, done in self.deeds.items():
            if done.node["agent"] in ("old-era", "new-era"):
                lost |= {STREAM + name} if done.node["agent"] == "new-era" else set()
                # A call may be lost on its way, also when a reset makes it for the second time.
                may_be_lost = len(done.work) <= self.resets
                if may_be_lost or any(work.is_unanswered for work in done.work):
                    lost.add(ANSWER + name)
                if may_be_lost or any(work.may_lack_session for work in done.work):
                    lost |= {SESSION + name} if done.node["undo_is_a_call"] else set()
            if self.lost_files and done.happened and not done.standing(math.inf):
                lost.add(UNDONE + name)
        return lost | ({FILES} if self.lost_files else set())


def _stages_of(record: Json, shared: Json) -> list[Run]:
    first = {name: value for name, value in record.items() if name != "stages"}
    stages: list[Run] = []
    for stage in (first, *record["stages"]):
        readings = [Reading(**reading) for reading in stage["readings"]]
        fields: Json = first | stage | shared | {"readings": readings, "earlier": list(stages)}
        run = Run(**fields)
        for before in stages[-1:]:
            before.logs_end, before.is_last = run.began, False
            run.returned = before.returned | stage.get("returned", {})
        stages.append(run)
    return stages


def runs_in(evidence: Json) -> list[Run]:
    shared = {"forgotten": set(evidence["forgotten"]), "logs_end": evidence["time"]}
    runs = [run for record in evidence["runs"] for run in _stages_of(record, shared)]
    by_label: dict[str, list[tuple[Deeds, float]]] = {}
    for run in runs:
        until = math.inf if run.is_last else run.logs_end
        for node in filter(name_of, nodes(run.plan)):
            run.deeds[name_of(node)] = done = Deeds(node, resumes=run.resumes)
            by_label.setdefault(node["label"], []).append((done, until))
        by_label[f"{run.name}:{NEWER}"] = [(run.newer, until)]

    def deeds(key: str, time: float) -> list[Deeds]:
        return [done for done, until in by_label[_label_in(key)] if time < until]

    for work in evidence["work"]:
        fields = {name: work[name] for name in Work._fields if name in work}
        away = [(since, until) for pid, since, until in evidence["absences"] if pid == work["pid"]]
        fields["was_unheard"] = any(
            since < work["ended"] + _TO_BE_HEARD and work["began"] < until + _TO_BE_HEARD
            for since, until in away
        )
        fields["is_lost"] = fields["was_unheard"] and any(until == math.inf for _, until in away)
        if work["is_over_http"]:
            fields |= _of_an_mcp_call(work, away, evidence["mcp_outages"])
        for done in deeds(work["label"], work["began"]):
            done.work.append(Work(**fields, ref=ref_in(work["label"])))
    for arrived, time, kind, key in evidence["bank"]:
        for done in deeds(key, time):
            _book(done, arrived, time, kind, key)
    return runs


def _of_an_mcp_call(work: Json, away: list[tuple[float, float]], outages: list[float]) -> Json:
    died = min((since for since, until in away if until == math.inf), default=math.inf)
    is_disturbed = any(work["began"] < time for time in (*outages, *(until for _, until in away)))
    is_unanswered = work["is_unanswered"] or died < work["ended"] + _TO_BE_ASKED
    return {"is_unanswered": is_unanswered, "may_lack_session": is_disturbed}


def _book(done: Deeds, arrived: float, time: float, kind: str, key: str) -> None:
    if kind == "post":
        done.voids.pop(key, None)  # Only a later retraction undoes it.
    books = {"hold": done.holds, "post": done.holds, "letter": done.letters}
    books |= {"void": done.voids, "retract": done.voids}
    books.get(kind, {}).setdefault(key, time)
    if kind in ("void", "retract") or (kind == "letter" and done.is_task):
        done.undos_arrived.append(arrived)


def _label_in(key: str) -> str:
    return key.partition("@")[0].partition("~")[0]


def ref_in(key: str) -> str:
    return key.partition("@")[0].partition("~")[2]


def name_of(node: Json) -> str:
    return str(node["label"].partition(":")[2])


def nodes(plan: Json) -> Iterator[Json]:
    yield plan
    for member in plan["members"]:
        yield from nodes(member)


def items(scope: Json, above: str = "") -> Iterator[tuple[str, Json]]:
    """Every step and child of an Outcome, with its path."""
    for step in scope["steps"]:
        yield above + step["name"], step
    for child in scope["children"]:
        yield above + child["name"], child
        yield from items(child, f"{above}{child['name']}/")


def is_open(outcome: Json, path: str) -> bool:
    """Whether `path` is below a child delegation that has yet to settle, and may still act."""
    return any(
        path.startswith(f"{above}/") and item["stop"] == "unconfirmed"
        for above, item in items(outcome)
    )


def node_at(path: str) -> str:
    """A call is listed in its agent's branch, under its function's name and a number."""
    parts = (part.rstrip("+") for part in f"//{path}".split("/"))
    *_, above, name = (part for part in parts if not part.startswith(INHERITED))
    return f"{above}.{re.split('[-+]', name)[0]}" if above.partition("-")[0] in AGENTS else name


def by_name(outcome: Json) -> dict[str, list[tuple[str, Json]]]:
    """A node has several items only after a reset or a resume, or if it is a repeated call."""
    found = defaultdict(list)
    for path, item in items(outcome):
        if not item["name"].startswith(INHERITED):
            found[node_at(path)].append((path, item))
    return found
