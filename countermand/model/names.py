"""The names that workflows, workers and clients share through Temporal. Histories store them."""

import hashlib

TASK_QUEUE = "countermand"

# Memo keys.
OPTIONS = "countermand"
LINK = "countermand.parent"
STATUS = "countermand.status"
JOURNAL = "countermand.journal"
OUTCOME = "countermand.outcome"
LEDGER = "countermand.ledger"
TOLD = "countermand.told"

# Search attributes.
STATE = "CountermandState"
REASON = "CountermandReason"
PRINCIPAL = "CountermandPrincipal"
CLEAN = "CountermandClean"
SLOW = "CountermandSlow"
CANCELING_SINCE = "CountermandCancelingSince"

# Signals, updates and queries.
CANCEL = "cancel"
ANSWER = "answer"
REPORTS = "countermand.reports"
NOTICE = "countermand.notice"
TIPS = "countermand.tips"
GO = "countermand.go"
CLAIM = "countermand.claim"
CHECK = "countermand.check"
REPAIR = "countermand.repair"
LOOK = "countermand.look"

# Activities.
ATTEND = "countermand.attend"
STOP = "countermand.stop"
TELL = "countermand.tell"
COLLECT = "countermand.collect"
CANCEL_SELF = "countermand.cancel-self"
STOW = "countermand.stow"
FILE_CLAIM = "countermand.file-claim"
HAS_CLOSED = "countermand.has-closed"
FIND_HOST = "countermand.find-host"
INHERIT = "countermand.inherit"
LOOK_IN = "countermand.look-in"
FIND_ORPHANS = "countermand.find-orphans"

# Workflows of our own. No delegation's name may start with the prefix.
PREFIX = "countermand."
CATALOG = "countermand.catalog"
SUPERSEDE = "countermand.supersede"
WITHDRAWN = "countermand.withdrawn"
FOLLOW_UP = "countermand.follow-up"
SWEEP = "countermand.sweep"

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


def holder_queue(task_queue: str, worker: str) -> str:
    """One worker's own, for work whose only handle is that worker's connection."""
    return f"{task_queue}.worker.{worker}"


def undo_id(key: str) -> str:
    """The activity id of an undo, which is also what `step_key()` gives inside it."""
    return f"{key}.undo"


def catalog_id(task_queue: str) -> str:
    return f"{CATALOG}/{task_queue}"


def sweep_id(task_queue: str) -> str:
    return f"{SWEEP}/{task_queue}"


def follow_up_id(run: str, execution: str) -> str:
    """`execution` is Temporal's run id: a follow-up may outlast the retention of its run's id."""
    return f"{FOLLOW_UP}/{run}/{execution}"


def supersede_id(delegation: str, principal: str | None, key: str) -> str:
    digest = hashlib.sha256(repr((delegation, principal, key)).encode()).hexdigest()
    return f"{SUPERSEDE}/{digest[:32]}"
