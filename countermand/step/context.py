"""What an activity's code can use."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from temporalio import activity
from temporalio.exceptions import ApplicationError

from countermand.model import names
from countermand.model.errors import UsageError


def step_key() -> str:
    """This step's idempotency key: the same on every attempt, and unique across runs.

    Its undo finds the same in `Undo.step_key`. Inside an undo, this gives the undo's own key.
    """
    if not activity.in_activity():
        raise UsageError("step_key() and current_step() are for use inside an activity")
    return activity.info().activity_id


class NoEffect(ApplicationError):
    """Raise it from a step to fail it at once, and say that this attempt had no effect.

    If it is the first attempt, the undo does not run, and even an irreversible step leaves the run
    clean. After an earlier attempt, which may have acted, it is a failure like any other.
    """

    def __init__(self, message: str) -> None:
        is_retry = activity.in_activity() and activity.info().attempt > 1
        kind = names.NO_EFFECT_THIS_ATTEMPT if is_retry else names.NO_EFFECT
        super().__init__(message, type=kind, non_retryable=True)


@contextmanager
def heartbeats(details: Sequence[object] = ()) -> Iterator[None]:
    """Show that this worker is alive, for as long as the block runs."""
    timeout = activity.info().heartbeat_timeout
    pause = min(timeout.total_seconds() / 4, 3) if timeout else 3

    async def beat() -> None:
        while True:
            await asyncio.sleep(pause)
            activity.heartbeat(*details)

    beating = asyncio.create_task(beat())
    try:
        yield
    finally:
        beating.cancel()
