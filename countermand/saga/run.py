"""One run of a delegation: its cancel token, each way in which that gets set, and its parts."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from countermand.model import decisions, limits, names, recovery, sessions
from countermand.model.calls import AncestorCancel
from countermand.model.entry import Entry, GroupEntry, RunEntry, Verdict, only
from countermand.model.errors import clip, describe
from countermand.model.ledger import Ledger, Snapshot
from countermand.model.lineage import Ancestor, Lineage, RootRun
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
)
from countermand.model.reports import take_notice
from countermand.model.values import Identity, Keep, Reason, Spend
from countermand.saga import continuation, legacy, patches, replays
from countermand.saga._sdk import Activations
from countermand.saga.children import ChildLedgers, ParentLink
from countermand.saga.delegation import Delegation
from countermand.saga.limits import Limits
from countermand.saga.loop import Loop
from countermand.saga.recovery import Recovery
from countermand.saga.repeats import Repeats
from countermand.saga.scheduler import Scheduler
from countermand.saga.scopes import Scopes
from countermand.saga.sends import AgentDispatch
from countermand.saga.visibility import Visibility

StartFollowUp = Callable[[str], Coroutine[Any, Any, None]]
"""Given Temporal's id for the execution that it is to follow."""


@dataclass
class Turn:
    """Work whose turn has come."""

    entry: Entry
    arguments: Callable[[], Sequence[Payload]]
    go: Callable[[RawValue | None], object]
    """With a result, the work completes and does not run. With None it runs, if it still may."""
    result_type: Any = None


class RunHooks:
    """Where an add-on takes part in a run. Each run has an instance of its own.

    Hooks are workflow code: they run again in a replay, an exception fails the workflow task, and a
    new command needs a patch (`saga/patches.py`). A follow-up has none.
    """

    def __init__(self, run: "RunState") -> None:
        self.run = run

    def begin(self) -> None:
        """The workflow has started, and its loop has not yet turned."""

    async def before_code(self) -> None:
        """The delegation's function is about to be called for the first time."""

    def review(self) -> None:
        """On every turn of the loop, and whenever the code is about to start work."""

    def on_wind_down(self) -> int:
        """The whole run, and not only a part of it, is no longer wanted.

        Gives about how many bytes it has sent, as one workflow task may send only so many.
        """
        return 0

    def on_interrupt(self, step: Entry) -> None:
        """This step's attempt is to end at once."""

    def before_start(self, turn: Turn) -> bool:
        """True to take this work over. The add-on then calls `turn.go`, in its own time."""
        return False

    def to_count(self, amount: Spend) -> Spend:
        """How much of what the code gives to `saga.spend` is new."""
        return amount

    async def before_end(self) -> None:
        """The delegation's function has returned, or is about to commit."""

    def around_follow_up(self, start: StartFollowUp) -> StartFollowUp:
        """Gives what to call in place of `start`, when the run closes unclean."""
        return start


class RunState:
    def __init__(
        self, delegation: Delegation[Any, Any] | None, hooks: Iterable[type[RunHooks]]
    ) -> None:
        info, self.delegation = workflow.info(), delegation
        link = workflow.memo_value(names.LINK, None) if info.parent else None
        self.link = Link.model_validate(link) if link else None
        self.bad_options: str | None = None
        try:
            self.options = Options.model_validate(workflow.memo_value(names.OPTIONS, None) or {})
        except Exception as error:
            self.options = Options()
            self.bad_options = f"the memo {names.OPTIONS!r} is invalid: {describe(error)}"
        self.options = self.options.over(delegation.defaults if delegation else Options())
        if self.link and self.link.lineage:
            self.options.labels = self.link.lineage.root.labels
        grace = self.link.grace if self.link else GRACE
        grace = grace if self.options.grace is None else self.options.grace
        root = RunEntry(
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
        if delegation and delegation.keep_on:
            root.keep_on = delegation.keep_on
        if self.options.labels:
            root.labels = self.options.labels
        if self.link and self.link.agents_called:
            root.sessions = {agent: sessions.unclear(agent) for agent in self.link.agents_called}
        whose = Identity(principal=self.options.principal, labels=self.options.labels).plain()
        if whose := workflow.memo_value(names.IDENTITY, None) or whose:
            root.identity = Identity.model_validate(whose)
        self.before = continuation.continued()
        """Set if it has continued as new. The rest of its ledger comes with its arguments."""
        self.root = root = self.before.root if self.before else root
        self.ledger, self.grace = Ledger(root), grace
        self.scheduler = scheduler = Scheduler(self.ledger, grace)
        self.agents = AgentDispatch(scheduler, self.lineage, self.inherit_cancel)
        self.loop = Loop(scheduler, self.agents, self._review, self._publish)
        scheduler.wake_when.append(self._has_unseen_cancel)
        if delegation is not None:
            scheduler.recorded.read(replays.at_start(), self.ledger)
        self.activations = Activations(partial(scheduler.recorded.read, ledger=self.ledger))
        self.upgrades = False
        """Whether its next execution is to be on the current version."""
        self.next_start: dict[str, Any] | None = None
        """Once its code has asked to continue as new, this has the `input`."""
        self.scopes = Scopes(scheduler)
        self.limits = Limits(self.ledger)
        self.repeats = Repeats(self.ledger)
        self.answer_checks: dict[str, Callable[[Any], object]] = {}
        """By an open question's key: what raises UsageError for an answer that does not fit."""
        self.gated_calls: Counter[str] = Counter()
        """By tool: how many calls there have been that might need an approval."""
        self.visibility = Visibility(self.ledger, self.options.principal)
        self.child_ledgers = ChildLedgers(scheduler, self.take_notice)
        self.parent_link = None
        if self.link and info.parent:
            self.parent_link = ParentLink(scheduler, self.link, info.parent)
        self.above = (self.link and self.link.lineage) or Lineage(root=self._as_root_of_tree())
        self.is_announced = False
        """Workers have heard of its cancel by a quicker way than its stops."""
        self.tips = legacy.Tips()
        self.deadline: float | None = self.link.deadline if self.link else None
        self.awaits_parent = False
        """A worker has brought it an ancestor's cancel, and its parent's has yet to come."""
        self.adopts = False
        """It has started a child delegation since those came to be adopted by default."""
        self._native_cancel_seen = False
        self._holds_notice = False
        if self.options.deadline is not None:
            self._set_deadline(self.options.deadline)
        self.hooks = [each(self) for each in hooks]

    def _as_root_of_tree(self) -> RootRun:
        return RootRun(
            id="" if self.link else self.root.owner,  # A parent under 0.1.0 did not name the root.
            delegation=self.root.target,
            started=continuation.first_start(),
            principal=self.options.principal,
            labels=self.options.labels,
        )

    def take_ledger(self, carried: Snapshot) -> None:
        """Take in what the previous execution has carried on."""
        assert self.before is not None
        self.ledger.fill(carried)
        self.scopes.go_on_from(self.before.count)
        if self.root.reason is not None:  # A cancel's signal is handled ahead of the arguments.
            stop_by, keep = self.root.stop_by, self.root.to_keep
            self.scheduler.abandon(self.root, self.root.reason, stop_by, keep=keep)
        left = [entry for entry in self.ledger.subtree(self.root)[1:] if entry.live]
        if left:
            recovery.take_over(self.ledger, workflow.time() + self.grace)
            Recovery(self.loop, left, workflow.time())
        if self.parent_link and self.root.reason is not None:
            self.parent_link.awaited_until(workflow.time())

    def is_to_continue(self) -> bool:
        return (
            self.next_start is not None and self.root.reason is None
        ) or self.loop.needs_new_history()

    # The token.

    def cancel(self, reason: Reason, stop_by: float | None = None, keep: Keep = False) -> None:
        """The one path of every cancel."""
        root = self.root
        if root.verdict is None and root.committed is None:
            self._unwind("canceled", reason, stop_by, keep)
        elif root.verdict != "canceled" and root.late_cancel is None:
            self.ledger.change(root, late_cancel=reason)

    def fail(self, error: str, code: str = DEPENDENCY_FAILED) -> None:
        if self.root.verdict is None:
            self.ledger.change(self.root, error=error)
            self._unwind("failed", Reason(code=code, note=clip(error, 500)), None)

    def decline(self, reason: Reason) -> None:
        """An approval was not given. After a commit there is no cancel, so the run fails."""
        if self.root.committed is None:
            self.cancel(reason)
        else:
            self.fail(f"it was not approved ({reason.code}): {reason.note}", reason.code)

    def overflow(self, limit: str) -> None:
        """Past a limit there is no going on, not even after a commit."""
        if self.root.committed is not None:
            self.fail(limit, LIMIT_EXCEEDED)
        elif self.root.verdict is None:
            self.cancel(Reason(code=LIMIT_EXCEEDED, note=limit))

    def _unwind(
        self, verdict: Verdict, reason: Reason, stop_by: float | None, keep: Keep = False
    ) -> None:
        now = workflow.time()
        self.ledger.change(self.root, verdict=verdict, canceled_at=now)
        decisions.stop(self.ledger, self.root, reason, stop_by or now + self.grace, keep, now)
        self.is_announced &= not self.root.to_keep
        self.scheduler.urgent.append(self._announce)

    def _announce(self) -> int:
        return self.tips.tell(self.scheduler) + sum(each.on_wind_down() for each in self.hooks)

    def interrupt(self, step: Entry) -> None:
        for each in self.hooks:
            each.on_interrupt(step)

    def inherit_cancel(self, cancel: AncestorCancel) -> None:
        self.notice_native_cancel()
        if self.root.verdict is None:
            self.awaits_parent, self.is_announced = self.link is not None, True
            self.cancel(cancel.reason, cancel.stop_by)
            if self.parent_link:
                self.parent_link.awaited_until(cancel.stop_by)

    def is_over(self) -> bool:
        return not self.root.live and not self.ledger.unwinding and not self.scheduler.frozen

    def request(self, request: CancelRequest) -> None:
        """A cancel from outside, of the run or of one child."""
        if request.child is None:
            self.awaits_parent, stop_by = False, request.stop_by
            is_plain = self.root.committed is None and not self.root.to_keep
            self.is_announced |= request.in_feed and is_plain
            if stop_by is not None and request.door != "parent":
                stop_by = min(stop_by, workflow.time() + self.grace)
            self.agents.told_by_root = request.told if request.door == "parent" else []
            self.cancel(request.reason, stop_by, request.keep)
            if self.parent_link and request.stop_by is not None:
                self.parent_link.awaited_until(request.stop_by)
            return
        child = self.ledger.find(request.child)
        if child is not None and self.ledger.owns(child) and not child.decided:
            now = workflow.time()
            self.ledger.change(child, on_cancel="cancel")
            decisions.stop(self.ledger, child, request.reason, now + self.grace, request.keep, now)

    def _has_unseen_cancel(self) -> bool:
        return workflow.cancellation_reason() is not None and not self._native_cancel_seen

    def notice_native_cancel(self) -> None:
        if self._has_unseen_cancel():
            self._take_native_cancel(workflow.cancellation_reason() or "")

    def _take_native_cancel(self, text: str) -> None:
        self._native_cancel_seen = True
        was_wanted = self.root.reason is None
        self.request(CancelRequest.from_cause(text))
        parent = workflow.info().parent
        if parent and not text and was_wanted and self.root.reason is not None:
            # Temporal's button gives no reason, and nor does the closing of a parent.
            self.scheduler.paused = True
            self.scheduler.follow(
                self.scheduler.control(names.HAS_CLOSED, parent.workflow_id, False), self._explained
            )

    def _explained(self, parent_closed: asyncio.Future[Any]) -> None:
        self.scheduler.paused, given = False, self.root.reason
        if parent_closed.result():
            reason = Reason(code=ORPHANED, note="its parent closed without stopping it")
            for entry in self.ledger.entries.values():
                if entry.reason is given:
                    self.ledger.change(entry, reason=reason)

    def _set_deadline(self, seconds: float) -> None:
        due = continuation.first_start() + seconds
        self.deadline = min(due, self.deadline or due)
        reason = Reason(code=DEADLINE_EXCEEDED, note=f"its deadline of {seconds:g}s passed")
        self.scheduler.at(due, lambda: self.cancel(reason))

    def check_budget(self) -> None:
        budget = self.root.budget
        if budget is None or self.root.verdict is not None:
            return
        if over := budget.overshoot(self.ledger.spent(self.root, least=True)):
            amounts = (f"{amount} {unit}" for unit, amount in over.plain().items())
            note = f"it went over its budget by {' and '.join(amounts)}"
            self.cancel(Reason(code=BUDGET_EXCEEDED, note=note))

    def _review(self) -> None:
        self._catch_up()
        self.check_budget()
        if self.root.verdict is None and (limit := self.limits.passed()):
            self.overflow(limit)

    def take_notice(self, notice: Notice) -> None:
        if notice.key not in self.ledger.entries:
            return  # A reset repeats the signals of the history that it cut off.
        with self.ledger.applying_news([notice.key]):
            take_notice(self.ledger, notice)
        # A wind-down that needs more room for adopted undos goes on in a new history.
        if notice.ledger is not None and not self.adopts:
            self.limits.count_adopted(self.ledger.entries[notice.key])

    def _publish(self, memo: dict[str, Any]) -> None:
        self.visibility.publish(memo)
        if self.parent_link and self.root.settled_at is None and not self._holds_notice:
            self.parent_link.update()

    def flush_answer(self) -> None:
        """Write it at once, so that whoever answered never reads the question as still open.

        Telling the parent is left to the loop. It depends on whether the last notice has arrived,
        which a replay may show before the update or after it.
        """
        self._holds_notice = self.parent_link is not None and patches.is_on(names.ANSWER_PATCH)
        self.loop.flush()
        self._holds_notice = False

    # Starting work.

    def _catch_up(self) -> None:
        """Act on what the loop has not been woken for."""
        self.notice_native_cancel()
        is_wanted = self.root.verdict is None and not self._native_cancel_seen
        if (
            is_wanted
            and self.activations.cancel is not None
            and patches.is_on(names.CANCEL_FIRST_PATCH)
        ):
            self._take_native_cancel(self.activations.cancel)
        for each in self.hooks:
            each.review()
        mistake, self.scopes.thrown_away = self.scopes.thrown_away, None
        if mistake is not None and patches.is_on(names.UNAWAITED_PATCH):
            self.fail(mistake)

    def scope(self) -> Entry:
        """The current scope, with its token up to date."""
        self._catch_up()
        return self.scopes.current()

    async def enter(self) -> Entry:
        """The scope in which new work starts. Raises the cancel if its token is set."""
        return await self.scopes.enter(self.scope())

    def start(self, turn: Turn) -> None:
        if not any(each.before_start(turn) for each in self.hooks):
            turn.go(None)

    async def before_end(self) -> None:
        for each in self.hooks:
            await each.before_end()

    def admit(self, entry: Entry) -> bool:
        """Make room for one more live entry, or wind the run down."""
        if not (has_room := self.limits.make_room(entry)):
            self.overflow(f"over {limits.LIVE:,} steps and children at once; give gather a limit=")
        return has_room

    def is_contender(self, entry: Entry) -> bool:
        """Whether it is part of a race or a quorum, here or in any ancestor."""
        above = (entry, *self.ledger.ancestors(entry))
        return bool(self.link and self.link.contender) or any(
            each.contest for each in only(GroupEntry, above)
        )

    def lineage(self, work: Entry | None = None) -> Lineage:
        """Where work that starts now stands in its tree."""
        if self.root.committed is not None or (work is not None and work.on_cancel != "cancel"):
            return Lineage(root=self.above.root)
        keep_on = sorted({*self.above.keep_on, *self.root.keep_on})
        own = Ancestor(run=self.root.owner, execution=workflow.info().run_id, grace=self.grace)
        return Lineage(root=self.above.root, runs=[*self.above.runs, own], keep_on=keep_on)
