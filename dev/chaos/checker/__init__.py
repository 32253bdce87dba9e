"""Judges Outcomes by the other sides' own logs. It imports nothing of Countermand.

A run has one reading of its Outcome or more, each with its time. A claim must have been true when
it was made, and must still be true at the end.
"""

from collections import Counter
from collections.abc import Iterator

from dev.chaos.checker import after_stop, claims, clean, leftovers, losses
from dev.chaos.checker.evidence import Json, Run, runs_in

NEEDLESSLY = "left for a person, though all was stopped and undone"


def violations(evidence: Json) -> list[str]:
    return [
        f"{run.name}{f', stage {len(run.earlier) + 1}' * bool(run.earlier)}: {violation}"
        for run in runs_in(evidence)
        for violation in dict.fromkeys(_check(run))
    ]


def endings(evidence: Json) -> Counter[str]:
    """How the runs ended, and why those that were left for a person were."""
    counts = Counter[str]()
    for run in (run for run in runs_in(evidence) if run.readings and not run.earlier):
        first, last = run.readings[0], run.readings[-1]
        counts[first.outcome["state"]] += 1
        if last.outcome["clean"]:
            counts["clean" if first.outcome["clean"] else "clean later"] += 1
            continue
        in_vain = not any(clean.loose_in_fact(run, last.outcome, run.logs_end))
        left = NEEDLESSLY if in_vain else "left for a person"
        cause = min(leftovers.causes(last.outcome, run.lost, run.is_old), default="no cause")
        counts.update([left, f"{left}: {cause}"])
    return counts


def _check(run: Run) -> Iterator[str]:
    yield from claims.each_began_once(run)
    yield from claims.each_undo_got_what_was_done(run)
    yield from claims.no_call_is_repeated_before_its_undo(run)
    yield from claims.no_undo_follows_a_newer_run(run)
    yield from after_stop.nothing_is_done_while_it_stands(run)
    if not run.readings or run.readings[0].outcome["clean"] is None:
        yield "it never settled"
        return
    yield from claims.its_end_is_true(run)
    for reading in run.readings:
        yield from claims.each_item_is_true(run, reading)
        yield from after_stop.what_is_reused_stood(run, reading)
        if reading.outcome["clean"]:
            faults = (
                *clean.loose_in_fact(run, *reading),
                *clean.undeclared(run, reading.outcome),
                *after_stop.each_effect_has_one_owner(run, reading),
            )
            yield from (f"clean, but {fault}" for fault in faults)
    yield from losses.nothing_is_lost_in_silence(run)
    yield from leftovers.unfinished(run.readings[-1].outcome, run.lost, run.is_old)
