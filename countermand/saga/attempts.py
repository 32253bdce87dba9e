"""Cancels one activity of the user's, and judges from its end what its attempts may have left.

A worker ends an attempt at its time-out, and Temporal's own time-out comes a little later. So when
Temporal times an attempt out, nobody has seen it end, and it may be working still.
"""

import asyncio
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.exceptions import (
    ActivityError,
    ApplicationError,
    CancelledError,
    TimeoutError,
    TimeoutType,
)
from temporalio.worker import StartActivityInput

from countermand.model import limits, names
from countermand.model.calls import OnStepCancel
from countermand.model.entry import StepEntry
from countermand.model.messages import StepHeader
from countermand.model.tracebacks import place_in
from countermand.model.unseen import held_by, note_unseen
from countermand.model.values import UnseenAttempt
from countermand.saga import patches
from countermand.saga.run import RunState
from countermand.saga.scheduler import explain
from countermand.saga.step_header import Start, attach

_INTERRUPTIBLE_SILENCE = timedelta(seconds=10)
"""The worker heartbeats for such a step, so that a cancel does not wait long for a dead one."""


def activity_id(step: StepEntry) -> str:
    """What `step_key()` gives. A step that nothing undoes keeps it over a reset, to act once."""
    if step.undo is not None:
        return step.key
    return f"{workflow.info().original_execution_run_id}.{step.order[0]}"


class Attempts:
    def __init__(
        self,
        run: RunState,
        entry: StepEntry,
        on_cancel: OnStepCancel | None = None,
        max_silence: float | None = None,
    ) -> None:
        self._run = run
        self._on_cancel, self._max_silence = on_cancel, max_silence
        self._entry = entry
        self._task = workflow.info().get_current_history_length()
        self._withdrawn = False
        self._id: str | None = None
        self._shortest_time_out = float("inf")
        self._all_seen_at = workflow.time()
        """When it was last known that no worker had an attempt."""
        self._traced_at = float("-inf")
        """The same, but for attempts that the ledger has traced."""
        self._has_one_attempt = False

    def prepare(self, start: Start) -> Start:
        """The same start, with what its worker needs to end an attempt."""
        run, entry, timeout = self._run, self._entry, start.start_to_close_timeout
        header = StepHeader(
            key=entry.key, task_queue=run.scheduler.task_queue, has_undo=bool(entry.undo)
        )
        header.lineage = run.lineage(entry)
        header.on_cancel, header.flushes = self._on_cancel, run.agents.flushes
        header.history_bytes = workflow.info().get_current_history_size()
        header.function, header.execution = entry.function, workflow.info().run_id
        header.is_contender, header.standing = run.is_contender(entry), run.repeats.standing()
        header.asks_first, is_ours = entry.asks_first, True
        if isinstance(start, StartActivityInput):
            if entry.interrupt and start.heartbeat_timeout is None:
                start.heartbeat_timeout = _INTERRUPTIBLE_SILENCE
            self._id, policy = start.activity_id, start.retry_policy
            self._has_one_attempt = policy is not None and policy.maximum_attempts == 1
            is_ours = entry.raw is None or start.task_queue in (None, run.scheduler.task_queue)
            if self._max_silence and is_ours and start.heartbeat_timeout is None:
                header.max_silence = self._max_silence
                silence = self._max_silence + limits.ATTEMPT_SLACK
                start.heartbeat_timeout = timedelta(seconds=silence)
            if shortest := min(filter(None, (timeout, start.heartbeat_timeout)), default=None):
                self._shortest_time_out = shortest.total_seconds()
        return attach(header, start, is_ours)

    def cancel(self, activity: asyncio.Future[Any]) -> None:
        # Cancelled in the workflow task that scheduled it, it never reaches the server.
        self._withdrawn = self._task == workflow.info().get_current_history_length()
        if self._entry.interrupt and not self._withdrawn:
            self._run.interrupt(self._entry)
        if not self._may_have_timed_out():
            activity.cancel()
            return
        asked_at = workflow.time()

        # If it is waiting for a retry, the cancel wipes out why the last attempt failed.
        def checked(check: asyncio.Future[Any]) -> None:
            if isinstance(workers := check.result(), list) and patches.is_on(names.TRACE_PATCH):
                note_unseen(self._run.ledger, self._entry, held_by(workers))
                self._traced_at = asked_at
            elif check.result():
                note_unseen(self._run.ledger, self._entry)
            elif check.result() is not None:
                self._all_seen_at = asked_at
            activity.cancel()

        self._run.scheduler.follow(
            self._run.scheduler.control(names.CHECK_ATTEMPTS, self._id), checked
        )

    def _may_have_timed_out(self) -> bool:
        is_time = workflow.time() >= self._all_seen_at + self._shortest_time_out
        return is_time and self._minds_unseen()

    def _minds_unseen(self) -> bool:
        """An undo accounts for every attempt, and an irreversible step is unknown as it is."""
        entry = self._entry
        return (
            entry.undo is None and not entry.is_irreversible and patches.is_on(names.ATTEMPTS_PATCH)
        )

    def failed(self, error: BaseException) -> BaseException | None:
        """Enter the end in the ledger, and give its cause."""
        ledger, entry = self._run.ledger, self._entry
        cause = error.cause if isinstance(error, ActivityError) else error
        if _was_unseen(cause) and self._minds_unseen():
            self._note_unseen(cause)
        if isinstance(cause, ApplicationError) and cause.type in (names.TIMED_OUT, names.OVERRAN):
            cause = error.__cause__ = TimeoutError(
                cause.message, type=TimeoutType.START_TO_CLOSE, last_heartbeat_details=()
            )
        if was_stopped(error):
            assert isinstance(cause, ApplicationError)
            had_no_effect = cause.type == names.NOT_BEGUN and not entry.begun
            ledger.move(entry, "unsent" if had_no_effect else "canceled")
        elif entry.told and isinstance(cause, CancelledError | asyncio.CancelledError):
            # Temporal does not say whether an earlier attempt ran, so it may have happened.
            is_unsent = self._withdrawn or self._was_untaken(cause)
            ledger.move(entry, "unsent" if is_unsent else "canceled")
            is_in_doubt = _was_between_attempts(cause) and self._may_have_timed_out()
            is_traced = workflow.time() < self._traced_at + self._shortest_time_out
            if is_in_doubt and patches.is_on(names.UNSEEN_PATCH) and not is_traced:
                note_unseen(ledger, entry)
        elif isinstance(cause, ApplicationError) and cause.type == names.NO_EFFECT:
            ledger.move(entry, "failed" if entry.begun else "unsent", error=cause.message)
        elif self._was_untaken(cause):
            ledger.move(entry, "unsent", error=explain(error))
        else:
            ledger.move(entry, "failed", error=explain(error))
            if isinstance(cause, ApplicationError) and cause.failure is not None:
                ledger.change(entry, error_at=place_in(cause.failure.stack_trace))
        return cause

    def _note_unseen(self, cause: BaseException | None) -> None:
        info = workflow.info()
        is_traced = isinstance(cause, TimeoutError) and patches.is_on(names.TRACE_PATCH)
        last = UnseenAttempt(run=info.workflow_id, execution=info.run_id)
        note_unseen(self._run.ledger, self._entry, [last] * is_traced)

    def _was_untaken(self, cause: BaseException | None) -> bool:
        """Whether Temporal ended it while its only attempt was still waiting for a worker."""
        entry = self._entry
        found_none = isinstance(cause, TimeoutError) and cause.type == TimeoutType.SCHEDULE_TO_START
        was_waiting = found_none or (cause is not None and _was_between_attempts(cause))
        is_first = self._has_one_attempt and not (entry.begun or entry.unseen)
        return was_waiting and is_first and not entry.undo and patches.is_on(names.UNTAKEN_PATCH)


def was_stopped(error: BaseException | None) -> bool:
    """Whether the worker ended the activity for a cancel, which is in this run's history too."""
    cause = error.cause if isinstance(error, ActivityError) else error
    return isinstance(cause, ApplicationError) and cause.type in (names.STOPPED, names.NOT_BEGUN)


def _was_between_attempts(cause: BaseException) -> bool:
    """Temporal itself ends a cancelled activity that no worker has, and says so in these words."""
    return isinstance(cause, CancelledError) and "ACTIVITY_ID_NOT_STARTED" in cause.details


def _was_unseen(cause: BaseException | None) -> bool:
    if isinstance(cause, TimeoutError):
        never_began = cause.type == TimeoutType.SCHEDULE_TO_START
        return not never_began or _was_unseen(cause.cause)
    return isinstance(cause, ApplicationError) and cause.type == names.OVERRAN
