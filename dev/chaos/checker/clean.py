"""What `clean` means: nothing still runs, and every effect that stands was meant to be kept.

The program says what it means to keep, in its result, and its caller what is to be kept at a cancel
or undone later. The Outcome's own account of its steps and children plays no part in that.
"""

import math
from collections.abc import Iterator

from dev.chaos.checker.evidence import (
    AGENTS,
    INHERITED,
    Deeds,
    Json,
    Run,
    by_name,
    items,
    name_of,
    nodes,
)

_CONTESTS = {"race": 1, "quorum": 2}
_RAW = ("activity", "local-activity", "workflow")


def loose_in_fact(run: Run, outcome: Json, time: float) -> Iterator[str]:
    """Work that went on after `time`, and effects that stood then or came later, unwanted."""
    wanted = set(outcome["result"] or ()) if outcome["state"] == "completed" else set()
    kept = run.below(run.kept) if outcome["state"] != "completed" else set()
    if (outcome["reason"] or {}).get("code") == "chaos":
        wanted |= {name for name in kept.intersection(run.stood) if name.startswith("hold")}
    wanted -= (undone := run.below(run.undone))
    allowed = wanted | (kept - undone) | _meant_to_stand(run, run.plan)
    if run.is_resumed and _was_refused_at_its_start(outcome):
        allowed |= {name for name, done in run.earlier[-1].deeds.items() if done.standing(math.inf)}
    wanted |= set() if run.resets else _meant_to_stand(run, run.plan, in_contests=False)
    for name, done in run.deeds.items():
        if done.was_unheard and name not in wanted:
            can_be_mended = run.is_last and not (done.is_lost or run.newer.holds)
            if can_be_mended and done.standing(run.logs_end) > (name in allowed):
                yield f"{name} stands, though its worker has come back"
            continue
        if _works_on(run, done, outcome, time):
            yield f"{name} was still working"
        if done.standing(time) > (name in allowed):
            yield f"{name} stands, which the program did not mean to keep"
        if name in wanted and not done.standing(run.logs_end) and not (done.is_task and run.resets):
            yield f"{name} does not stand, which the program meant to keep"
        if done.is_letter and any(at > time for at in done.letters.values()):
            yield f"{name} was sent later"
    for contest in (node for node in nodes(run.plan) if node["kind"] in _CONTESTS):
        keeping = sum(_keeps_any(run, member, time) for member in contest["members"])
        # A contest that was cut short has no losers.
        if keeping > _CONTESTS[contest["kind"]] and kept.isdisjoint(map(name_of, nodes(contest))):
            yield f"the effects of a loser of {name_of(contest)} stand"
    gate = next((node for node in run.plan["members"] if "approve" in node["kind"]), None)
    if gate and not run.approved and run.deeds[name_of(run.plan["members"][-1])].happened:
        yield "its letter was sent without approval"


def _was_refused_at_its_start(outcome: Json) -> bool:
    """A bulk cancel of its tenant does that while it lasts, and leaves what the run took over."""
    has_begun = any(INHERITED not in path for path, _ in items(outcome) if path)
    keeps = any(each["verb"] == "keep" for each in outcome.get("decisions") or ())
    return outcome["state"] == "canceled" and keeps and not has_begun


def _meant_to_stand(run: Run, scope: Json, in_contests: bool = True) -> set[str]:
    """What completed child delegations keep, whatever becomes of their parents."""
    kept = set(run.returned.get(name_of(scope), ()) if _stands_alone(run, scope) else ())
    for member in scope["members"] if in_contests or scope["kind"] not in _CONTESTS else ():
        kept |= _meant_to_stand(run, member, in_contests)
    return kept


def _stands_alone(run: Run, child: Json) -> bool:
    """It committed, or its plan says `adopt=False`, which for 0.2.0 was the default."""
    has_old_default = child["adopt"] is None and name_of(child) in run.started_by_release
    commits = any(member["kind"] == "commit" for member in child["members"])
    return child["adopt"] is False or has_old_default or commits


def _keeps_any(run: Run, member: Json, time: float) -> bool:
    deeds = (run.deeds[name] for name in map(name_of, nodes(member)) if name)
    return any(done.standing(time) and not done.was_unheard for done in deeds)


def _works_on(run: Run, done: Deeds, outcome: Json, time: float) -> bool:
    """Each exception is one that the manual states."""
    if done.node["on_cancel"] == "detach" or done.was_unheard:
        return False
    may_be_taken_for_dead = done.is_call or done.node["kind"] in AGENTS
    return any(w.ended > time and not (may_be_taken_for_dead and w.was_unheard) for w in done.work)


def undeclared(run: Run, outcome: Json) -> Iterator[str]:
    """Work and letters that the Outcome does not own up to."""
    declared = by_name(outcome)
    for name, done in run.deeds.items():
        listed = [item for _, item in declared[name]]
        is_sent = done.is_letter and done.letters
        if is_sent and not any(item["effect"] == "irreversible" for item in listed):
            yield f"{name} was sent, and is not declared so"
        if run.resumes:
            continue  # It need not list what an earlier run did and undid. See after_stop.py.
        if done.happened and not listed and done.node["kind"] not in _RAW:
            yield f"{name} is not declared"
        elif done.is_call and len(done.holds | done.letters) > len(listed):
            yield f"a call of {name} is not declared"
        if done.is_task and done.node["agent"] != "forks":
            ids = {work.id for work in done.work} - {item.get("task_id") for item in listed}
            if ids - {None} and done.node["on_cancel"] != "detach":
                yield f"a task of {name} is not declared"
