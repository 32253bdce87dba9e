"""Which task goes first when workers are full: stops and undos, and then each principal in turn.

Temporal hands both on to a workflow's activities and children, and no replay compares them.
"""

import hashlib

from temporalio.client import WorkflowExecution
from temporalio.common import Priority

URGENT = Priority(priority_key=1)
"""Within a workflow, it keeps that workflow's fairness key."""


def of(principal: str | None, urgent: bool = False) -> Priority:
    """A hash, because no codec hides a fairness key, and it may have only 64 bytes."""
    return _keyed(principal and hashlib.sha256(principal.encode()).hexdigest(), urgent)


def like(workflow: WorkflowExecution | None, urgent: bool = False) -> Priority:
    """For work that is done on behalf of this workflow."""
    return _keyed(workflow.raw_info.priority.fairness_key if workflow else None, urgent)


def _keyed(key: str | None, urgent: bool) -> Priority:
    return Priority(URGENT.priority_key if urgent else None, fairness_key=key or None)
