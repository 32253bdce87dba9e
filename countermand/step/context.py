"""What an activity's code can use."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from temporalio import activity
from temporalio.exceptions import ApplicationError

from countermand.model import names
from countermand.model.errors import UsageError

effect_key: ContextVar[str | None] = ContextVar("countermand.effect-key", default=None)
undone_entry: ContextVar[str | None] = ContextVar("countermand.undone-entry", default=None)
"""In an undo: the key of its entry, which is not the step's if a resume has taken that over."""


@contextmanager
def keyed(key: str) -> Iterator[None]:
    """The block is a call of an `@effect` function, which has this key."""
    token = effect_key.set(key)
    try:
        yield
    finally:
        effect_key.reset(token)


def step_key() -> str:
    """This step's idempotency key: the same on every attempt, and unique across runs.

    Its undo finds the same in `Undo.step_key`. An undo, and each call of an `@effect`
    function, has a key of its own. So has such a call outside any run, as in a unit test.
    """
    if not activity.in_activity():
        if key := effect_key.get():
            return key
        raise UsageError("step_key() and current_step() are for use inside an activity")
    info = activity.info()
    is_numbered = info.activity_id.isdigit()  # By Temporal, from 1 in each workflow.
    own = f"{info.workflow_run_id}.{info.activity_id}" if is_numbered else info.activity_id
    return effect_key.get() or own


class NoEffect(ApplicationError):
    """Raise it from a step to fail it at once, and say that this attempt had no effect.

    If it is the first attempt, the undo does not run, and even an irreversible step leaves the run
    clean. After an earlier attempt, which may have acted, it is a failure like any other.
    """

    def __init__(self, message: str) -> None:
        self.call = effect_key.get()
        """The call of an `@effect` function that raised it. It says nothing of the code around."""
        is_retry = activity.in_activity() and activity.info().attempt > 1
        kind = names.NO_EFFECT_THIS_ATTEMPT if is_retry or self.call else names.NO_EFFECT
        super().__init__(message, type=kind, non_retryable=True)


@contextmanager
def heartbeats(details: Sequence[object] = (), every: float | None = None) -> Iterator[None]:
    """Show that this worker is alive, for as long as the block runs."""
    timeout = activity.info().heartbeat_timeout
    pause = every or (min(timeout.total_seconds() / 4, 3) if timeout else 3)

    async def beat() -> None:
        while True:
            await asyncio.sleep(pause)
            activity.heartbeat(*details)

    beating = asyncio.create_task(beat())
    try:
        yield
    finally:
        beating.cancel()
