"""What an Outcome says of the run and of each step and task must be true, clean or not."""

import math
from collections.abc import Iterator

from dev.chaos.checker.evidence import (
    AGENTS,
    INHERITED,
    Deeds,
    Json,
    Reading,
    Run,
    by_name,
    is_open,
    name_of,
    ref_in,
)
from dev.chaos.checker.losses import says_that_output_is_missing

_MAY_BEGIN_AGAIN = ("resends", "forks")
_MCP = ("tools", "old-era", "new-era")
_GIVE_NO_IDS = ("coder", *_MCP)


def each_began_once(run: Run) -> Iterator[str]:
    for name, done in run.deeds.items():
        once_only = done.is_task and done.node["agent"] not in _MAY_BEGIN_AGAIN
        if once_only and len(done.work) > 1 + run.resets + run.resumes:
            yield f"{name} was started {len(done.work)} times"
        keys = len({key.partition("@")[2] for key in done.holds | done.voids | done.letters})
        may_be_repeated = done.node["kind"] == "called-hold"
        again = run.resets * (done.node["kind"] != "letter") + run.resumes * (not done.is_letter)
        if keys > 1 + again and not may_be_repeated:
            yield f"{name} reached the bank under {keys} keys"


def each_undo_got_what_was_done(run: Run) -> Iterator[str]:
    """After a reset or a resume, an undo may be for a start that reached nobody."""
    for name, done in run.deeds.items():
        if done.is_call:  # Its attempts have a ref each, and a key each.
            given = {key.partition("@")[2]: key for key in done.voids}
            if any(given.get(key.partition("@")[2], key) != key for key in done.holds):
                yield f"the undo of {name} was given another call's arguments"
            continue
        real = {work.ref for work in done.work} if done.is_task else set(map(ref_in, done.holds))
        refs = set(map(ref_in, done.letters if done.is_task else done.voids))
        if real and not (run.resets or run.resumes) and (wrong := refs - real):
            yield f"the undo of {name} was given the ref {min(wrong)}, where it had {min(real)}"


def no_call_is_repeated_before_its_undo(run: Run) -> Iterator[str]:
    """Nor does a later attempt at an agent's step act before it. Its calls have a greater ref."""
    for agent in (done.node for done in run.deeds.values() if done.node["kind"] in AGENTS):
        calls = {name: run.deeds[name] for name in map(name_of, agent["members"])}
        acts = [(work.ref, work.began) for done in calls.values() for work in done.work]
        for name, done in calls.items() if not run.resets else ():
            for key, held in done.holds.items():
                voided = done.voids.get(key, math.inf)
                if any(held < again < voided for again in done.holds.values()):
                    yield f"{name} was made again before it had been undone"
                if any(ref > ref_in(key) and began < voided for ref, began in acts):
                    yield f"a later attempt acted before {name} had been undone"


def no_undo_follows_a_newer_run(run: Run) -> Iterator[str]:
    began, forced = min(run.newer.holds.values(), default=math.inf), run.forced_at or math.inf
    for name, done in run.deeds.items():
        if not run.is_old and any(began < arrived < forced for arrived in done.undos_arrived):
            yield f"{name} was undone after a newer run had begun"


def its_end_is_true(run: Run) -> Iterator[str]:
    first = run.readings[0].outcome
    if any(later.outcome["state"] != first["state"] for later in run.readings):
        yield "its state changed after it had settled"
    orphaned = (first["reason"] or {}).get("code") == "orphaned"
    if run.accepted and not (first["state"] == "canceled" or first["late_cancel"] or orphaned):
        yield f"an accepted cancel was lost: it {first['state']} with no late_cancel"


def each_item_is_true(run: Run, reading: Reading) -> Iterator[str]:
    declared = by_name(reading.outcome)
    output = {
        artifact["source"]: "".join(part["text"] or "" for part in artifact["parts"])
        for artifact in reading.outcome["artifacts"]
        if artifact["name"] == "result"
    }
    lacks_output = says_that_output_is_missing(run, reading.outcome)
    for name, done in run.deeds.items():
        effects = [item.get("effect") for _, item in declared[name]]
        if effects.count("undone") > done.undone(reading.time) and not done.was_unheard:
            yield f"{name} is called undone, but the bank had seen no undo"
        if done.node["kind"].endswith("hold") and effects.count("kept") > len(done.holds):
            yield f"{name} is called kept, but never happened"
        if "irreversible" in effects and not done.letters:
            yield f"{name} is called irreversible, but never happened"
        is_unsent_call = done.is_task and done.node["agent"] in _MCP and not done.happened
        needs_other_word = done.node["read_only"] or (_has_undo(done.node) and not is_unsent_call)
        if "attempted" in effects and needs_other_word:
            yield f"{name} is called attempted, though it is read-only or has an undo"
        # Of a step with no undo that did not complete, 0.2.0 said `none`.
        is_excused = done.node["read_only"] or (run.is_old and done.work and not done.is_task)
        has_effect = done.happened and not is_excused and done.node["kind"] not in AGENTS
        is_final = not any(is_open(reading.outcome, path) for path, _ in declared[name])
        if has_effect and set(effects) == {"none"} and is_final and not (run.resets or run.resumes):
            yield f"{name} is said to have had no effect, but had one"
        for path, child in declared[name] if done.is_task else ():
            if INHERITED not in path:  # It was judged in the run that sent it.
                text = None if lacks_output else output.get(path, "")
                yield from _task_is_true(run, done, child, text, reading.time)


def _has_undo(node: Json) -> bool:
    return bool(node["kind"].endswith("hold") or node["kind"] in ("tool", "task"))


def _task_is_true(
    run: Run, done: Deeds, child: Json, text: str | None, time: float
) -> Iterator[str]:
    name = child["name"]
    if child["stop"] == "not-started" and len(done.work) > done.resumes and not run.resets:
        yield f"{name} is called not-started, but was started"
    has_ids = all(work.id for work in done.work) and done.node["agent"] not in _GIVE_NO_IDS
    task = next((w for w in done.work if w.id == child["task_id"] or not has_ids), None)
    if child["task_id"] is None and done.resumes:
        return  # Whatever the agent had may be an earlier run's.
    if task is None:
        if (has_ids and child["task_id"]) or child["state"] == "completed":
            yield f"{name} names a task that its agent never had"
        return
    ended = child["stop"] in ("confirmed", "finished", "killed") or child["state"] == "completed"
    if ended and task.ended > time and (has_ids or not run.resets):
        yield f"{name} is called {child['stop'] or 'completed'}, but was still working"
    # The manual states this: a false end that is forgotten before any read-back.
    is_beyond_check = (
        done.node["manner"] == "lies-in-stream" and task.id in run.forgotten and not task.read_back
    )
    if has_ids and child["state"] == "completed" and not (task.completed or is_beyond_check):
        yield f"{name} is called completed, but had not completed"
    is_whole = ended and task.id not in run.forgotten
    is_right = text is None or (text == task.text if is_whole else task.text.startswith(text))
    if has_ids and done.node["manner"] != "bulky" and not is_right:
        yield f"the output of {name} is {text!r}, but the agent wrote {task.text!r}"
