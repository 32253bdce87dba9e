"""Search attributes. Writing one that is not registered wedges a workflow, so a run checks first."""

from datetime import UTC, datetime
from typing import Any

from temporalio import workflow
from temporalio.common import SearchAttributeKey, SearchAttributePair, TypedSearchAttributes

from countermand.model import names
from countermand.model.entry import Entry
from countermand.model.messages import Options

STATE = SearchAttributeKey.for_keyword(names.STATE)
REASON = SearchAttributeKey.for_keyword(names.REASON)
PRINCIPAL = SearchAttributeKey.for_keyword(names.PRINCIPAL)
CLEAN = SearchAttributeKey.for_bool(names.CLEAN)
CANCELING_SINCE = SearchAttributeKey.for_datetime(names.CANCELING_SINCE)
KEYS: list[SearchAttributeKey[Any]] = [STATE, REASON, PRINCIPAL, CLEAN, CANCELING_SINCE]

registered: set[str] = set()
"""The namespaces in which this process has seen them all to be registered."""


def at_start(options: Options, state: str = "working") -> TypedSearchAttributes:
    pairs = [SearchAttributePair(STATE, state)]
    if options.principal is not None:
        pairs.append(SearchAttributePair(PRINCIPAL, options.principal))
    return TypedSearchAttributes(pairs)


def is_usable() -> bool:
    info = workflow.info()
    if STATE in info.typed_search_attributes:
        return True
    # What this worker knows is no part of history until the patch marker puts it there.
    known = info.namespace in registered or workflow.unsafe.is_replaying()
    return known and workflow.patched("countermand.search-attributes")


def update(root: Entry, state: str, clean: bool | None, principal: str | None) -> None:
    """Write those that have changed."""
    since = root.canceled_at and datetime.fromtimestamp(int(root.canceled_at), UTC)
    wanted: list[tuple[SearchAttributeKey[Any], object]] = [
        (STATE, state),
        (REASON, root.reason and root.reason.code),
        (PRINCIPAL, principal),
        (CLEAN, clean),
        (CANCELING_SINCE, since),
    ]
    have = workflow.info().typed_search_attributes
    changes = [key.value_set(new) for key, new in wanted if new not in (None, have.get(key))]
    if changes:
        workflow.upsert_search_attributes(changes)
