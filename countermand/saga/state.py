"""One run of a delegation: its cancel token and the doors to it, its names, and its limits."""

import asyncio
from typing import Any

from pydantic import ValidationError
from temporalio import workflow

from countermand.model import limits, names
from countermand.model.calls import AncestorCancel
from countermand.model.entry import Entry, Verdict
from countermand.model.errors import UsageError, clip, describe
from countermand.model.feed import Lineage
from countermand.model.ledger import Ledger
from countermand.model.messages import (
    BUDGET_EXCEEDED,
    DEADLINE_EXCEEDED,
    DEPENDENCY_FAILED,
    GRACE,
    LIMIT_EXCEEDED,
    ORPHANED,
    CancelRequest,
    Link,
    Notice,
    Options,
    Status,
)
from countermand.model.outcome import state_of
from countermand.model.reports import take_notice
from countermand.model.values import Reason
from countermand.saga import feed_link, legacy, visibility
from countermand.saga.loop import Loop
from countermand.saga.parent_link import ChildLedgers, ParentLink
from countermand.saga.resets import Resets
from countermand.saga.work import branch
from countermand.saga.work.awaiting import Calls

_REFUSALS = 100


class RunState(Loop):
    def __init__(self, defaults: Options) -> None:
        info = workflow.info()
        link = workflow.memo_value(names.LINK, None) if info.parent else None
        self.link = Link.model_validate(link) if link else None
        self.bad_options: str | None = None
        try:
            self.options = Options.model_validate(workflow.memo_value(names.OPTIONS, None) or {})
        except Exception as error:
            self.options = Options()
            self.bad_options = f"the memo {names.OPTIONS!r} is invalid: {describe(error)}"
        self.options = self.options.over(defaults)
        if self.link and self.link.lineage:
            self.options.labels = self.link.lineage.root.labels
        grace = self.link.grace if self.link else GRACE
        grace = grace if self.options.grace is None else self.options.grace
        root = Entry(
            key=self.link.key if self.link else f"{info.original_execution_run_id}.0",
            kind="delegation",
            name=info.workflow_type,
            target=info.workflow_type,
            owner=info.workflow_id,
            run_id=info.workflow_id,
            phase="starting",
            grace=grace,
            budget=self.options.budget,
        )
        if self.options.labels:
            root.labels = self.options.labels
        super().__init__(Ledger(root), grace)
        self.root = root
        self.parent_link = (
            ParentLink(self, self.link, info.parent) if self.link and info.parent else None
        )
        self.tips = legacy.Tips()
        self.child_ledgers = ChildLedgers(self)
        self.calls = Calls(self)
        self.resets = Resets(self)
        self.metered = root.budget is not None or bool(self.link and self.link.metered)
        self.deadline: float | None = self.link.deadline if self.link else None
        self.searchable = False
        self.awaits_parent = False
        """A worker has brought it an ancestor's cancel, and its parent's has yet to come."""
        self.in_feed = False
        """The feed has an entry that covers all its work."""
        self.closed: set[str] = set()
        """The scopes whose code has returned."""
        self.aware: set[str] = set()
        """The cancelled scopes whose code learned of it before the loop had told them."""
        self.tasks: dict[str, asyncio.Future[Any]] = {}
        """The task that runs each scope's code."""
        self.signals = 0
        self.count = 0
        self._names: dict[str, dict[str, int]] = {}
        self._live: list[Entry] = []
        self._undos = 0
        self._refusals: dict[str, int] = {}
        self._native_cancel_seen = False
        self._status = Status()
        if self.options.deadline is not None:
            self._set_deadline(self.options.deadline)

    # The token.

    def cancel(self, reason: Reason, stop_by: float | None = None) -> None:
        """The one path of every cancel."""
        root = self.root
        if root.verdict is None and root.committed is None:
            self._unwind("canceled", reason, stop_by)
        elif root.verdict != "canceled" and root.late_cancel is None:
            self.ledger.change(root, late_cancel=reason)

    def fail(self, error: str, code: str = DEPENDENCY_FAILED) -> None:
        if self.root.verdict is None:
            self.ledger.change(self.root, error=error)
            self._unwind("failed", Reason(code=code, note=clip(error, 500)), None)

    def overflow(self, limit: str) -> None:
        """Past a limit there is no going on, not even after a commit."""
        if self.root.committed is not None:
            self.fail(limit, LIMIT_EXCEEDED)
        elif self.root.verdict is None:
            self.cancel(Reason(code=LIMIT_EXCEEDED, note=limit))

    def _unwind(self, verdict: Verdict, reason: Reason, stop_by: float | None) -> None:
        self.ledger.change(self.root, verdict=verdict, canceled_at=workflow.time())
        self.abandon(self.root, reason, stop_by)
        self.urgent.append(lambda: self.tips.tell(self) + feed_link.write_to_feed(self))

    def inherit_cancel(self, cancel: AncestorCancel) -> None:
        self.notice_native_cancel()
        if self.root.verdict is None:
            self.awaits_parent, self.in_feed = self.link is not None, True
            self.cancel(cancel.reason, cancel.stop_by)
            if self.parent_link:
                self.parent_link.awaited_until(cancel.stop_by)

    def is_over(self) -> bool:
        return not self.root.live and not self.ledger.unwinding and not self.frozen

    def may_go_on(self) -> bool:
        return not self.frozen and not self.resets.is_unwinding()

    def lineage(self, work: Entry | None = None) -> Lineage:
        return feed_link.lineage(self, work)

    def request(self, request: CancelRequest) -> None:
        """A cancel from outside, of the run or of one child."""
        if request.child is None:
            self.awaits_parent, stop_by = False, request.stop_by
            self.in_feed |= request.in_feed and self.root.committed is None
            if stop_by is not None and request.door != "parent":
                stop_by = min(stop_by, workflow.time() + self.grace)
            self.agents.told_by_root = request.told if request.door == "parent" else []
            self.cancel(request.reason, stop_by)
            if self.parent_link and request.stop_by is not None:
                self.parent_link.awaited_until(request.stop_by)
            return
        child = self.ledger.find(request.child)
        if child is not None and self.ledger.owns(child) and not child.decided:
            self.abandon(child, request.reason, insist=True)

    def has_news(self) -> bool:
        cancelled = workflow.cancellation_reason() is not None
        return super().has_news() or cancelled != self._native_cancel_seen or self.resets.has_news()

    def notice_native_cancel(self) -> None:
        if self._native_cancel_seen or (text := workflow.cancellation_reason()) is None:
            return
        self._native_cancel_seen = True
        was_wanted = self.root.reason is None
        self.request(CancelRequest.from_cause(text))
        parent = workflow.info().parent
        if parent and not text and was_wanted and self.root.reason is not None:
            # Temporal's button gives no reason, and nor does the closing of a parent.
            self.paused = True
            self.follow(self.control(names.HAS_CLOSED, parent.workflow_id, False), self._explained)

    def _explained(self, parent_closed: asyncio.Future[Any]) -> None:
        self.paused, given = False, self.root.reason
        if parent_closed.result():
            reason = Reason(code=ORPHANED, note="its parent closed without stopping it")
            for entry in self.ledger.entries.values():
                if entry.reason is given:
                    self.ledger.change(entry, reason=reason)

    def _set_deadline(self, seconds: float) -> None:
        due = workflow.info().workflow_start_time.timestamp() + seconds
        self.deadline = min(due, self.deadline or due)
        reason = Reason(code=DEADLINE_EXCEEDED, note=f"its deadline of {seconds:g}s passed")
        self.at(due, lambda: self.cancel(reason))

    def check_budget(self) -> None:
        budget = self.root.budget
        if budget is None or self.root.verdict is not None:
            return
        if over := budget.overshoot(self.ledger.spent(self.root)):
            amounts = (f"{amount} {unit}" for unit, amount in over.plain().items())
            note = f"it went over its budget by {' and '.join(amounts)}"
            self.cancel(Reason(code=BUDGET_EXCEEDED, note=note))

    def review(self) -> None:
        self._catch_up()
        self.check_budget()
        if self.root.verdict is None and (limit := self._limit_passed()):
            self.overflow(limit)

    # Starting work.

    def _catch_up(self) -> None:
        """Act on what the loop has not been woken for."""
        self.notice_native_cancel()
        self.resets.notice()
        self.calls.fail_if_thrown_away()

    def current_scope(self) -> Entry:
        return branch.current.get(self.root)

    def scope(self) -> Entry:
        """The current scope, with its token up to date."""
        self._catch_up()
        return self.current_scope()

    def cancel_for(self, scope: Entry) -> asyncio.CancelledError:
        """What to raise in the code of a cancelled scope."""
        self.aware.add(scope.key)
        return asyncio.CancelledError()

    async def enter(self) -> Entry:
        """The scope in which new work starts. Raises the cancel if its token is set."""
        scope = self.scope()
        if scope.reason is None and scope.key not in self.closed:
            return scope
        self._refusals[scope.key] = refusals = self._refusals.get(scope.key, 0) + 1
        if refusals > _REFUSALS:
            # A loop that swallows every cancel would otherwise spin, and block the wind-down.
            self.ledger.move(scope, "canceled")
            await self.until(lambda: False)
        raise self.cancel_for(scope)

    def register(self, parent: Entry, name: str | None, default: str, **fields: Any) -> Entry:
        try:
            entry = Entry(
                key=f"{self.resets.keys}.{self.count + 1}",
                parent=parent.key,
                order=(self.count + 1,),
                owner=self.root.owner,
                **fields,
            )
        except ValidationError as error:
            raise UsageError(f"{name or default}: {describe(error)}") from None
        entry.name = self._take_name(parent, name, default)
        self.count += 1
        self.ledger.add(entry)
        if parent.reason is not None:
            self.abandon(entry, parent.reason, parent.stop_by)
        return entry

    def _take_name(self, parent: Entry, name: str | None, default: str) -> str:
        scope = next(e for e in (parent, *self.ledger.ancestors(parent)) if e.kind != "group")
        taken = self._names.setdefault(scope.key, {})
        if name is not None and name in taken and (raw := self._raw_call_named(scope, name)):
            self.ledger.change(raw, name=self._take_name(scope, None, name))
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
        return next((e for e in self.ledger.members(scope) if e.raw and e.name == name), None)

    def is_contender(self, entry: Entry) -> bool:
        """Whether it is part of a race or a quorum, here or in any ancestor."""
        above = (entry, *self.ledger.ancestors(entry))
        return bool(self.link and self.link.contender) or any(each.contest for each in above)

    # Limits.

    def admit(self, entry: Entry) -> bool:
        """Make room for one more live entry, or wind the run down."""
        if len(self._live) >= limits.LIVE:
            self._live = [each for each in self._live if each.live]
        if len(self._live) >= limits.LIVE:
            self.overflow(f"over {limits.LIVE:,} steps and children at once; give gather a limit=")
            return False
        self._live.append(entry)
        self._undos += entry.undo is not None
        return True

    def take_notice(self, notice: Notice) -> None:
        if notice.key not in self.ledger.entries:
            return  # A reset repeats the signals of the history that it cut off.
        with self.ledger.applying_news([notice.key]):
            take_notice(self.ledger, notice)
        if notice.ledger is not None:
            below = self.ledger.subtree(self.ledger.entries[notice.key])
            self._undos += sum(entry.undo is not None for entry in filter(self.ledger.owns, below))

    def _limit_passed(self) -> str | None:
        info = workflow.info()
        self._live = [each for each in self._live if each.live]
        split = "; split the work into child delegations"
        # What is kept back is what the wind-down would add.
        events = info.get_current_history_length() + 8 * self._undos + 12 * len(self._live)
        if events > limits.HISTORY_EVENTS:
            return f"its history, with room to undo, passed {limits.HISTORY_EVENTS:,} events{split}"
        if info.get_current_history_size() > limits.HISTORY_BYTES:
            return f"its history passed {limits.HISTORY_BYTES // limits.MIB} MiB{split}"
        if self.signals + 2 * len(self._live) > limits.SIGNALS:
            return f"it has been sent nearly {limits.SIGNALS:,} signals{split}"
        if self.ledger.weight > limits.OUTPUT_BYTES:
            return f"its output passed {limits.OUTPUT_BYTES // limits.MIB} MiB{split}"
        if self.ledger.heaviest > limits.SOURCE_BYTES:
            return f"the output of one source passed {limits.SOURCE_BYTES // limits.MIB} MiB"
        return None

    # What others can see.

    def publish(self, memo: dict[str, Any]) -> None:
        status = Status(
            state=state_of(self.ledger),
            committed=self.root.committed is not None,
            reason=self.root.reason.code if self.root.reason else None,
            clean=memo.get(names.OUTCOME, {}).get("clean"),
            canceled_at=self.root.canceled_at,
            slow="missed" in memo.get(names.OUTCOME, {}).get("timing", {}) or None,
        )
        if status != self._status:
            self._status = status
            memo[names.STATUS] = status.model_dump()
            workflow.logger.info(f"run is {status.state}", extra={"fields": status.plain()})
        super().publish(memo)
        if self.searchable:
            visibility.update(status, self.options.principal)
        if self.parent_link and self.root.settled_at is None:
            self.parent_link.update()
