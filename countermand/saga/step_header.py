"""Gives an activity what its worker needs to end an attempt. Only an interceptor can add that."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from datetime import timedelta
from typing import TypeVar

from temporalio.converter import PayloadConverter
from temporalio.worker import StartActivityInput, StartLocalActivityInput

from countermand.model import limits, names
from countermand.model.messages import StepHeader

Start = TypeVar("Start", StartActivityInput, StartLocalActivityInput)
Prepare = Callable[[StartActivityInput], StartActivityInput]

prepare: ContextVar[Prepare | None] = ContextVar("countermand.prepare", default=None)


@contextmanager
def preparing(how: Prepare) -> Iterator[None]:
    """The interceptor passes the activity that is started in this block through `how`."""
    token = prepare.set(how)
    try:
        yield
    finally:
        prepare.reset(token)


def attach(header: StepHeader, start: Start, is_ours: bool = True) -> Start:
    """A worker of ours gets time to end the attempt, before Temporal stops waiting for it."""
    if (timeout := start.start_to_close_timeout) and is_ours:
        header.timeout = timeout.total_seconds()
        timeout += timedelta(seconds=limits.ATTEMPT_SLACK)
    headers = {**start.headers, names.STEP: PayloadConverter.default.to_payload(header.plain())}
    return replace(start, start_to_close_timeout=timeout, headers=headers)
