"""What others see of a run without reading its history: a memo and search attributes.

Writing an unregistered search attribute wedges a workflow, so a run checks first.
"""

from datetime import UTC, datetime
from typing import Any

from temporalio import workflow
from temporalio.common import SearchAttributeKey, SearchAttributePair, TypedSearchAttributes

from countermand.model import names
from countermand.model.inputs import labels
from countermand.model.ledger import Ledger
from countermand.model.messages import Options, Status
from countermand.model.outcome import state_of

STATE = SearchAttributeKey.for_keyword(names.STATE)
REASON = SearchAttributeKey.for_keyword(names.REASON)
PRINCIPAL = SearchAttributeKey.for_keyword(names.PRINCIPAL)
CLEAN = SearchAttributeKey.for_bool(names.CLEAN)
LABELS = SearchAttributeKey.for_keyword_list(names.LABELS)
"""Not among KEYS, so that a namespace which has only those goes on using them."""
SLOW = SearchAttributeKey.for_bool(names.SLOW)
CANCELING_SINCE = SearchAttributeKey.for_datetime(names.CANCELING_SINCE)
KEYS: list[SearchAttributeKey[Any]] = [STATE, REASON, PRINCIPAL, CLEAN, SLOW, CANCELING_SINCE]

registered: set[str] = set()
"""The namespaces in which this process has seen them all to be registered."""


class Visibility:
    def __init__(self, ledger: Ledger, principal: str | None) -> None:
        self._ledger = ledger
        self._principal = principal
        self._status = Status()
        self.searchable = False

    def begin(self) -> None:
        self.searchable = _is_searchable()

    def publish(self, memo: dict[str, Any]) -> None:
        root = self._ledger.root
        status = Status(
            state=state_of(self._ledger),
            committed=root.committed is not None,
            reason=root.reason.code if root.reason else None,
            clean=memo.get(names.OUTCOME, {}).get("clean"),
            canceled_at=root.canceled_at,
            slow="missed" in memo.get(names.OUTCOME, {}).get("timing", {}) or None,
        )
        if status != self._status:
            self._status = status
            memo[names.STATUS] = status.model_dump()
            workflow.logger.info(f"run is {status.state}", extra={"fields": status.plain()})
        if memo:
            workflow.upsert_memo(memo)
        if self.searchable:
            _update_attributes(status, self._principal)


def type_name(key: SearchAttributeKey[Any]) -> str:
    """As Temporal's commands spell it."""
    return key.indexed_value_type.name.title().replace("_", "")


def at_start(
    options: Options, state: str = "working", with_labels: bool = False
) -> TypedSearchAttributes:
    pairs: list[SearchAttributePair[Any]] = [SearchAttributePair(STATE, state)]
    if with_labels and options.labels:
        pairs.append(SearchAttributePair(LABELS, labels.search_terms(options.labels)))
    if options.principal is not None:
        pairs.append(SearchAttributePair(PRINCIPAL, options.principal))
    return TypedSearchAttributes(pairs)


def of_child(options: Options) -> TypedSearchAttributes:
    return at_start(options, with_labels=bool(workflow.info().typed_search_attributes.get(LABELS)))


def _is_searchable() -> bool:
    info = workflow.info()
    if info.typed_search_attributes.get(STATE) is not None:
        return True
    # What this worker knows is no part of history until the patch marker puts it there.
    known = info.namespace in registered or workflow.unsafe.is_replaying()
    return known and workflow.patched(names.SEARCH_PATCH)


def _update_attributes(status: Status, principal: str | None) -> None:
    """Write those that have changed."""
    since = status.canceled_at and datetime.fromtimestamp(int(status.canceled_at), UTC)
    wanted: list[tuple[SearchAttributeKey[Any], object]] = [
        (STATE, status.state),
        (REASON, status.reason),
        (PRINCIPAL, principal),
        (CLEAN, status.clean),
        (SLOW, status.slow),
        (CANCELING_SINCE, since),
    ]
    have = workflow.info().typed_search_attributes
    changes = [key.value_set(new) for key, new in wanted if new not in (None, have.get(key))]
    if changes:
        workflow.upsert_search_attributes(changes)
