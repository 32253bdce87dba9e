"""A task handed to a remote agent."""

from collections.abc import Callable
from typing import Any

from pydantic_core import to_jsonable_python

from countermand.model.durations import Duration
from countermand.model.errors import UsageError
from countermand.model.names import check_name
from countermand.model.outcome import reply_of
from countermand.model.values import Reply, checked_parts, portable
from countermand.saga.state import RunState
from countermand.saga.work.base import Work
from countermand.saga.work.step import undo_fields


class TaskWork(Work[Reply]):
    def __init__(
        self,
        run: RunState,
        agent: str,
        message: object,
        *,
        name: str | None = None,
        undo: Callable[..., Any] | None = None,
        undo_timeout: Duration | None = None,
        undo_attempts: int | None = None,
        cwd: str | None = None,
        **fields: Any,
    ) -> None:
        if undo is not None and fields.get("on_cancel") == "detach":
            raise UsageError("detached work is left running, so it takes no undo")
        if message is None:
            raise UsageError(f"delegate() needs a message for the agent {agent!r}")
        if fields.get("context_id") is not None:
            fields["conversation"] = fields["context_id"]
        self._parts = checked_parts("a message", message)
        self._cwd = None if cwd is None else portable(str(cwd))

        def as_json() -> Any:
            return portable(to_jsonable_python(message))

        super().__init__(
            run,
            name,
            check_name(agent),
            kind="agent",
            target=agent,
            **undo_fields(undo, as_json, undo_timeout, undo_attempts),
            **fields,
        )

    def _launch(self) -> int:
        return self._run.agents.start(self._entry, self._parts, self._cwd, self._set_time_limit())

    def _value(self) -> Reply:
        return reply_of(self._ledger, self._entry)
