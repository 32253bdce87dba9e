"""The names that workflows, workers and clients share through Temporal. Histories store them."""

import hashlib

TASK_QUEUE = "countermand"

# Memo keys.
OPTIONS = "countermand"
LINK = "countermand.parent"
STATUS = "countermand.status"
JOURNAL = "countermand.journal"
OUTCOME = "countermand.outcome"

# Search attributes.
STATE = "CountermandState"
REASON = "CountermandReason"
PRINCIPAL = "CountermandPrincipal"
CLEAN = "CountermandClean"
CANCELING_SINCE = "CountermandCancelingSince"

# Signals, updates and queries.
CANCEL = "cancel"
ANSWER = "answer"
REPORTS = "countermand.reports"
NOTICE = "countermand.notice"
GO = "countermand.go"
CLAIM = "countermand.claim"
CHECK = "countermand.check"

# Activities.
ATTEND = "countermand.attend"
STOP = "countermand.stop"
CANCEL_SELF = "countermand.cancel-self"
STOW = "countermand.stow"
FILE_CLAIM = "countermand.file-claim"
HAS_CLOSED = "countermand.has-closed"
FIND_HOST = "countermand.find-host"

# Workflows of our own. No delegation's name may start with the prefix.
PREFIX = "countermand."
CATALOG = "countermand.catalog"
SUPERSEDE = "countermand.supersede"
WITHDRAWN = "countermand.withdrawn"

# Failure types.
NO_EFFECT = "NoEffect"
TOO_LATE = "TooLate"
DELEGATION_FAILED = "DelegationFailed"


def control_queue(task_queue: str) -> str:
    """Where stops run, so that they never wait for a work slot."""
    return f"{task_queue}.control"


def watch_queue(task_queue: str) -> str:
    """Where agents are sent to and watched, which holds a slot for as long as they work."""
    return f"{task_queue}.watch"


def host_queue(task_queue: str, host: str | None) -> str:
    """The part of a queue that only the workers of one host serve."""
    return task_queue if host is None else f"{task_queue}@{host}"


def undo_id(key: str) -> str:
    """The activity id of an undo, which is also what `step_key()` gives inside it."""
    return f"{key}.undo"


def catalog_id(task_queue: str) -> str:
    return f"{CATALOG}/{task_queue}"


def supersede_id(delegation: str, principal: str | None, key: str) -> str:
    digest = hashlib.sha256(repr((delegation, principal, key)).encode()).hexdigest()
    return f"{SUPERSEDE}/{digest[:32]}"
