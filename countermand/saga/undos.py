"""Runs one undo, and enters its end in the ledger."""

import asyncio
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from countermand.model import names
from countermand.model.entry import Entry
from countermand.model.errors import clip
from countermand.model.messages import StepHeader
from countermand.model.outcome import undo_argument
from countermand.model.transcript import Chunk
from countermand.saga import metrics, patches, payloads, step_header
from countermand.saga.scheduler import Scheduler, explain, failure_of


def start(loop: Scheduler, entry: Entry) -> int:
    assert entry.undo is not None
    if entry.input_lost:
        why = f"{entry.undo} cannot run: the store has lost its input"
        loop.ledger.change(entry, undo_state="failed", undo_error=why)
        return 0
    undo = undo_argument(loop.ledger, entry)
    argument = payloads.pack(undo)
    header = StepHeader(key=entry.key, task_queue=loop.task_queue, has_undo=True, is_undo=True)
    with step_header.preparing(partial(step_header.attach, header)):
        loop.activity(
            entry.undo,
            partial(_ended, loop, entry),
            arg=argument,
            activity_id=names.undo_id(entry.key),
            summary=clip(f"undo {loop.ledger.path(entry)}", 100),
            start_to_close_timeout=timedelta(seconds=entry.undo_timeout),
            retry_policy=RetryPolicy(
                maximum_attempts=1 if entry.undo_retry else entry.undo_attempts
            ),
            **loop.placement(entry, loop.task_queue),
        )
    place = {name: value for name, value in undo.items() if name in ("host", "cwd", "sessions")}
    return payloads.cost(argument, less=[place])


def _ended(loop: Scheduler, entry: Entry, undo: asyncio.Future[Any]) -> None:
    ledger = loop.ledger
    if ledger.root.superseded_by is not None:
        ledger.change(entry, released=False)  # A person's word is good for one try.
    if error := failure_of(undo):
        _failed(loop, entry, error)
        return
    ledger.change(entry, undo_state="done", undo_error=None, undo_retry=False)
    if (part := payloads.as_file(undo.result())) is not None:
        ledger.publish(entry, Chunk(id=entry.key, name=part.filename, parts=[part], complete=True))


def _failed(loop: Scheduler, entry: Entry, error: BaseException) -> None:
    cause = error.__cause__
    is_refused = isinstance(cause, ApplicationError) and cause.non_retryable
    if isinstance(cause, ApplicationError) and cause.type == names.STILL_RUNNING:
        is_refused = False  # Its worker only keeps Temporal from starting a retry beside it.
        loop.ledger.change(entry, stop_by=workflow.time() + loop.grace)
    if not entry.undo_retry:
        metrics.count("failed_undos", undo=str(entry.undo))
    may_retry = not is_refused and loop.ledger.root.superseded_by is None
    loop.ledger.change(
        entry,
        undo_state="failed",
        undo_error=f"{entry.undo} failed: {explain(error)}",
        undo_retry=may_retry and patches.is_on(names.UNDO_RETRY_PATCH),
    )
    if entry.undo_retry:
        loop.on_failed_undo()
