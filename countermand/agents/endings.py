"""The reports with which a send or a watch ends."""

import hashlib

from countermand.agents.errors import AgentError
from countermand.agents.output import Output
from countermand.agents.remote import Remote, Update
from countermand.model.calls import Report


def ending(task: Update, output: Output, witnessed: bool = False) -> Report:
    """The report of a task that has ended or asks a question, or of a direct reply."""
    state = task.state or "completed"
    chunks = output.read(task, witnessed) if task.kind == "task" else []
    return Report(
        task_id=task.task_id if task.kind != "message" else None,
        context_id=task.context_id,
        state=state,
        detail=None if state == "completed" else task.note,
        question=question_of(task) if state == "input-required" else None,
        choices=task.choices,
        killed=task.killed,
        chunks=chunks + output.last_words(task),
        usage=task.usage,
        unclean=task.unclean if state != "input-required" else None,
    )


def question_of(task: Update) -> str:
    return hashlib.sha256((task.note or "").encode()).hexdigest()[:16]


def unsent(remote: Remote, error: AgentError) -> Report:
    """An agent that is only busy is tried for `patience`, and not just a few times."""
    is_busy = error.kind == "rate limited" and not remote.backoff.lasts_over(
        remote.settings.patience
    )
    return Report(state="unsent", detail=str(error), retry_in=error.retry_in, throttled=is_busy)
