"""An Outcome in words, for the protocols whose own states cannot say what a run has left."""

from countermand.model.errors import clip
from countermand.model.outcome import Outcome, faults, waiting_on, walk

_MOST_LINES = 10


def for_a_person(outcome: Outcome, too_late: bool) -> str:
    """How a run ended, to follow its output. It is empty if all went well."""
    lines = []
    if too_late and outcome.state == "completed":
        lines.append("The cancel came too late: the run completed, and was not undone.")
    elif outcome.state == "failed":
        lines.append(f"Failed: {outcome.error}")
    elif outcome.state == "canceled":
        lines.append(f"Canceled ({outcome.reason.code})." if outcome.reason else "Canceled.")
    if not outcome.clean:
        lines.append(f"Not clean: `countermand show {outcome.id}` says what is left.")
    elif outcome.state != "completed":
        lines.append("The wind-down was clean.")
    return "\n".join(lines)


def for_a_model(outcome: Outcome) -> str:
    """How a run stands, with all that is left or asked, since a model cannot run `show`."""
    clean = {True: ", clean", False: ", NOT CLEAN", None: ""}[outcome.clean]
    lines = [f"Run {outcome.id}: {outcome.state}{clean}."]
    if outcome.error:
        lines.append(f"Error: {outcome.error}")
    elif reason := outcome.reason:
        lines.append(f"Reason: {reason.code}" + (f" ({reason.note})" if reason.note else ""))
    lines += [f"It resumes {outcome.resumed_from}."] if outcome.resumed_from else []
    lines += at_most([f"Decision: {each}" for each in outcome.decisions or ()])
    lines += [f"It goes on as {outcome.resumed_by}."] if outcome.resumed_by else []
    if outcome.clean is False:
        details = {path: f" ({item.detail})" for path, item in walk(outcome) if item.detail}
        left = [f"Left: {path} is {word}{details.get(path, '')}" for path, word in faults(outcome)]
        lines += at_most(left)
    elif not outcome.settled:
        lines += at_most([f"Waiting on {each}" for each in waiting_on(outcome)])
    asked = [
        f"Question {each.name!r}: {each.text}"
        + (f" ({' / '.join(each.choices)})" if each.choices else "")
        for each in outcome.questions
    ]
    return "\n".join(lines + at_most(asked))


def at_most(lines: list[str]) -> list[str]:
    more = [f"And {len(lines) - _MOST_LINES} more."] if len(lines) > _MOST_LINES else []
    return [*map(clip, lines[:_MOST_LINES]), *more]
