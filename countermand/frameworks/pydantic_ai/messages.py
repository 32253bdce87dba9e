"""The messages of a Pydantic AI agent: those of earlier runs, and the record of its own."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from itertools import takewhile
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.messages import ModelMessage, ModelMessagesTypeAdapter, ModelResponse
from pydantic_core import to_json

import countermand
from countermand import Messages

has_history: ContextVar[bool] = ContextVar("countermand.has-history", default=True)
"""Whether the run that is about to begin was given a list, which may be empty."""
current: ContextVar["Record | None"] = ContextVar("countermand.record", default=None)


async def history(default: Sequence[Any] | None = None) -> list[ModelMessage]:
    """The conversation up to the end of the run before this one, for `message_history`.

    If Temporal no longer has it, this gives `default`. With no `default`, it raises UsageError.
    """
    given = default and _as_json(ModelMessagesTypeAdapter.validate_python(default))
    found = await countermand.history(given, format="pydantic-ai")
    return ModelMessagesTypeAdapter.validate_json(to_json(found))


class Record:
    """It follows what the run appends, which a processor of the history does not change."""

    def __init__(self, ctx: RunContext[Any]) -> None:
        given = _as_json(ctx.messages) if ctx.messages or has_history.get() else None
        self.messages = Messages("pydantic-ai", given, ends_in_prompt=ctx.prompt is None)
        self._appended, self._count = ctx._appended_messages, 0
        self._all: list[ModelMessage] | None = None
        """The framework lets go of this list as the run ends."""
        self.live, self._run_id = ctx.messages, ctx.run_id
        self._replies: set[object] = set()

    def catch_up(self, is_last: bool = False) -> None:
        """Until a request has its response, the framework may change it, or take it out."""
        if self._all is None and self._appended.messages is not None:
            self._all, self._count = self._appended.messages, self._appended.new_message_index
        new = (self._all or [])[self._count :]
        self._add_streamed(new)
        while new and new[-1].kind == "request" and not is_last:
            new.pop()
        self._count += len(new)
        self._replies |= {_mark(each) for each in new if isinstance(each, ModelResponse)}
        self.messages.add(_as_json(new))

    def _add_streamed(self, new: list[ModelMessage]) -> None:
        """`run_stream` puts its last reply straight into the history."""
        later = len([*takewhile(lambda each: each.kind == "request", reversed(self.live))])
        if later == len(self.live) or not isinstance(last := self.live[-later - 1], ModelResponse):
            return
        known = self._replies | {_mark(each) for each in new if isinstance(each, ModelResponse)}
        if last.run_id == self._run_id and _mark(last) not in known:
            new.insert(max(len(new) - later, 0), last)
            self._count -= 1


def _mark(reply: ModelResponse) -> object:
    """A processor of the history may have made a copy of it."""
    return reply.timestamp, reply.provider_response_id


@contextlib.contextmanager
def recording(ctx: RunContext[Any]) -> Iterator[None]:
    outer = current.get()
    current.set(record := Record(ctx))
    try:
        with record.messages:
            try:
                yield
            except (Exception, asyncio.CancelledError):
                record.catch_up(is_last=True)
                raise
            record.catch_up(is_last=True)
    finally:
        current.set(outer)


def catch_up(ctx: RunContext[Any]) -> None:
    if (record := current.get()) is not None:
        record.live = ctx.messages
        record.catch_up()


def _as_json(messages: list[ModelMessage]) -> Any:
    return ModelMessagesTypeAdapter.dump_python(messages, mode="json", fallback=str)
