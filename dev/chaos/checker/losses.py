"""A run whose files the store has lost still stops its agents, and says what it lacks.

That it is never falsely clean is asked of it as of any run.
"""

from collections.abc import Iterator

from dev.chaos.checker.evidence import Json, Run, by_name


def says_that_output_is_missing(run: Run, outcome: Json) -> bool:
    return run.lost_files and any("missing" in each for each in outcome.get("warnings") or ())


def nothing_is_lost_in_silence(run: Run) -> Iterator[str]:
    if not run.lost_files:
        return
    outcome, time = run.readings[-1]
    declared, sources = by_name(outcome), {each["source"] for each in outcome["artifacts"]}
    admits_a_gap = bool(declared["lost-ledger"])
    for name, done in run.deeds.items():
        is_stoppable = done.is_task and done.node["on_cancel"] == "cancel"
        ids = {child.get("task_id") for _, child in declared[name]}
        for work in done.work if is_stoppable else ():
            is_neglected = work.id is not None and work.id in ids and not work.was_told
            if work.ended > time and (is_neglected or not ids):
                yield f"{name} was not stopped once the store had lost files"
        if done.standing(run.logs_end) and not (declared[name] or admits_a_gap):
            yield f"{name} stands, and the run says neither that nor that its ledger has a gap"
        for path, child in declared[name] if done.node["manner"] == "bulky" else ():
            is_gone = child["state"] == "completed" and path not in sources
            if is_gone and not (admits_a_gap or says_that_output_is_missing(run, outcome)):
                yield f"the output of {name} is gone, and the run does not say so"
