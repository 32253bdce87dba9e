"""Says what a run is waiting on, and which command comes next."""

from shlex import quote

from countermand.model.messages import ORPHANED
from countermand.model.outcome import Child, Outcome, faults, waiting_on
from countermand.model.text import some

_UNKNOWN = (
    "what it left is not known. If it may still be running, wait: any undo follows its end. "
    "Otherwise, once you have checked:"
)
_MOST = 8


def next_steps(outcome: Outcome) -> list[str]:
    run = quote(outcome.id)
    if not outcome.settled:
        return _while_open(outcome, run)
    if outcome.clean:
        references = any(part.ref for each in outcome.artifacts for part in each.parts)
        stored = f"Large parts are in the store: countermand artifacts {run} --out DIR"
        return [stored] * references + _after_a_stop(outcome, run)
    lines = []
    if outcome.reason and outcome.reason.code == ORPHANED:
        lines.append("Workers wind an orphan down. If that has not begun: countermand sweep")
    found = faults(outcome)
    for path, fault in found[:_MOST]:
        retry = f"countermand retry {run} {quote(path)}"
        resolve = f"countermand resolve {run} {quote(path)} --note TEXT"
        lines.append(
            {
                "undo-failed": f"{path}: its undo failed. To run it again: {retry}",
                "undo-held": f"{path}: its undo is held. To run it regardless: {retry}",
                "unconfirmed": f"{path}: not seen to stop. If you have stopped it: {resolve}",
                "undoing": f"{path}: its undo is under way.",
                "undo-due": f"{path}: its undo is about to run.",
                "running": f"{path}: it is being stopped.",
            }.get(fault, f"{path}: {_UNKNOWN} {resolve}")
        )
    return lines + [f"And {len(found) - _MOST} more."] * (len(found) > _MOST)


def _after_a_stop(outcome: Outcome, run: str) -> list[str]:
    if outcome.resumed_by:
        return [f"Its work has passed to a new run: countermand show {quote(outcome.resumed_by)}"]
    is_keeping = any(each.verb == "keep" for each in outcome.decisions or ())
    if outcome.state == "completed" or outcome.committed or not (is_keeping and _stands(outcome)):
        return []
    return [
        f"To go on from here: countermand resume {run}"
        + " --budget N" * bool(outcome.spend.overshoot and outcome.spend.overshoot.usd)
        + " --budget-tokens N" * bool(outcome.spend.overshoot and outcome.spend.overshoot.tokens),
        f"To undo what was kept: countermand undo {run}",
    ]


def _stands(scope: Outcome | Child) -> bool:
    effects = [step.effect for step in scope.steps] + [child.effect for child in scope.children]
    return "kept" in effects or any(map(_stands, scope.children))


def _when_stranded(outcome: Outcome, stranded: list[str]) -> list[str]:
    lines = [
        "It goes on once it has a worker that can replay it. Or stop and undo it from its "
        f"ledger: countermand wind-down {quote(run)}"
        for run in stranded[:_MOST]
    ]
    if outcome.id in stranded and outcome.state != "canceling" and not outcome.committed:
        lines.append(f"To go on in today's code: countermand resume {quote(outcome.id)}")
    return lines


def _while_open(outcome: Outcome, run: str) -> list[str]:
    if outcome.stranded:
        return _when_stranded(outcome, outcome.stranded)
    lines = []
    for question in outcome.questions[:_MOST]:
        to = f" --to {quote(question.name)}" if len(outcome.questions) > 1 else ""
        value = "|".join(question.choices) or "TEXT"
        lines.append(f"Waiting for an answer: countermand answer {run} {value}{to}")
    if waiting := waiting_on(outcome):
        lines.append(f"Waiting on {some(waiting, _MOST)}.")
    lines.append(f"To wait for the end: countermand show {run} --wait")
    if outcome.state != "canceling" and not outcome.committed:
        lines.append(f"To stop it: countermand cancel {run}")
    return lines
