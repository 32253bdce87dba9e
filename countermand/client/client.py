"""Connects to Temporal and starts runs."""

import hashlib
import json
import uuid
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from pydantic_core import to_jsonable_python
from temporalio import client as temporal
from temporalio.common import (
    Priority,
    SearchAttributePair,
    WorkflowIDConflictPolicy,
    WorkflowIDReusePolicy,
)
from temporalio.envconfig import ClientConfig
from temporalio.exceptions import WorkflowAlreadyStartedError

from countermand.addons.bulk import client as bulk
from countermand.addons.bulk.rules import BulkCancel
from countermand.addons.conversations import client as conversations
from countermand.addons.conversations import rewinding
from countermand.addons.conversations.rules import Rewound
from countermand.addons.feed.client import FeedWriter
from countermand.addons.stranded.client import PassOnIfStranded
from countermand.client import listing, listing_lag
from countermand.client.connection import Connection
from countermand.client.history import executions
from countermand.client.repairs import orphans
from countermand.client.rpc import check_id, translated, unreachable
from countermand.client.run import Run
from countermand.model import names
from countermand.model.errors import ConfigError, UsageError, describe
from countermand.model.inputs.durations import Duration, seconds
from countermand.model.messages import CLIENT_REQUESTED, CancelRequest, Claim, Options, WhenBusy
from countermand.model.values import Budget
from countermand.model.views.markdown import start_summary
from countermand.saga import priorities, visibility
from countermand.settings import config as settings
from countermand.settings import store, traces
from countermand.settings.temporal_errors import is_forked

if TYPE_CHECKING:
    from countermand.saga.delegation import Delegation

ADDRESS = "127.0.0.1:7233"


async def connect(
    client: temporal.Client | None = None,
    *,
    task_queue: str | None = None,
    config: settings.ConfigSource = None,
    **options: Any,
) -> "Client":
    """Connect by Temporal's standard TEMPORAL_* settings, or wrap a Temporal client.

    `options` are those of Temporal's `Client.connect`, such as `target_host`.
    """
    loaded = settings.load(config)
    return Client(client or await connect_temporal(**options), task_queue=task_queue, config=loaded)


def standard_settings() -> dict[str, Any]:
    try:
        return dict(ClientConfig.load_client_connect_config())
    except Exception as error:
        raise ConfigError(f"the TEMPORAL_* settings are invalid: {describe(error)}") from None


async def connect_temporal(**options: Any) -> temporal.Client:
    options = {"target_host": ADDRESS, **standard_settings(), **options}
    options.setdefault("interceptors", traces.interceptors())
    try:
        return await temporal.Client.connect(**options)
    except AssertionError as error:
        if not is_forked(error):
            raise
        raise UsageError(
            "Temporal's runtime was made before this process was forked, and cannot be used in "
            "it; use `connect_sync()` with no `runtime`, or pass one that was made here"
        ) from None
    except (RuntimeError, ValueError) as error:
        raise unreachable(options["target_host"], error) from None


class OtherOptions(UsageError):
    """A start repeats an id and its input, but not its options. The run keeps those it had."""

    def __init__(self, id: str, changed: list[str]) -> None:
        super().__init__(id, changed)
        self.id, self.changed = id, changed

    def __str__(self) -> str:
        return (
            f"the id {self.id!r} was already used with other options: {', '.join(self.changed)}; "
            "repeat those of the first start, or choose a new id"
        )


class Client(Connection):
    """Made by `connect`. `temporal` is the Temporal client underneath."""

    hooks = (FeedWriter(), PassOnIfStranded(), conversations.Conversations())

    def run(self, id: str) -> Run:
        """A handle on the run with this id. Making one asks Temporal nothing."""
        return Run(self, check_id(id))

    async def start(
        self,
        delegation: "str | Delegation[Any, Any]",
        input: Any = None,
        *,
        id: str | None = None,
        deadline: Duration | None = None,
        grace: Duration | None = None,
        budget: Budget | Decimal | float | str | None = None,
        supersede: str | None = None,
        conversation: str | None = None,
        when_busy: WhenBusy | None = None,
        principal: str | None = None,
        labels: Mapping[str, str] | None = None,
        memo: Mapping[str, Any] | None = None,
    ) -> Run:
        """Start a run, whether or not a worker is up. The same call again gives the same run.

        An id that was used with another input, or with other options, raises UsageError.
        `deadline`, `grace` and `budget` replace those of `@delegation`.

        Args:
            supersede: A key. An older run that has it is cancelled, and this begins once that has
                settled. Keys are scoped by delegation and principal.
            conversation: A key, scoped likewise. Its runs go one at a time.
            when_busy: If the conversation has an open run: wait (`queue`, the default), raise Busy
                (`reject`), or cancel that run and `keep` or `undo` its work.
            principal: The user whom the run acts for.
            labels: For `runs` and `cancel_all`. Child delegations inherit them.
        """
        name = delegation if isinstance(delegation, str) else delegation.name
        run = self.run(names.fitted(f"{name}-{uuid.uuid4().hex[:12]}") if id is None else id)
        given = {"deadline": deadline, "grace": grace, "budget": budget, "supersede": supersede}
        given |= {"conversation": conversation, "when_busy": when_busy}
        try:
            options = Options.model_validate(
                {**given, "principal": principal, "labels": labels or {}}
            )
            value = to_jsonable_python(input)
        except ValueError as error:
            raise UsageError(f"cannot start {name}: {describe(error)}") from None
        if not isinstance(delegation, str):
            delegation.check_input(input)
        elif name not in self._checked:
            await self.check(name)
        store.note_delegations(self.temporal.data_converter, [name])
        with translated(self.temporal):
            memos = {**(memo or {}), names.INPUT_DIGEST: _digest(value)}
            try:
                async with await conversations.place_for(self, run.id, name, options):
                    await self._start(run.id, name, input, options, memos)
            except WorkflowAlreadyStartedError:
                await self._check_same(run.id, name, value, options, memo or {})
            if supersede is not None:
                await self._claim(run.id, name, options)
        return run

    async def runs(
        self,
        *,
        state: str | None = None,
        reason: str | None = None,
        delegation: str | None = None,
        labels: Mapping[str, str] | None = None,
        needs_attention: bool = False,
        canceling_over: Duration | None = None,
        children: bool = False,
        limit: int = 100,
    ) -> list[listing.Listed]:
        """The runs that match, open ones first. A change takes a moment to show here."""
        over = None if canceling_over is None else seconds(canceling_over)
        having = bulk.selector_of(labels).labels if labels else {}
        wanted = listing.Filter(state, reason, delegation, needs_attention, over, children, having)
        found: list[listing.Listed] = []
        with translated(self.temporal):
            async for run in listing.runs(self.temporal, wanted):
                found.append(run)
                if len(found) >= limit:
                    break
        return found

    async def cancel_all(
        self,
        reason: str = CLIENT_REQUESTED,
        *,
        labels: Mapping[str, str] | None = None,
        delegation: str | None = None,
        principal: str | None = None,
        agent: str | None = None,
        by: str | None = None,
        note: str | None = None,
        keep: bool = False,
        block: bool = False,
        wait: bool = False,
        dry_run: bool = False,
        progress: Callable[[int, int], object] | None = None,
        door: str = "client",
    ) -> bulk.BulkReceipt:
        """Cancel every root run on this task queue that matches all the selectors given.

        With `keep`, each keeps all that it has completed.
        With `block`, matching runs that start later do no work until `unblock`. With `wait`, this
        returns once all have settled, and calls `progress(settled, total)` meanwhile.

        An empty selector is refused, and so is an unknown agent or delegation. The reply waits for
        Temporal's listing to catch up. A block takes about 3 s to set, and the cancel covers the
        runs that start meanwhile. With `keep`, agents are told later than without.
        """
        order = BulkCancel(
            selector=bulk.selector_of(
                labels, delegation=delegation, principal=principal, agent=agent
            ),
            reason=CancelRequest.read({"code": reason, "by": by, "note": note}).reason,
            door=door,
            task_queue=self.task_queue,
            keep=bool(keep),
        )
        with translated(self.temporal):
            return await bulk.cancel_all(
                self, order, block=block, wait=wait, dry_run=dry_run, progress=progress
            )

    async def rewind(
        self, conversation: str, *, to: str, by: str | None = None, dry_run: bool = False
    ) -> Rewound:
        """Undo the run `to` and all later ones, latest first, and take them out of the history.

        Those that are open are cancelled. Once sent, a rewind goes on without its caller.

        It is refused, and changes nothing, if one of the runs has committed, is not clean, or is
        past retention.
        """
        with translated(self.temporal):
            return await rewinding.rewind(self.temporal, conversation, to, by, dry_run)

    async def unblock(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        delegation: str | None = None,
        principal: str | None = None,
        agent: str | None = None,
    ) -> None:
        """Lift the block that was set with exactly these selectors."""
        selector = bulk.selector_of(labels, delegation=delegation, principal=principal, agent=agent)
        with translated(self.temporal):
            await bulk.unblock(self, selector)

    async def sweep(self, *, dry_run: bool = False) -> list[str]:
        """Hand each run that closed without settling to a follow-up, and give their ids."""
        with translated(self.temporal):
            if dry_run:
                await listing_lag.catch_up_to_now(self.temporal)
                found = orphans.candidates(self.temporal, self.task_queue)
                return [r.id async for r in found if not await orphans.is_handled(self.temporal, r)]
            swept = await self.temporal.execute_workflow(
                names.SWEEP,
                id=f"{names.sweep_id(self.task_queue)}-{uuid.uuid4().hex[:12]}",
                task_queue=self.task_queue,
            )
        return list(swept)

    async def _start(
        self, id: str, name: str, input: Any, options: Options, memo: Mapping[str, Any]
    ) -> None:
        term = memo.get(names.A2A_ORIGIN, {}).get("term")
        with_labels = bool(options.labels or term) and await self.searchable(labels=True)
        attributes = visibility.at_start(options, with_labels=with_labels)
        if term and with_labels:
            terms = [*attributes.get(visibility.LABELS, ()), term]
            attributes = attributes.updated(SearchAttributePair(visibility.LABELS, terms))
        await self.temporal.start_workflow(
            name,
            input,
            id=id,
            task_queue=self.task_queue,
            id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
            id_conflict_policy=WorkflowIDConflictPolicy.FAIL,
            memo={**memo, names.OPTIONS: options.plain()},
            search_attributes=attributes if await self.searchable() else None,
            static_summary=start_summary(name, options),
            priority=_priority(options, memo),
        )

    async def _check_same(
        self, id: str, name: str, value: Any, options: Options, memo: Mapping[str, Any]
    ) -> None:
        latest = await self.temporal.get_workflow_handle(id).describe()
        if latest.workflow_type == names.WITHDRAWN:
            return
        if (first := await executions.first_input(self.temporal, latest)) is not None:
            is_same_input = to_jsonable_python(first) == [value]
        else:  # A run that came through another door has no digest, and is taken to be the same.
            is_same_input = await latest.memo_value(names.INPUT_DIGEST, None) in (
                None,
                _digest(value),
            )
        if latest.workflow_type != name or not is_same_input:
            differs = "other input" if latest.workflow_type == name else "another delegation"
            raise UsageError(f"the id {id!r} was already used for {differs}; choose a new id")
        try:
            recorded = Options.model_validate(await latest.memo_value(names.OPTIONS, None) or {})
        except ValueError as error:
            raise UsageError(f"the id {id!r} was already used, with {describe(error)}") from None
        changed = [key for key, given in options.over(recorded) if given != getattr(recorded, key)]
        for key in (key for key in memo if not key.startswith(names.PREFIX)):
            was = await executions.first_memo(self.temporal, latest, key)
            if to_jsonable_python(was) != to_jsonable_python(memo[key]):
                raise OtherOptions(id, [*changed, "memo"])
        if changed:
            raise OtherOptions(id, changed)

    async def _claim(self, id: str, name: str, options: Options) -> None:
        """The run files the same claim, but the older run need not wait for it to be picked up."""
        run = await self.temporal.get_workflow_handle(id).describe()
        recorded = await run.memo_value(names.OPTIONS, {})
        if run.close_time is None and recorded == options.plain() and options.supersede:
            claim = Claim(
                run=id,
                started=(await executions.first_start(run)).timestamp(),
                delegation=name,
                principal=options.principal,
                key=options.supersede,
                task_queue=self.task_queue,
                execution=run.raw_info.first_run_id,
            )
            await file_claim(self.temporal, claim)


def _priority(options: Options, memo: Mapping[str, Any]) -> Priority:
    if (acts_for := memo.get(names.IDENTITY)) is not None:  # It sends an undo message.
        return priorities.of(acts_for.get("principal"), urgent=True)
    return priorities.of(options.principal)


def _digest(input: Any) -> str:
    """It tells a repeat from another start once the first input is past retention."""
    return hashlib.sha256(json.dumps(input, sort_keys=True).encode()).hexdigest()[:32]


async def file_claim(client: temporal.Client, claim: Claim) -> None:
    await client.start_workflow(
        names.SUPERSEDE,
        id=names.keyed_id(names.SUPERSEDE, claim.delegation, claim.principal, claim.key),
        task_queue=claim.task_queue,
        start_signal=names.CLAIM,
        start_signal_args=[claim.plain()],
        priority=priorities.of(claim.principal),
    )
