"""A run's scopes: which one the running code is in, and the entries and names in each."""

import asyncio
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, NoReturn

from pydantic import ValidationError
from temporalio import workflow

from countermand.model import limits, names
from countermand.model.entry import E, Entry, class_of
from countermand.model.errors import UsageError, describe
from countermand.saga import patches
from countermand.saga.scheduler import Scheduler

_REFUSALS = 100

current: ContextVar[Entry] = ContextVar("countermand.scope")
"""Work belongs to the scope whose code starts it, whichever Saga object that code uses."""

in_library: ContextVar[bool] = ContextVar("countermand.in-library", default=False)
"""The code that runs is ours. Any other's calls to Temporal are entered in the ledger."""


part_of: ContextVar[str | None] = ContextVar("countermand.part-of", default=None)
"""The tag of the model's loop, or of the tool call in one, whose code is running."""


class Unused(NamedTuple):
    scope: Entry
    name: str
    fields: dict[str, Any]


class Scopes:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._ledger = scheduler.ledger
        self.key_prefix = workflow.info().original_execution_run_id
        """A reset changes it, for the old keys get undone."""
        self.count = 0
        self.closed: set[str] = set()
        """The scopes whose code has returned."""
        self.aware: set[str] = set()
        """The cancelled scopes whose code learned of it before the loop had told them."""
        self.tasks: dict[str, asyncio.Future[Any]] = {}
        """The task that runs each scope's code."""
        self.unused: dict[object, Unused] = {}
        """The calls that have been made, and not yet awaited."""
        self.thrown_away: str | None = None
        """The error for a call that can never be awaited."""
        self._names: dict[str, dict[str, int]] = {}
        self._refusals: dict[str, int] = {}

    def go_on_from(self, count: int) -> None:
        """After continuing as new. The root's names are still taken."""
        root, self.count = self._ledger.root, count
        self._names[root.key] = dict.fromkeys((e.name for e in self._ledger.members(root)), 1)

    @property
    def next_key(self) -> str:
        return f"{self.key_prefix}.{self.count + 1}"

    def current(self) -> Entry:
        return current.get(self._ledger.root)

    def cancel_for(self, scope: Entry) -> asyncio.CancelledError:
        """What to raise in the code of a cancelled scope."""
        self.aware.add(scope.key)
        return asyncio.CancelledError()

    async def enter(self, scope: Entry, patience: int = _REFUSALS) -> Entry:
        """Raises the cancel, unless new work may start in `scope`."""
        if scope.reason is None and scope.key not in self.closed:
            return scope
        self._refusals[scope.key] = refusals = self._refusals.get(scope.key, 0) + 1
        if refusals > patience:
            # A loop that swallows every cancel would otherwise spin, and block the wind-down.
            self._ledger.move(scope, "canceled")
            await self._scheduler.until(lambda: False)
        raise self.cancel_for(scope)

    def register(
        self, cls: type[E], parent: Entry, name: str | None, default: str, **fields: Any
    ) -> E:
        if (tag := part_of.get()) is not None:
            fields["part_of"] = tag
        try:
            entry = cls(
                key=fields.pop("key", self.next_key),
                parent=parent.key,
                order=(self.count + 1,),
                owner=self._ledger.root.owner,
                **fields,
            )
        except ValidationError as error:
            raise UsageError(f"{name or default}: {describe(error)}") from None
        entry.name = self._take_name(parent, name, default)
        if conflict := self._scheduler.recorded.restore(entry):
            self._scheduler.post(partial(_strand, conflict))
        self.count += 1
        self._ledger.add(entry)
        if parent.reason is not None:
            self._scheduler.abandon(entry, parent.reason, parent.stop_by, keep=parent.keep)
        return entry

    def _take_name(self, parent: Entry, name: str | None, default: str) -> str:
        scope = next(e for e in (parent, *self._ledger.ancestors(parent)) if e.is_scope)
        taken = self._names.setdefault(scope.key, {})
        if name is not None and name in taken and (raw := self._raw_call_named(scope, name)):
            self._ledger.change(raw, name=self._take_name(scope, None, name))
            return name
        if name in taken:
            raise UsageError(
                f"the name {name!r} is used twice in {scope.name}; give each step and child its "
                "own, or leave name= out to have them numbered"
            )
        name = name or default
        while name in taken:
            taken[default] += 1
            name = f"{default}-{taken[default]}"
        taken[name] = 1
        return name

    def _raw_call_named(self, scope: Entry, name: str) -> Entry | None:
        """It took the name by default, so it gives way to work that asks for it."""
        return next((e for e in self._ledger.members(scope) if e.is_raw and e.name == name), None)

    def list_unused(self) -> None:
        listed = [each for each in self.unused.values() if each.fields["kind"] != "group"]
        self.unused.clear()
        if listed and patches.is_on(names.UNAWAITED_PATCH):
            for scope, name, fields in listed[: limits.MEMBERS]:
                known = {key: fields[key] for key in ("kind", "target") if key in fields}
                self.register(
                    class_of(known["kind"]), scope, None, name, phase="unsent", unused=True, **known
                )


def _strand(conflict: str) -> NoReturn:
    """The code would otherwise take the result of one piece of work for that of another."""
    raise workflow.NondeterminismError(conflict)
