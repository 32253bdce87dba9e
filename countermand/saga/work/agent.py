"""A task handed to a remote agent."""

from collections.abc import Callable
from typing import Any

from pydantic_core import to_jsonable_python
from temporalio.api.common.v1 import Payload

from countermand.model import names, undo_messages
from countermand.model.effect_calls import fingerprint_if_unordered
from countermand.model.entry import Entry, TaskEntry
from countermand.model.errors import UsageError
from countermand.model.inputs.durations import Duration
from countermand.model.names import check_name
from countermand.model.outcome import reply_of
from countermand.model.values import Reply, checked_parts, portable
from countermand.saga import payloads
from countermand.saga.run import RunState
from countermand.saga.work.base import Work, time_limit
from countermand.saga.work.step import check_one_kind, refuse_in_contest, undo_fields


class TaskWork(Work[Reply]):
    _entry: TaskEntry

    def __init__(
        self,
        run: RunState,
        agent: str,
        message: object,
        *,
        name: str | None = None,
        default_name: str | None = None,
        undo: Callable[..., Any] | dict[str, Any] | None = None,
        undo_timeout: Duration | None = None,
        undo_attempts: int | None = None,
        cwd: str | None = None,
        **fields: Any,
    ) -> None:
        if undo is not None and fields.get("on_cancel") == "detach":
            raise UsageError("detached work is left running, so it takes no undo")
        if message is None:
            raise UsageError(f"delegate() needs a message for the agent {agent!r}")
        check_one_kind(agent, undo, fields)
        is_tool_with_undo = undo is not None and isinstance(message, dict) and "tool" in message
        if fields.get("undeclared") or fields.get("irreversible") or is_tool_with_undo:
            fields["digest"] = run.repeats.admit(agent, to_jsonable_python(message, fallback=str))
        if fields.get("context_id") is not None:
            fields["conversation"] = fields["context_id"]
        self._parts = checked_parts("a message", message)
        fields |= fingerprint_if_unordered(message)
        self._cwd = None if cwd is None else portable(str(cwd))

        def as_json() -> Any:
            return portable(to_jsonable_python(message))

        if isinstance(undo, dict):
            fields |= _undo_by_message(agent, undo, undo_timeout)
        else:
            fields |= undo_fields(undo, as_json, undo_timeout, undo_attempts)
        super().__init__(
            run,
            name,
            check_name(default_name or agent),
            kind="agent",
            target=check_name(agent),
            cwd=self._cwd,
            **fields,
        )

    def _open(self, parent: Entry) -> None:
        if self._fields.get("irreversible"):
            refuse_in_contest(self._run, parent, self._default_name)
        super()._open(parent)

    def _payloads(self) -> list[Payload]:
        return [payloads.pack([part.plain() for part in self._parts]).payload]

    def _launch(self) -> int:
        return self._run.agents.start(self._entry, self._parts, self._cwd, self._set_time_limit())

    def _value(self) -> Reply:
        return reply_of(self._ledger, self._entry)


def _undo_by_message(agent: str, message: object, timeout: Duration | None) -> dict[str, Any]:
    """The built-in `fanout` sends it, as it does its own undo messages."""
    checked_parts("an undo message", message)
    seconds = time_limit("undo_timeout", timeout) or undo_messages.TIMEOUT
    reverse = {"agent": agent, "message": portable(to_jsonable_python(message)), "timeout": seconds}
    return {
        "undo": names.FANOUT_UNDO,
        "input": {"reverse": reverse},
        "undo_timeout": undo_messages.ATTEMPT_SECONDS,
        "undo_attempts": undo_messages.attempts(seconds),
    }
