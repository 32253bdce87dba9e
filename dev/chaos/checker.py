"""Judges Outcomes by the agents' and the bank's own logs. It imports nothing of Countermand.

    python -m dev.chaos.checker evidence.json

A run has one reading of its Outcome or more, each with the length of every log at that moment.
So a claim must have been true when it was made, and must still be true at the end.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Json = dict[str, Any]
NEVER = float("inf")


@dataclass
class Task:
    agent: str
    id: str
    text: str = ""
    at: dict[str, float] = field(default_factory=lambda: defaultdict(lambda: NEVER))
    """Where in its agent's log each kind of entry first came."""


@dataclass
class Deeds:
    """All that the other side did under one path of one run."""

    tasks: list[Task] = field(default_factory=list)
    keys: set[str] = field(default_factory=set)
    at: dict[str, float] = field(default_factory=lambda: defaultdict(lambda: NEVER))
    """Where in the bank's log it was held, voided, or a letter was sent."""

    @property
    def stands(self) -> bool:
        return self.at["hold"] < NEVER and self.at["void"] == NEVER


def violations(evidence: Json) -> list[str]:
    deeds, found = _deeds(evidence), []
    for run in evidence["runs"]:
        said = _check_run(run, deeds[run["name"]], set(evidence["forgotten"]))
        found += [f"{run['name']}: {violation}" for violation in dict.fromkeys(said)]
    return found


def _deeds(evidence: Json) -> dict[str, dict[str, Deeds]]:
    deeds: dict[str, dict[str, Deeds]] = defaultdict(lambda: defaultdict(Deeds))

    def under(label: str) -> Deeds:
        run, _, path = label.replace(":", "/").partition("/")
        return deeds[run][path]

    for at, (kind, key) in enumerate(evidence["bank"]):
        done = under(key.partition("@")[0])
        done.keys.add(key)
        done.at[kind] = min(done.at[kind], at)
    for agent, log in evidence["agents"].items():
        tasks = {}
        for at, kind, id, label, detail in log:
            if kind == "started":
                tasks[id] = Task(agent, id)
                under(label).tasks.append(tasks[id])
            tasks[id].at[kind] = min(tasks[id].at[kind], at)
            tasks[id].text += detail if kind == "chunk" else ""
    return deeds


def items(scope: Json, above: str = "") -> Iterator[tuple[str, Json]]:
    for step in scope["steps"]:
        yield above + step["name"], step
    for child in scope["children"]:
        yield above + child["name"], child
        yield from items(child, f"{above}{child['name']}/")


def _check_run(run: Json, deeds: dict[str, Deeds], forgotten: set[str]) -> Iterator[str]:
    for path, done in deeds.items():
        if len(done.tasks) > 1:
            yield f"{path} was started {len(done.tasks)} times"
        if len(done.keys) > 1:
            yield f"{path} reached the bank under {len(done.keys)} keys"
    outcomes = [reading["outcome"] for reading in run["readings"]]
    if not outcomes or outcomes[0]["state"] not in ("completed", "canceled", "failed"):
        yield "it never settled"
        return
    first = outcomes[0]
    if any(later["state"] != first["state"] for later in outcomes):
        yield "its state changed after it had settled"
    orphaned = (first["reason"] or {}).get("code") == "orphaned"
    heard = first["state"] == "canceled" or first["late_cancel"] or orphaned
    if run["cancel"] == "accepted" and not heard:
        yield f"an accepted cancel was lost: it {first['state']} with no late_cancel"
    for reading in run["readings"]:
        yield from _check_claims(reading["outcome"], deeds, reading["logs"])
        if reading["outcome"]["clean"]:
            yield from _check_clean(reading["outcome"], deeds, reading["logs"])
            declared = {"": reading["outcome"], **dict(items(reading["outcome"]))}
            yield from _check_kept(run["plan"], declared, wanted=True)
    yield from loose_ends(outcomes[-1], forgotten)


def _check_claims(outcome: Json, deeds: dict[str, Deeds], now: dict[str, int]) -> Iterator[str]:
    """What it says of each step and task, clean or not."""
    output = {each["source"]: each for each in outcome["artifacts"] if each["name"] == "result"}
    for path, item in items(outcome):
        done, effect = deeds[path], item.get("effect")
        is_step = "kind" not in item
        if effect == "undone" and done.at["void" if is_step else "letter"] >= now["bank"]:
            yield f"{path} is called undone, but the bank had seen no undo"
        deed = {"kept": "hold", "irreversible": "letter"}.get(effect or "")
        if is_step and deed and done.at[deed] >= now["bank"]:
            yield f"{path} is called {effect}, but never happened"
        if effect == "none" and (done.stands or done.at["letter"] < NEVER or done.tasks):
            yield f"{path} is said to have had no effect, but had one"
        if item.get("kind") in ("a2a", "agent"):
            yield from _check_task(path, item, done.tasks, output.get(path), now)


def _check_task(
    path: str, child: Json, tasks: list[Task], artifact: Json | None, now: dict[str, int]
) -> Iterator[str]:
    if child["stop"] == "not-started" and tasks:
        yield f"{path} is called not-started, but was started"
    task = next((task for task in tasks if task.id == child["task_id"]), None)
    if task is None:
        if child["task_id"] or child["state"] == "completed":
            yield f"{path} names a task that its agent never had"
        return
    ended = child["stop"] in ("confirmed", "finished") or child["state"] == "completed"
    if ended and task.at["stopped"] >= now[task.agent]:
        yield f"{path} is called {child['stop'] or 'completed'}, but was still working"
    if child["state"] == "completed" and task.at["completed"] >= now[task.agent]:
        yield f"{path} is called completed, but had not completed"
    text = "".join(part["text"] for part in artifact["parts"]) if artifact else ""
    if not task.text.startswith(text) or (ended and text != task.text):
        yield f"the output of {path} is {text!r}, but the agent wrote {task.text!r}"


def _check_clean(outcome: Json, deeds: dict[str, Deeds], now: dict[str, int]) -> Iterator[str]:
    declared = dict(items(outcome))
    for path, done in list(deeds.items()):
        item = declared.get(path, {})
        effect = item.get("effect")
        for task in done.tasks:
            if item.get("stop") == "detached":
                continue
            if task.at["stopped"] >= now[task.agent]:
                yield f"clean, but {path} was still working"
            if task.id != item.get("task_id"):
                yield f"clean, but the task of {path} is not declared"
        held = done.at["hold"] < NEVER and done.at["void"] >= now["bank"]
        if held and effect != "kept":
            yield f"clean, but the bank held {path}, which is called {effect}"
        if done.at["letter"] < NEVER and effect not in ("irreversible", "undone"):
            yield f"clean, but the letter of {path} is not declared"
        if effect == "kept" and min(done.at["void"], done.at["letter"]) < NEVER:
            yield f"clean with {path} kept, but it has been undone"


def _check_kept(node: Json, declared: dict[str, Json], wanted: bool) -> Iterator[str]:
    """An effect with an undo may stand only where the program meant to keep it."""
    path = node["label"].partition("/")[2]
    item = declared.get(path, {})
    if item.get("effect") == "kept" and not wanted:
        yield f"clean, but {path} has an undo that never ran"
    if node["kind"] in ("branch", "child"):
        left_alone = node["kind"] == "child" and not node["undo"]
        wanted = item.get("state") == "completed" and (wanted or left_alone)
    if node["kind"] == "race" and sum(_keeps(each, declared) for each in node["members"]) > 1:
        yield "clean, but the effects of a race's loser stand"
    for member in node["members"]:
        yield from _check_kept(member, declared, wanted)


def _keeps(node: Json, declared: dict[str, Json]) -> bool:
    kept = declared.get(node["label"].partition("/")[2], {}).get("effect") == "kept"
    return kept or any(_keeps(member, declared) for member in node["members"])


def loose_ends(outcome: Json, forgotten: set[str]) -> Iterator[str]:
    """What a follow-up should have finished by itself, once all is calm and all work has ended."""
    if outcome["clean"]:
        return
    excuses = 0
    for path, item in items(outcome):
        effect = item.get("effect")
        if item.get("kind") in ("a2a", "agent") and item["stop"] == "unconfirmed":
            # With no id, or an agent that no longer knows it, only a person can tell.
            if item["task_id"] is not None and item["task_id"] not in forgotten:
                yield f"{path} is still unconfirmed, though its agent can say that it has ended"
            excuses += 1
        elif effect == "unknown" and item["name"] == "receipt":
            excuses += 1  # It is irreversible, and its reply was lost.
        elif effect in ("running", "unknown", "undo-due", "undoing", "undo-failed"):
            yield f"{path} is still {effect}"
        elif effect == "undo-held" and outcome["committed"]:
            excuses += 1
    if not excuses:
        yield "it is still not clean, and nothing in it needs a person"


if __name__ == "__main__":
    found = violations(json.loads(Path(sys.argv[1]).read_text()))
    print(*found, f"{len(found)} violations", sep="\n")
    sys.exit(bool(found))
