"""The promises of keep, undo and resume, over a whole chain of runs.

That a letter is sent once is in claims.py, and what may stand at each stage is in clean.py.
"""

import math
from collections import Counter
from collections.abc import Iterator

from dev.chaos.checker.evidence import INHERITED, Deeds, Json, Reading, Run, by_name


def _undoable(run: Run) -> Iterator[tuple[str, Deeds]]:
    for name, done in run.deeds.items():
        is_step = done.node["kind"].endswith("hold") or done.node["kind"] == "tool"
        if (is_step or (done.is_task and done.node["undo"])) and not done.was_unheard:
            yield name, done


def nothing_is_done_while_it_stands(run: Run) -> Iterator[str]:
    for name, done in _undoable(run) if run.resumes else ():
        if done.is_task:
            starts = sorted(work.began for work in done.work)
            is_doubled = any(done.undone(at) < number for number, at in enumerate(starts))
        else:
            spans = [(at, done.voids.get(key, math.inf)) for key, at in done.holds.items()]
            is_doubled = any(held < again < voided for held, voided in spans for again, _ in spans)
        if is_doubled:
            yield f"{name} was done again while it stood"


def each_effect_has_one_owner(run: Run, reading: Reading) -> Iterator[str]:
    """Of a clean Outcome: it lists as kept just what stands, and no undo had a key of its own."""
    if not (run.kept or run.earlier):
        return
    declared, starts = by_name(reading.outcome), _starts(run, reading.outcome)
    for name, done in _undoable(run):
        kept = [item for _, item in declared[name] if item.get("effect") == "kept"]
        if len(kept) > done.standing(math.inf):
            said = "reused" if any(item.get("reused") for item in kept) else "kept"
            yield f"{name} reads {said}, and does not stand"
        if len(kept) < done.standing(math.inf):
            yield f"{name} stands, and no run answers for it"
        keys = {key.partition("@")[2] for key in done.holds | done.voids | done.letters}
        if run.resumes and len(keys) > starts[name]:
            yield f"{name} had {len(keys)} keys at the bank for {starts[name]} starts"


def _starts(run: Run, outcome: Json) -> Counter[str]:
    """How often the runs of the chain say that they really ran each node."""
    outcomes = [reading.outcome for stage in run.earlier for reading in stage.readings]
    return Counter(
        name
        for last in {each["id"]: each for each in (*outcomes, outcome)}.values()
        for name, listed in by_name(last).items()
        for path, item in listed
        if "effect" in item and not item.get("reused") and INHERITED not in path
    )


def what_is_reused_stood(run: Run, reading: Reading) -> Iterator[str]:
    """Even if the run has undone it since. A reused scope also lists the tasks that it gave up."""
    declared = by_name(reading.outcome)
    for name, _ in _undoable(run) if run.is_resumed else ():
        is_reused = any(
            item.get("reused") and not ("/" in path and item.get("state") in ("failed", "canceled"))
            for path, item in declared[name]
            if "effect" in item
        )
        if is_reused and not run.earlier[-1].deeds[name].standing(math.inf):
            yield f"{name} was reused, though it did not stand"
